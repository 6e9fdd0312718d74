"""More ids or ranges than one axis of a launch holds."""

import pytest
import torch

MANY = 70_000


@pytest.fixture(autouse=True)
def not_interpreted(target):
    if (target.backend, target.device) == ("cuda", "cpu"):
        pytest.skip("this takes the interpreter minutes")


def test_many_ids(target):
    cache = torch.ones(MANY + 1000, 32, dtype=torch.uint8, device=target.device)
    block_ids = [block for block in range(MANY + 999) if block % 100]
    zeroer = target.zeroer(cache, len(cache))
    zeroer.zero_block_ids(block_ids)
    kept = sorted(set(range(len(cache))).difference(block_ids))
    assert len(block_ids) > MANY
    assert cache.cpu().sum(1).nonzero().flatten().tolist() == zeroer.dirty_block_ids() == kept
    assert cache.cpu().sum() == 32 * len(kept)


def test_many_ranges(target):
    arena = target.arena(3 * MANY * 32)
    view = arena.view((3, MANY, 16), (MANY * 32, 32, 1))
    target.zeroer(view, 3).zero_block_ids([1])
    arena.assert_cleared_exactly([view], 3, [1])
