"""The table of device calls in docs/ascend.md is what the model counts."""

import pytest

from kvscrub.integration.step_ids import StepIds
from tests.ascend.engine import IS_0_23, hybrid

pytestmark = pytest.mark.npu_model("310P", "A2")

LIKE_QWEN_3_5 = {
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
COLUMNS = ("memset", "tensor write", "Triton launch", "copy", "stream read", "conversion")


def test_the_documented_counts(start, device, pytestconfig):
    if device.soc == "A2" and "triton" not in pytestconfig.getoption("--npu-model"):
        pytest.skip("the table is for an A2 with Triton")
    engine = start(hybrid(**LIKE_QWEN_3_5), num_gpu_blocks_override=12)
    (attention,) = engine.attention_groups
    states = [group for group in range(4) if group != attention]
    release = "0.23.0" if IS_0_23 else "0.35.0rc1"

    def row(name, zeroer, groups):
        block_ids = StepIds(groups)
        block_ids.groups = groups
        with device.counting() as calls:
            zeroer.zero_block_ids(block_ids)
        # Only the calls count here, and the interpreter would take minutes over these pages.
        device.discard_queue()
        assert calls.keys() <= set(COLUMNS)
        cells = [f"{device.soc}, {release}", name, *(calls[column] for column in COLUMNS)]
        return f"| {' | '.join(map(str, cells))} |"

    decodes = dict.fromkeys([1, 2, 5], attention)
    rows = [
        row("vllm-ascend", engine.stock_zeroer(), decodes),
        row("kvscrub", engine.zeroer, decodes),
        row("kvscrub, with state", engine.zeroer, decodes | dict(enumerate(states, 6))),
    ]
    print(*rows, sep="\n")
    assert "\n".join(rows) in (pytestconfig.rootpath / "docs/ascend.md").read_text()
