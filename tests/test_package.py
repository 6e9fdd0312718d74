import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

import kvscrub
from kvscrub.commands.cli import main
from tests.engines.host import ROOT


def test_the_import_and_a_cpu_zeroer_load_no_vendor_library():
    program = """
import sys, kvscrub
assert "torch" not in sys.modules
import torch, kvscrub.plugin.settings, kvscrub.vendors, kvscrub.commands.vllm_plugins
kvscrub.create_zeroer(torch.ones(2, 2), 2).clear_all(), kvscrub.status
kvscrub.plugin.settings.Settings.from_environment()
kvscrub.commands.vllm_plugins.describe_vllm_plugins()
unwanted = {"triton", "torch_npu", "vllm", "pytest", "kvscrub.ascend.conformance"}
print(unwanted & sys.modules.keys(), torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set() False\n"


def test_every_public_name_resolves():
    assert [getattr(kvscrub, name).__name__ for name in kvscrub.__all__] == kvscrub.__all__


def test_a_server_cannot_find_the_interpreter_platform():
    groups = {entry.group for entry in metadata.distribution("kvscrub").entry_points}
    of_vllm = {group for group in groups if group.startswith("vllm")}
    assert of_vllm == {"vllm.endpoint_plugins", "vllm.general_plugins"}


def test_info_names_the_back_end_and_the_reason(monkeypatch, capsys):
    monkeypatch.delenv("KVSCRUB_MODE", raising=False)
    monkeypatch.setenv("KVSCRUB_BACKEND", "torch")
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert "Back end  torch: it was asked for by name" in text
    assert f"vllm {metadata.version('vllm')}" in text

    monkeypatch.setenv("VLLM_PLUGINS", "another")
    assert main(["info", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert info["plugin_not_loaded_because"] == "VLLM_PLUGINS='another' does not list kvscrub"


@pytest.mark.parametrize(
    ("options", "status", "outcome"), [([], 0, "1 skipped"), (["--require-hardware"], 1, "1 error")]
)
@pytest.mark.slow
def test_absent_hardware_skips_or_fails(options, status, outcome):
    selection = ["-m", "cuda", "tests/adapters/test_selection.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *selection, *options],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status
    assert outcome in result.stdout.splitlines()[-1]
    assert "needs an NVIDIA GPU, and this machine has none" in result.stdout
