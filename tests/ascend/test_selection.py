import json
import subprocess
import sys

import pytest
import torch

import kvscrub
from kvscrub.commands.cli import main

pytestmark = pytest.mark.npu_model("310P", "A2")

BACKEND_OF = {"310P": "ascend-310p", "A2": "ascend"}

_CLEAR_A_BLOCK = """
import sys, torch, kvscrub
from tests.ascend.npu_model import libraries
from kvscrub.ascend.conformance.tiled_caches import tiled

libraries.install(sys.argv[1])
keys = tiled() if sys.argv[1] == "310P" else None
zeroer = kvscrub.create_zeroer([keys, torch.ones(8, 16, device="npu")], 8)
zeroer.warmup()
zeroer.zero_block_ids(range(7))
print(zeroer.backend, zeroer.dirty_block_ids(), "triton" in sys.modules, "vllm" in sys.modules)
"""


def test_the_soc_decides(device):
    assert (
        kvscrub.create_zeroer(torch.ones(4, 8, device="npu"), 4).backend == BACKEND_OF[device.soc]
    )


def test_an_installed_triton_is_neither_chosen_nor_imported(device, pytestconfig):
    command = [sys.executable, "-c", _CLEAR_A_BLOCK, device.soc]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert output == f"{BACKEND_OF[device.soc]} [7] False False\n"


def test_another_chips_back_end_says_why_it_cannot_serve(device):
    (other,) = set(BACKEND_OF.values()) - {BACKEND_OF[device.soc]}
    with pytest.raises(kvscrub.KVScrubError, match=f"this is an Ascend {device.soc}"):
        kvscrub.create_zeroer(torch.ones(4, 8, device="npu"), 4, other)
    with pytest.raises(kvscrub.KVScrubError, match="the cuda back end cannot serve npu"):
        kvscrub.create_zeroer(torch.ones(4, 8, device="npu"), 4, "cuda")


def test_info_names_the_back_end(device, capsys):
    assert main(["info", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["device"][:3], info["backend"]) == ("npu", BACKEND_OF[device.soc])
    assert device.soc in info["reason"]
