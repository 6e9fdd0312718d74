"""`kvscrub bench` and `kvscrub conformance`, on the model of the device."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch

from kvscrub.commands.bench import blocks, command, set_up, states
from kvscrub.commands.bench.geometries import Geometry
from kvscrub.commands.conformance.command import plan_tests

pytestmark = pytest.mark.npu_model("310P", "A2")

SUITE, TILED = "kvscrub.commands.conformance.suite", "kvscrub.ascend.conformance"
PLANS = {"310P": (["ascend-310p", "torch"], [SUITE, TILED]), "A2": (["ascend", "torch"], [SUITE])}

_RUN_CONFORMANCE = """
import sys
from kvscrub.commands.cli import main
from tests.ascend.npu_model import libraries

device = libraries.install(sys.argv[1])
status = main(["conformance", "-k", "packed_with_gaps or test_tiled"])
print(status, device.calls["tensor write"] > 0, device.calls["compilation"])
"""


def test_conformance_tests_tiled_tensors_on_a_310p_only(device):
    assert plan_tests(torch.device("npu"), None) == PLANS[device.soc]


@pytest.mark.slow
@pytest.mark.npu_model("310P")
def test_conformance_tests_the_operators_that_a_server_runs(device, pytestconfig):
    program = [sys.executable, "-c", _RUN_CONFORMANCE, device.soc]
    output = subprocess.check_output(program, cwd=pytestconfig.rootpath, text=True)
    assert output.splitlines()[-1] == "0 True 0"


@pytest.fixture
def run_small_bench(device, monkeypatch, capsys):
    geometries = [
        Geometry("split", (64, 64), 8, (3,), rows_per_block=2),
        Geometry("packed", (64, 32), 8, (1,), is_packed=True),
    ]
    small = states.States(layers=2, slots=8, batch=4, heads=4, head_size=8, new_rows=(0, 3))
    parts = {
        "blocks": partial(blocks.time_blocks, geometries=geometries),
        "states": partial(states.time_states, states=small),
        "set-up": partial(set_up.time_set_up, layer_counts=[1]),
    }
    monkeypatch.setattr(command, "_PARTS", parts)
    monkeypatch.setattr(command, "_CALLS", 2)
    # vLLM has no zeroer for an NPU, and importing it here would fix its platform for later tests.
    monkeypatch.setattr(blocks, "version_of", lambda name: None)

    def run(*parts):
        capsys.readouterr()
        assert command.run_bench(parts, None, as_json=True) == 0
        return json.loads(capsys.readouterr().out)["contests"]

    return run


def test_the_bench_times_the_operators_that_a_server_runs(run_small_bench, device):
    with device.counting() as calls:
        comparisons = run_small_bench()
    assert len(comparisons) == 9
    assert all("kvscrub" in comparison["timings"] for comparison in comparisons)
    assert {name for comparison in comparisons for name in comparison["not_run"]} == {"vLLM"}
    assert (calls["tensor write"] > 0, calls["compilation"]) == (True, 0)


def test_the_bench_goes_on_without_a_peer_that_fails(run_small_bench, device):
    """vllm-ascend reports that a 310P's indexed writes are unreliable."""
    device.missing_operations.add(torch.ops.aten._index_put_impl_.default)
    for comparison in run_small_bench("states"):
        assert "kvscrub" in comparison["timings"]
        assert "it raised RuntimeError" in comparison["not_run"]["gather, multiply, scatter"]
