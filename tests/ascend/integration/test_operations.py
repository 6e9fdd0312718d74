"""Reset, free mode and the audit, in vllm-ascend's engines."""

import pytest
import torch

import kvscrub
from tests.ascend.engine import ATTENTION, dense, hybrid
from tests.public_keys import EMPTY_AUDIT

pytestmark = pytest.mark.npu_model("310P", "A2")


def dirty_ids(engine):
    tensors = [blocks for group in engine.blocks() for blocks in group.values()]
    return {i for blocks in tensors for i in blocks.flatten(1).any(1).nonzero().flatten().tolist()}


def test_a_reset_leaves_no_byte_and_no_hash(start, device):
    engine = start(dense(), enable_prefix_caching=True)
    engine.serve([300])
    with device.counting() as calls:
        kvscrub.reset(engine.llm)
    assert (dirty_ids(engine), calls["conversion"]) == (set(), 0)
    assert engine.serve([300]).prefix_hits == 0


def test_free_mode_clears_a_freed_block_in_every_group(start):
    engine = start(hybrid(), {"MODE": "free"}, enable_prefix_caching=False)
    poisoned = dirty_ids(engine)
    used = set(engine.serve([300, 40]).handed_out)
    assert used < poisoned
    assert dirty_ids(engine) == poisoned - used
    assert engine.status["cleared_by_cause"]["free"]["blocks"] == len(used)


def test_a_tenant_leaves_nothing_in_a_block_that_another_group_receives(start):
    """On a 310P each group has memory of its own, and a forget cannot clear another's block."""
    engine = start(hybrid(), enable_prefix_caching=False)
    received = set(engine.serve(salt="leaves").handed_out)
    # As if the tenant had filled them in every group.
    engine.poison()
    reused = set(engine.serve([300], salt="stays").handed_out)
    assert kvscrub.forget(engine.llm, "leaves")["blocks"] == len(received - reused) > 0
    assert received & reused
    assert not (received - reused) & dirty_ids(engine)
    tensors = [blocks for group in engine.blocks() for blocks in group.values()]
    assert not any(blocks[sorted(received)].eq(0xFF).any() for blocks in tensors)


def test_the_audit_reads_attention_in_its_own_format(start):
    engine = start(dense(), {"MODE": "free"}, enable_prefix_caching=True)
    kvscrub.reset(engine.llm)
    cached, _, free = engine.serve([300]).handed_out
    audit = kvscrub.audit(engine.llm)
    by_the_clock = {"oldest_cached_seconds": None, "verified_blocks": 0}
    assert audit | by_the_clock == EMPTY_AUDIT | {"cached_blocks": 2}

    with torch.inference_mode():
        blocks = engine.blocks()[0][ATTENTION, 1]
        blocks[[cached, free]] = 0xFF
    audit = kvscrub.audit(engine.llm)
    for kind, block in (("non_finite", cached), ("free_with_data", free)):
        assert [(one["layers"], one["blocks"]) for one in audit[kind]] == [([ATTENTION], [block])]
