"""`AscendKVBlockZeroer`, built by hand as vllm-ascend's runners build their own."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import kvscrub
from kvscrub.ascend.conformance.tiled_caches import BLOCKS, assert_cleared_exactly, tiled
from tests.ascend.engine import IS_V1, NUM_BLOCKS, hybrid
from tests.ascend.zeroers import plain

pytestmark = pytest.mark.npu_model("310P", "A2")


def build(groups, kernel_block_sizes, layers, runner_only=()):
    zeroer = kvscrub.AscendKVBlockZeroer(torch.device("npu"), pin_memory=True)
    zeroer.init_meta(
        attn_groups_iter=iter(groups),
        kernel_block_sizes=kernel_block_sizes,
        cache_dtype="auto",
        runner_only_attn_layers=set(runner_only),
        static_forward_context=layers,
    )
    return zeroer


@pytest.fixture
def two_groups(vllm_ascend, device):
    """Blocks of 256 tokens, as 4 kernel blocks in one group and as 2 in the other."""
    from vllm.v1.worker.utils import AttentionGroup

    if IS_V1:
        from vllm.v1.kv_cache_interface import FullAttentionSpec
    else:
        from vllm_ascend.core.kv_cache_compat import FullAttentionSpec

    spec = FullAttentionSpec(block_size=256, num_kv_heads=2, head_size=256, dtype=torch.float16)
    groups = [
        AttentionGroup(None, ["wide", "encoder"], spec, 0),
        AttentionGroup(None, ["narrow"], replace(spec, head_size=128, head_size_v=128), 1),
    ]
    shapes = {"wide": (4 * BLOCKS, 32, 64, 16), "narrow": (2 * BLOCKS, 16, 128, 16)}
    make = tiled if device.soc == "310P" else plain
    layers = {n: SimpleNamespace(kv_cache=(make(s), make(s))) for n, s in shapes.items()}
    return groups, layers


def tensors_of(layers):
    return [tensor for layer in layers.values() for tensor in layer.kv_cache]


@pytest.mark.parametrize("sizes", [[64, 128], [[64], [128, 64]]], ids=["flat", "nested"])
def test_each_group_has_its_own_rows_per_block(two_groups, sizes):
    groups, layers = two_groups
    zeroer = build(groups, sizes, layers, runner_only=["encoder"])
    zeroer.warmup(BLOCKS)
    zeroer.zero_block_ids([1, 2, 7])
    zeroer.enabled = False
    zeroer.zero_block_ids([4])
    assert_cleared_exactly(tensors_of(layers), [1, 2, 7])


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [([64, 64], "a block of narrow would have"), ([64, 96], "kernel blocks of 96")],
)
def test_a_wrong_kernel_block_size_is_refused(two_groups, sizes, cause):
    groups, layers = two_groups
    with pytest.raises(kvscrub.KVScrubError, match=cause):
        build(groups, sizes, layers, runner_only=["encoder"])


def test_a_bad_id_writes_nothing(two_groups):
    groups, layers = two_groups
    zeroer = build(groups, [64, 128], layers, runner_only=["encoder"])
    with pytest.raises(kvscrub.KVScrubError, match=f"block id {BLOCKS} "):
        zeroer.zero_block_ids([1, BLOCKS])
    assert_cleared_exactly(tensors_of(layers), [])


def test_it_does_not_drop_ids_before_init_meta():
    with pytest.raises(kvscrub.KVScrubError, match="call init_meta first"):
        kvscrub.AscendKVBlockZeroer(torch.device("npu"), False).zero_block_ids([1])


def test_on_a_runners_cache_it_writes_what_vllm_ascends_zeroer_does(start):
    engine = start(hybrid(), {"MODE": "off"})
    groups = [group for groups in engine.runner.attn_groups for group in groups]
    results = []
    for zeroer in (
        build(groups, engine.runner.kernel_block_sizes, engine.layers),
        engine.stock_zeroer(),
    ):
        engine.poison()
        zeroer.zero_block_ids([2, NUM_BLOCKS - 1])
        attention = engine.blocks()[engine.attention_groups[0]]
        results.append(torch.stack(list(attention.values())))
    assert not results[0][:, 2].any()
    assert torch.equal(*results)
