"""The `VLLM_PLUGINS` list that `kvscrub info` prints."""

import ast
import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from kvscrub.commands.cli import main
from kvscrub.commands.vllm_plugins import (
    ENDPOINT_GROUP,
    GROUPS_LOADED_BY_DEFAULT,
    describe_vllm_plugins,
)
from tests.sources import VLLM_ASCEND_WHEEL
from tests.vendors.packages import on_search_path, write_metadata

GROUPS = [*GROUPS_LOADED_BY_DEFAULT, ENDPOINT_GROUP]
OTHERS = """
[vllm.io_processor_plugins]
io = builtins:dict
[vllm.stat_logger_plugins]
stats = builtins:dict
[vllm.platform_plugins]
platform = builtins:dict
[vllm.endpoint_plugins]
admin = builtins:dict
[vllm.logits_processors]
not_filtered = builtins:dict
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    with on_search_path(tmp_path):
        yield tmp_path


@pytest.mark.hooks
def test_vllm_filters_no_other_group():
    source = Path(find_spec("vllm").origin).with_name("plugins") / "__init__.py"
    values = [node.value for node in ast.parse(source.read_text()).body if type(node) is ast.Assign]
    groups = {value.value for value in values if isinstance(getattr(value, "value", 0), str)}
    assert groups | {ENDPOINT_GROUP} == set(GROUPS)


def test_it_keeps_all_of_vllm_ascends_plugins(site, monkeypatch, capsys):
    if not VLLM_ASCEND_WHEEL.is_dir():
        pytest.skip("vllm-ascend is not unpacked in this environment")
    (metadata,) = VLLM_ASCEND_WHEEL.glob("*.dist-info")
    shutil.copytree(metadata, site / metadata.name)
    monkeypatch.setenv("VLLM_PLUGINS", "kvscrub,kvscrub_routes,ascend")
    dropped = ["ascend_kv_connector", "ascend_model", "ascend_model_loader"]
    dropped += ["ascend_service_profiling", "lora_filesystem_resolver"]
    whole = ",".join(sorted([*dropped, "ascend", "kvscrub", "kvscrub_routes"]))

    assert main(["info", "--json"]) == 0
    plugins = json.loads(capsys.readouterr().out)["vllm_plugins"]
    assert (plugins["value"], plugins["dropped"]) == (whole, dropped)
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert f"Full list VLLM_PLUGINS={whole}\n" in text
    assert f"Dropped   {', '.join(dropped)}: " in text


def test_it_turns_on_nothing_that_is_opt_in(site):
    write_metadata(site, "others", OTHERS)
    assert describe_vllm_plugins() == {
        "value": "io,kvscrub,lora_filesystem_resolver,platform,stats",
        "opt_in": ["admin", "kvscrub_routes", "lora_hf_hub_resolver"],
        "with_routes": [],
        "dropped": [],
        "unknown": [],
    }


def test_it_says_where_a_needed_name_opens_routes_too(site):
    groups = ("vllm.general_plugins", ENDPOINT_GROUP)
    write_metadata(site, "paired", "".join(f"[{group}]\nboth = os:getcwd\n" for group in groups))
    assert describe_vllm_plugins()["with_routes"] == ["both"]


@pytest.mark.parametrize(
    ("typed", "dropped", "unknown"),
    [
        ("", ["kvscrub", "lora_filesystem_resolver"], []),
        ("lora_filesystem_resolver, kvscrub,", ["kvscrub"], [" kvscrub"]),
    ],
)
def test_the_variable_is_read_as_vllm_reads_it(site, monkeypatch, typed, dropped, unknown):
    monkeypatch.setenv("VLLM_PLUGINS", typed)
    plugins = describe_vllm_plugins()
    assert (plugins["dropped"], plugins["unknown"]) == (dropped, unknown)


def what_vllm_loads_without_and_with_the_list(folder):
    from vllm.plugins import load_plugins_by_group

    def loaded(groups):
        return {name for group in groups for name in load_plugins_by_group(group)}

    with on_search_path(folder), pytest.MonkeyPatch.context() as patches:
        assert "VLLM_PLUGINS" not in os.environ
        by_default = loaded(GROUPS_LOADED_BY_DEFAULT)
        patches.setenv("VLLM_PLUGINS", describe_vllm_plugins()["value"])
        return by_default, loaded(GROUPS)


def test_with_the_list_vllm_loses_only_a_plugin_that_was_idle(cpu_host, tmp_path):
    write_metadata(tmp_path, "others", OTHERS)
    by_default, listed = cpu_host.run(what_vllm_loads_without_and_with_the_list, tmp_path)
    assert listed == by_default - {"lora_hf_hub_resolver"}
    assert listed > {"io", "stats", "platform", "kvscrub"}
