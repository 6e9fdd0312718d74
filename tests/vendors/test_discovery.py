"""Whose a device is, and what becomes of a vendor that is broken."""

import json
import os
import re
from importlib import metadata

import pytest
import torch

import kvscrub
from kvscrub.adapters import discovery
from kvscrub.adapters.selection import backend_for, select_backend
from kvscrub.commands.cli import main
from kvscrub.integration.selection import integration_for
from kvscrub.plugin import register
from kvscrub.plugin.settings import Settings, describe_misspelt_names
from tests.vendors.packages import on_search_path, write_vendor

CUDA = torch.device("cuda", 0)
WITH_INTEGRATION = """
VENDOR = vendor("{name}", is_present=lambda: {is_present}, integration="{name}_port:INTEGRATION")
INTEGRATION = {integration}
"""


def with_integration(integration, name="acme", is_present=True):
    return WITH_INTEGRATION.format(name=name, integration=integration, is_present=is_present)


@pytest.fixture
def install(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("KVSCRUB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)

    def install(**sources):
        for name, source in sources.items():
            write_vendor(tmp_path, name, source)

    with on_search_path(tmp_path):
        yield install


def test_the_built_in_vendors_are_entry_points():
    declared = metadata.distribution("kvscrub").entry_points.select(group=discovery.GROUP)
    assert {(e.name, e.value) for e in declared} == {(e.name, e.value) for e in discovery.BUILT_IN}


def test_they_are_found_where_kvscrub_is_not_installed(install, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda group: [])
    assert [discovery.vendor_for(kind).name for kind in ("cuda", "npu")] == ["cuda", "ascend"]
    assert integration_for("npu").has_own_prefix_lookup


@pytest.mark.parametrize(("is_present", "owner"), [(True, "acme"), (False, "cuda")])
def test_a_predicate_takes_cuda_devices_from_the_default(install, is_present, owner):
    install(acme=with_integration("Integration(safe_cache_classes={'a.B'})", is_present=is_present))
    assert discovery.vendor_for("cuda").record.choose(CUDA).backend == owner
    assert integration_for("cuda").safe_cache_classes == ({"a.B"} if is_present else set())
    assert select_backend(torch.device("cpu")).backend == "torch"


@pytest.mark.parametrize(("is_present", "owner"), [(True, "zenith"), (False, "acme")])
def test_a_vendor_overrides_another_only_on_its_own_devices(install, is_present, owner):
    install(
        acme="VENDOR = vendor('acme', is_present=lambda: True)",
        zenith=f"VENDOR = vendor('zenith', is_present=lambda: {is_present}, overrides=('acme',))",
    )
    assert select_backend(CUDA).backend == owner


def test_a_new_device_type_needs_no_predicate(install):
    install(acme="VENDOR = vendor('acme', device_type='xpu')")
    assert select_backend(torch.device("xpu")).backend == "acme"


def test_a_vendors_torch_back_end_serves_only_its_own_devices(install):
    install(acme="VENDOR = vendor('torch', device_type='xpu', load=lambda: 'its own')")
    assert backend_for(torch.device("xpu"), "torch").load() == "its own"
    assert kvscrub.create_zeroer(torch.ones(2, 2), 2, "torch").dirty_block_ids() == [0, 1]


@pytest.mark.parametrize(
    ("sources", "other"),
    [
        ({"acme": "VENDOR = vendor('acme')"}, r"cuda \(from kvscrub"),
        (
            {n: f"VENDOR = vendor('{n}', is_present=lambda: True)" for n in ("acme", "zenith")},
            r"zenith \(from zenith_port 1.0",
        ),
        (
            {
                name: f"VENDOR = vendor('{name}', is_present=lambda: True, overrides=('{other}',))"
                for name, other in [("acme", "zenith"), ("zenith", "acme")]
            },
            r"zenith \(from zenith_port 1.0",
        ),
    ],
    ids=["two-defaults", "two-predicates", "each-overrides-the-other"],
)
def test_two_that_claim_one_device_are_both_named(install, sources, other):
    install(**sources)
    both = rf"acme \(from acme_port 1.0\) and {other}.* each claim this machine's cuda devices"
    for name in (None, "torch"):
        with pytest.raises(kvscrub.KVScrubError, match=both):
            select_backend(CUDA, name)
    with pytest.raises(kvscrub.KVScrubError, match=both):
        integration_for("cuda")
    assert select_backend(torch.device("cpu")).backend == "torch"


def test_entry_points_and_predicates_are_read_once(install):
    install(acme="asked = []\nVENDOR = vendor('acme', is_present=lambda: not asked.append(1))")
    assert select_backend(CUDA).backend == "acme"
    install(late="raise ImportError")
    Settings.from_environment(), integration_for("cuda"), select_backend(CUDA)
    assert __import__("acme_port").asked == [1]


def test_a_vendors_back_end_and_settings_are_read_like_any_other(install, monkeypatch):
    install(acme=with_integration("Integration(settings={'KVSCRUB_ACME_DMA': ('on', 'off')})"))
    monkeypatch.setenv("KVSCRUB_BACKEND", "Acme")
    monkeypatch.setenv("KVSCRUB_ACME_DMA", " OFF")
    settings = Settings.from_environment()
    assert (settings.backend, settings.vendor["KVSCRUB_ACME_DMA"]) == ("acme", "off")
    assert describe_misspelt_names() == []


BROKEN_RECORDS = {
    "No module named 'acme_runtime'": "import acme_runtime",
    "SystemExit: no driver": "raise SystemExit('no driver')",
    "has no attribute 'VENDOR'": "",
    "acme_port:VENDOR is 'acme', not a Vendor": "VENDOR = 'acme'",
    "ZeroDivisionError": "VENDOR = vendor('acme', is_present=lambda: 1 / 0)",
    "is_present returned None": "VENDOR = vendor('acme', is_present=lambda: None)",
    "each have a back end named ascend": "VENDOR = vendor('ascend', is_present=lambda: False)",
    "device_type must be one word": "VENDOR = vendor('acme', device_type='cuda:0')",
    "name must be one word in lower case": "VENDOR = vendor('Acme')",
    "overrides must be a tuple": "VENDOR = vendor('acme', overrides='rocm')",
    "backends must be a tuple": "VENDOR = Vendor(device_type='cuda', backends=None, choose=id)",
}
BROKEN_INTEGRATIONS = {
    "No module named 'gone'": "VENDOR = vendor('acme', device_type='xpu', integration='gone:IT')",
    "is 3, not an Integration": with_integration("3"),
    "not one named KVSCRUB_ACME_*": with_integration("Integration(settings={'DMA': ('on',)})"),
    "needs a tuple of values": with_integration("Integration(settings={'KVSCRUB_ACME_A': 'on'})"),
}


@pytest.mark.parametrize("cause", BROKEN_RECORDS)
def test_while_a_record_is_broken_no_device_gets_a_back_end(install, cause):
    install(acme=BROKEN_RECORDS[cause])
    named = rf"acme \(from acme_port 1.0\).*{re.escape(cause)}.*uninstall.*KVSCRUB_MODE=off"
    with pytest.raises(kvscrub.KVScrubError, match=named):
        select_backend(CUDA)
    cache = torch.ones(2, 2)
    for backend in (None, "torch"):
        with pytest.raises(kvscrub.KVScrubError, match=named):
            kvscrub.create_zeroer(cache, 2, backend)


@pytest.mark.parametrize("cause", BROKEN_RECORDS | BROKEN_INTEGRATIONS)
def test_a_broken_vendor_stops_the_plugin_unless_it_is_off(install, monkeypatch, capsys, cause):
    install(acme=(BROKEN_RECORDS | BROKEN_INTEGRATIONS)[cause])
    monkeypatch.setenv("KVSCRUB_BACKEND", "acme")
    with pytest.raises(kvscrub.KVScrubError, match=rf"acme \(from .*{re.escape(cause)}"):
        register()

    monkeypatch.setenv("KVSCRUB_MODE", "off")
    register()
    assert main(["info", "--json"]) == 0
    (fault,) = json.loads(capsys.readouterr().out)["vendor_faults"]
    assert cause in fault


def test_info_names_every_broken_vendor(install, monkeypatch, capsys):
    install(acme="import acme_runtime", zenith="VENDOR = None")
    monkeypatch.setenv("KVSCRUB_STRICT", "on")
    assert main(["info"]) == 1
    text = capsys.readouterr().out
    assert re.findall(r"^Broken +the vendor (\w+)", text, re.MULTILINE) == ["acme", "zenith"]
    assert "Back end  none: repair or uninstall" in text
    assert text.endswith("on, and fails: a vendor is broken\n")


@pytest.mark.parametrize("fails_in", ["load", "choose"])
def test_info_names_a_vendor_whose_device_library_is_missing(
    install, monkeypatch, capsys, fails_in
):
    failing = "lambda *_: __import__('acme_runtime')"
    record = "vendor('acme', device_type='cpu'"
    sources = {
        "load": f"VENDOR = {record}, load={failing})",
        "choose": f"import dataclasses\nVENDOR = dataclasses.replace({record}), choose={failing})",
    }
    install(acme=sources[fails_in])
    monkeypatch.setenv("KVSCRUB_STRICT", "on")
    assert main(["info"]) == 1
    text = capsys.readouterr().out
    assert re.search(r"Broken +the vendor acme \(from .* No module named 'acme_runtime'", text)
    assert "Back end  none" in text


def test_info_names_two_that_claim_this_machine(install, capsys):
    install(**{name: f"VENDOR = vendor('{name}', device_type='cpu')" for name in ("a", "b")})
    assert main(["info"]) == 0
    assert re.search(r"Broken +the vendors a \(.*\) and b \(", capsys.readouterr().out)


def test_the_library_does_not_need_the_integration(install):
    install(acme=with_integration("3"))
    assert select_backend(CUDA).backend == "acme"


@pytest.mark.parametrize(
    ("name", "setting", "fault"),
    [
        ("acme_big", "KVSCRUB_ACME_BIG_DMA", r"acme \(.* and acme_big \(.* each have a setting"),
        ("admin", "KVSCRUB_ADMIN_KEY", r"admin \(.* KVSCRUB_ADMIN_KEY, which is kvscrub's own"),
    ],
)
def test_settings_that_clash(install, name, setting, fault):
    integration = "Integration(settings={{'{}': ('on',)}})".format
    install(acme=with_integration(integration("KVSCRUB_ACME_BIG_DMA")))
    install(**{name: with_integration(integration(setting), name, is_present=False)})
    with pytest.raises(kvscrub.KVScrubError, match=fault):
        Settings.from_environment()


def test_a_vendor_may_not_take_a_built_in_ones_name(install):
    install(cuda="VENDOR = vendor('acme', is_present=lambda: True)")
    with pytest.raises(kvscrub.KVScrubError, match=r"cuda_port .* each have the name cuda"):
        select_backend(CUDA)


def test_a_predicate_may_not_initialise_the_device(install, monkeypatch):
    # No device here can be initialised, so the predicate sets the flag that `init` would.
    monkeypatch.setattr(torch.xpu, "_initialized", False)
    predicate = "lambda: not setattr(torch.xpu, '_initialized', True)"
    install(acme=f"VENDOR = vendor('acme', device_type='xpu', is_present={predicate})")
    with pytest.raises(kvscrub.KVScrubError, match=r"its is_present initialised torch\.xpu"):
        integration_for("xpu")
