"""Seeded random caches, on every back end, against the byte-for-byte oracle."""

import math
import random

import pytest
import torch

from kvscrub import CacheView, KVScrubError

ARENA_BYTES = 1 << 18
DTYPES = [
    *(torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.int64),
]

every_seed = pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]
)


@pytest.fixture
def cases(target):
    """For each seed. The interpreter takes milliseconds over every range."""
    return 10 if (target.backend, target.device) == ("cuda", "cpu") else 100


def packed_strides(dice, shape):
    """The axes in any order, some of them padded. Also gives the elements that they span."""
    strides, span = [0] * len(shape), 1
    for axis in dice.sample(range(len(shape)), len(shape)):
        strides[axis] = span + dice.choice([0, 0, 0, 1, 3])
        span = strides[axis] * shape[axis]
    return strides, span


def random_shape(dice, most_axes):
    shape = [dice.choice([1, 2, 3]) for _ in range(dice.randint(1, most_axes))]
    shape[dice.randrange(len(shape))] = dice.choice([1, 5, 8, 16])
    return shape


def a_layer(dice, arena, offset, num_blocks):
    """One tensor, with its blocks along any axis, and perhaps rows to spare after the last."""
    dtype, shape, rows = dice.choice(DTYPES), random_shape(dice, 3), dice.randint(1, 3)
    block_dim = dice.randint(0, len(shape))
    shape.insert(block_dim, num_blocks * rows + dice.choice([0, 0, 1]))
    strides, span = packed_strides(dice, shape)
    lead = dice.randrange(16) * dtype.itemsize
    tensor = arena.view(shape, strides, offset=offset + lead, dtype=dtype)
    block_dim -= dice.choice([0, len(shape)])
    return [CacheView(tensor, block_dim, rows)], lead + span * dtype.itemsize


def overlays(dice, arena, offset, num_blocks):
    """Several views of one run of pages, each somewhere in the page, as hybrids have."""
    members = []
    for _ in range(dice.randint(2, 4)):
        dtype, shape = dice.choice(DTYPES), random_shape(dice, 3)
        members.append((dtype, dice.randrange(40), shape, *packed_strides(dice, shape)))
    longest = max((lead + span) * dtype.itemsize for dtype, lead, _, _, span in members)
    page = 8 * (math.ceil(longest / 8) + dice.choice([0, 1, 16]))
    views = [
        arena.view(
            [num_blocks, *shape],
            [page // dtype.itemsize, *strides],
            offset=offset + lead * dtype.itemsize,
            dtype=dtype,
        )
        for dtype, lead, shape, strides, _ in members
    ]
    return views, num_blocks * page


@every_seed
def test_a_sound_layout_loses_exactly_its_blocks(target, seed, cases):
    dice, arena = random.Random(seed), target.arena(ARENA_BYTES)
    for _ in range(cases):
        num_blocks, views, offset = dice.randint(1, 5), [], 0
        for make in dice.choices([a_layer, overlays], k=dice.randint(1, 2)):
            made, size = make(dice, arena, offset, num_blocks)
            views += made
            offset += 8 * math.ceil(size / 8)
        block_ids = dice.choices(range(num_blocks), k=dice.randint(1, 2))

        arena.refill()
        target.zeroer(views, num_blocks).zero_block_ids(block_ids)
        arena.assert_cleared_exactly(views, num_blocks, block_ids)


def any_view(dice, arena, num_blocks):
    dtype = dice.choice([torch.uint8, torch.float16, torch.float32])
    shape = [dice.randint(1, 3) for _ in range(3)]
    block_dim = dice.randrange(3)
    shape[block_dim] = num_blocks * dice.randint(1, 2)
    strides = [dice.choice([0, 1, 1, 2, 3, 5, 12]) for _ in shape]
    strides[block_dim] = dice.choice([4, 9, 16, 32])
    offset = 4 * dice.randrange(40)
    return CacheView(arena.view(shape, strides, offset=offset, dtype=dtype), block_dim)


@every_seed
def test_any_strides_are_refused_exactly_when_ids_share_bytes(target, seed, cases):
    dice, arena, refused = random.Random(seed), target.arena(2048), 0
    for _ in range(cases):
        num_blocks = dice.randint(1, 4)
        views = [any_view(dice, arena, num_blocks) for _ in range(dice.randint(1, 3))]
        arena.refill()
        if arena.shares_bytes(views, num_blocks):
            refused += 1
            with pytest.raises(KVScrubError, match="shares bytes"):
                target.zeroer(views, num_blocks)
            arena.assert_untouched()
        else:
            block_id = dice.randrange(num_blocks)
            target.zeroer(views, num_blocks).zero_block_ids([block_id])
            arena.assert_cleared_exactly(views, num_blocks, [block_id])
    assert 0 < refused < cases
