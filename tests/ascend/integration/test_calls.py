"""The tables of device calls in docs/performance.md are what the model counts."""

import pytest

from kvscrub.integration.step_ids import StepIds
from tests.ascend.engine import IS_V1, dense, hybrid
from tests.ascend.npu_model.runtime import Fault
from tests.engines.releases import RELEASE

pytestmark = pytest.mark.skipif(
    RELEASE not in [(0, 23), (0, 35)], reason="the tables are for the oldest and newest releases"
)

LIKE_QWEN_3_5 = {
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
LIKE_QWEN_3_8B = {"num_hidden_layers": 36, "num_attention_heads": 8, "num_key_value_heads": 8}
COLUMNS = {
    "310P": ("device copy", "memset", "tensor write", "stream read", "conversion"),
    "A2": ("tensor write", "Triton launch", "copy"),
}
COSTS = ("host allocation", "device allocation", "compilation", "bus byte")


def count(device, zeroer, groups):
    block_ids = StepIds(groups)
    block_ids.groups = groups
    with device.counting() as calls:
        zeroer.zero_block_ids(block_ids)
    # Only the calls count here, and the interpreter would take minutes over these pages.
    device.discard_queue()
    assert calls.keys() <= {*COLUMNS[device.soc], "DMA task", *COSTS}
    return calls


def assert_documented(rows, pytestconfig):
    text = "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in rows)
    print(text)
    assert text in (pytestconfig.rootpath / "docs/performance.md").read_text()


@pytest.mark.npu_model("310P", "A2")
def test_the_documented_calls(start, device, pytestconfig):
    if device.soc == "A2" and "triton" not in pytestconfig.getoption("--npu-model"):
        pytest.skip("the table is for an A2 with Triton")
    engine = start(hybrid(**LIKE_QWEN_3_5), num_gpu_blocks_override=12)
    (attention,) = engine.attention_groups
    states = [group for group in range(4) if group != attention]

    def row(name, zeroer, groups):
        calls = count(device, zeroer, groups)
        if device.soc == "310P" and zeroer is engine.zeroer:
            assert calls.keys().isdisjoint(COSTS)
        return ["0.23.0" if IS_V1 else "0.35.0rc1", name, *map(calls.__getitem__, columns)]

    columns, decodes = COLUMNS[device.soc], dict.fromkeys([1, 2, 5], attention)
    rows = [
        row("vllm-ascend", engine.stock_zeroer(), decodes),
        row("kvscrub", engine.zeroer, decodes),
        row("kvscrub, with state", engine.zeroer, decodes | dict(enumerate(states, 6))),
    ]
    assert_documented(rows, pytestconfig)


@pytest.mark.slow
@pytest.mark.npu_model("310P")
def test_the_documented_cost_of_one_block_of_an_8b_model(start, device, pytestconfig):
    engine = start(dense(**LIKE_QWEN_3_8B), num_gpu_blocks_override=3, max_model_len=128)

    def row(name, zeros_from, call):
        assert engine.status["details"]["zeros_from"] == zeros_from
        calls = count(device, engine.zeroer, {1: 0})
        calls["bus byte"] = f"{calls['bus byte'] / (1 << 20):g}"
        return [name, *(calls[kind] for kind in (call, "DMA task", *COSTS))]

    copied = row("Copy", "device", "device copy")
    device.faults["memcpy_async"] = Fault()
    engine.zeroer.zero_null_block()
    assert_documented([copied, row("Memset", "host", "memset")], pytestconfig)
