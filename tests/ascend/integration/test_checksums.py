"""Checksums in vllm-ascend's runners."""

import numpy as np
import pytest
import torch

import kvscrub
from tests.ascend.engine import ATTENTION, hybrid
from tests.ascend.npu_model.runtime import Fault
from tests.engines.reads import prepare, read

pytestmark = pytest.mark.npu_model("310P", "A2")


def test_a_hybrid_is_read_with_no_conversion_and_an_audit_finds_damage(start, device):
    engine = start(hybrid(), enable_prefix_caching=True)
    assert engine.status["verify"] == "background"
    coverage, (attention,) = prepare(engine), engine.attention_groups
    covered, _, layers, _ = coverage.description.split()
    assert (coverage.fault, coverage.is_quick, covered) == (None, False, layers)

    engine.poison()
    with device.counting() as calls:
        readings = read(engine, {group: [3, 1] for group in coverage.groups})
    assert (calls["conversion"], calls["compilation"]) == (0, 0)
    assert readings.checksums.all()
    assert (readings.checksums[::2] == readings.checksums[1::2]).all()
    # A 310P computes no NaN, so its blocks are not searched.
    flagged = np.repeat([group == attention for group in coverage.groups], 2) & (
        not device.saturates
    )
    assert readings.non_finite.tolist() == flagged.tolist()

    engine.serve([3 * engine.scheduler.block_size])
    sound = kvscrub.audit(engine.llm)
    assert (sound["corrupt"], sound["verified_blocks"] > 0) == ([], True)
    with torch.inference_mode():
        engine.blocks()[attention][ATTENTION, 0][1:, -1] ^= 1
    assert kvscrub.audit(engine.llm)["corrupt"]

    if device.soc == "310P":
        before = read(engine, {attention: [1]})
        device.faults["memcpy_async"] = Fault()
        assert read(engine, {attention: [1]}) is None
        after = read(engine, {attention: [1]})
        assert (after.num_losses, after.num_layouts) == (before[2] + 1, before[3] + 1)
