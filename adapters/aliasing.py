"""Proof that no byte belongs to two block ids."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.ranges import Ranges

# Bounds the time and memory of the block-by-block comparison. No layout of vLLM's needs one.
MAX_COMPARED_RANGES = 1 << 23


class SharedByte(NamedTuple):
    address: int
    block_ids: tuple[int, int]


def find_shared_byte(ranges: Ranges, num_blocks: int) -> SharedByte | None:
    """Find a byte that `ranges` give to two different ids, if there is one."""
    if num_blocks == 1:
        return None
    for cluster in _clusters_to_compare(ranges, num_blocks):
        if shared := _compare_every_block(cluster, num_blocks):
            return shared
    return None


def _clusters_to_compare(ranges: Ranges, num_blocks: int) -> Iterator[Ranges]:
    """Group ranges that reach into the same memory, and skip the groups that are obviously safe.

    A group is safe when it has one stride and a block's bytes all lie within one
    stride's length, for then each block has a page to itself.
    """
    ranges = ranges.take(np.argsort(ranges.starts))
    ends = ranges.starts + ranges.lengths
    reach = np.maximum.accumulate(ends + (num_blocks - 1) * ranges.strides)
    firsts = np.flatnonzero(np.r_[True, ranges.starts[1:] >= reach[:-1]])

    spans = np.maximum.reduceat(ends, firsts) - ranges.starts[firsts]
    shortest_strides = np.minimum.reduceat(ranges.strides, firsts)
    longest_strides = np.maximum.reduceat(ranges.strides, firsts)
    may_overlap = (shortest_strides != longest_strides) | (spans > shortest_strides)

    stops = np.r_[firsts[1:], len(ranges)]
    for first, stop in zip(firsts[may_overlap], stops[may_overlap], strict=True):
        yield ranges.take(np.arange(first, stop))


def _compare_every_block(ranges: Ranges, num_blocks: int) -> SharedByte | None:
    compared_blocks = min(num_blocks, MAX_COMPARED_RANGES // len(ranges))
    starts = (np.outer(np.arange(compared_blocks), ranges.strides) + ranges.starts).ravel()
    order = np.argsort(starts)
    block_ids, range_indices = np.divmod(order, len(ranges))
    starts = starts[order]
    reach = np.maximum.accumulate(starts + ranges.lengths[range_indices])

    # Up to the first clash, every run of overlapping ranges has a single owner. So that clash
    # is a range that starts inside the run before it, under another id than its predecessor's.
    clashes = np.flatnonzero((starts[1:] < reach[:-1]) & (block_ids[1:] != block_ids[:-1]))
    if clashes.size:
        at = clashes[0]
        return SharedByte(int(starts[at + 1]), (int(block_ids[at]), int(block_ids[at + 1])))
    if compared_blocks < num_blocks:
        raise UnsafeLayoutError(
            f"cannot prove that different ids share no bytes: {len(ranges):,} irregularly "
            f"interleaved ranges in each of {num_blocks:,} blocks exceed the limit of "
            f"{MAX_COMPARED_RANGES:,} in all"
        )
    return None
