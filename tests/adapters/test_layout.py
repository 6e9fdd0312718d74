"""From views to byte ranges: what is merged, and what is refused."""

import numpy as np
import pytest
import torch

from kvscrub import CacheView, KVScrubError, create_zeroer
from kvscrub.adapters import aliasing
from kvscrub.adapters.layout import plan_layout
from kvscrub.commands.conformance.suite import layouts
from kvscrub.commands.conformance.suite.arena import Arena


@pytest.mark.parametrize(
    ("make_views", "lengths"),
    [
        (layouts.interleaved_keys_and_values, [512]),
        (layouts.narrow_view_before_wide_at_one_address, [448]),
        (layouts.state_overlaid_on_attention, [2432, 10]),
        (layouts.keys_and_values_outermost, [64, 64]),
    ],
)
def test_ranges_that_touch_or_overlap_are_merged(make_views, lengths):
    layout = plan_layout(make_views(Arena(layouts.ARENA_BYTES)), layouts.BLOCKS)
    assert layout.ranges.lengths.tolist() == lengths


def test_storages_that_wrap_one_memory_are_merged_and_checked_together():
    memory = np.ones((5, 16), dtype=np.uint8)
    short, long = torch.from_numpy(memory.ravel()[:56]), torch.from_numpy(memory)
    zeroer = create_zeroer([short.as_strided((4, 8), (16, 1)), long[:4, 4:]], 4)
    zeroer.zero_block_ids([3])
    assert (zeroer.bytes_per_block, memory.sum(axis=1).tolist()) == (16, [16, 16, 16, 0, 16])

    with pytest.raises(KVScrubError, match="shares bytes"):
        create_zeroer([long[:4], torch.from_numpy(memory[1:])], 4)


def test_a_refusal_names_both_views_and_both_blocks():
    memory = torch.ones(9, 16)
    caches = {"apart": torch.ones(8, 4), "keys": memory[:8], "state": [None, memory[1:, 8:]]}
    message = r"block 1 of caches\['keys'\] shares bytes with block 0 of caches\['state'\]\[1\]"
    with pytest.raises(ValueError, match=message):
        create_zeroer(caches, 8)


@pytest.mark.parametrize("strides", [(0, 1), (7, 1), (1, 3)])
def test_a_view_whose_own_blocks_overlap_is_refused(strides):
    with pytest.raises(KVScrubError, match=r"of caches shares bytes with block \d of caches"):
        create_zeroer(Arena(256).view((4, 8), strides), 4)


def test_a_layout_too_large_to_prove_is_refused(monkeypatch):
    monkeypatch.setattr(aliasing, "MAX_COMPARED_RANGES", 11)
    arena = Arena(layouts.ARENA_BYTES)
    with pytest.raises(KVScrubError, match="cannot prove"):
        create_zeroer(layouts.different_strides_interleaved(arena), layouts.BLOCKS)
    assert create_zeroer(layouts.packed_with_gaps(arena), layouts.BLOCKS).bytes_per_block == 149_504


def _containing_itself():
    caches = []
    caches.append(caches)
    return caches


CACHE = torch.ones(8, 4)


@pytest.mark.parametrize(
    ("caches", "num_blocks", "error", "message"),
    [
        ({"a": [CACHE, "x"]}, 8, TypeError, r"caches\['a'\]\[1\] must be a tensor.* not str"),
        (np.ones((8, 4)), 8, TypeError, "not ndarray"),
        ([CacheView([CACHE])], 8, TypeError, r"caches\[0\].tensor must be a tensor"),
        (_containing_itself(), 8, ValueError, "contains itself"),
        (CACHE, 3, ValueError, "8 rows along dimension 0, which 3 blocks do not divide"),
        (CACHE, 16, ValueError, "do not divide"),
        (CACHE, 0, ValueError, "num_blocks must be from 1"),
        (None, 2**31, ValueError, "num_blocks must be from 1"),
        (CACHE, 8.0, TypeError, "num_blocks must be an integer"),
        (CACHE, True, TypeError, "num_blocks must be an integer"),
        (CacheView(CACHE, block_dim=2), 4, ValueError, "block_dim cannot be 2"),
        (CacheView(CACHE, block_dim="0"), 4, TypeError, "block_dim of caches"),
        (torch.tensor(1.0), 1, ValueError, "block_dim cannot be 0"),
        (CacheView(CACHE, rows_per_block=3), 4, ValueError, "cannot have 3 rows each"),
        (CacheView(CACHE, rows_per_block=0), 4, ValueError, "cannot have 0 rows each"),
        (CACHE.to_sparse(), 8, ValueError, "dense tensor"),
        (CACHE.to("meta"), 8, ValueError, "memory behind it"),
        (CACHE.to("meta")[4:], 4, ValueError, "memory behind it"),
        ([torch.empty(1, 4_200_000)[:, ::2]], 1, ValueError, r"2,100,000 byte ranges.*caches\[0\]"),
    ],
)
def test_bad_caches_are_refused_with_the_cause(caches, num_blocks, error, message):
    with pytest.raises(error, match=message) as raised:
        create_zeroer(caches, num_blocks)
    assert isinstance(raised.value, KVScrubError)
