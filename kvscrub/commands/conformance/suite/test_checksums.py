"""What every back end promises of `checksum_blocks`."""

import numpy as np
import pytest
import torch

import kvscrub
from kvscrub.commands.conformance.suite.layouts import ARENA_BYTES, BLOCKS, LAYOUTS


def checksums(zeroer, block_ids):
    return zeroer.checksum_blocks(block_ids).cpu().tolist()


def random_words(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(1, 1 << 31, shape, dtype=np.int32))


def bytes_in_order(arena, views, block_id):
    """The offsets of a block's bytes, in an order that is the same for every block."""
    return np.concatenate([arena.offsets_of([view], BLOCKS, block_id) for view in views])


@pytest.mark.parametrize("make_views", LAYOUTS.values(), ids=LAYOUTS)
def test_a_checksum_depends_on_the_blocks_bytes_and_on_nothing_else(target, make_views):
    """Every block is a copy of block 0, amid noise. Then the middle four are changed."""
    arena = target.arena(ARENA_BYTES)
    views = make_views(arena)
    offsets = [bytes_in_order(arena, views, block_id) for block_id in range(BLOCKS)]
    for own in offsets[1:]:
        arena.noise[own] = arena.noise[offsets[0]]
    arena.noise[offsets[1][0]] ^= 0x01
    arena.noise[offsets[2][-1]] ^= 0x80
    arena.noise[offsets[3][len(offsets[3]) // 2]] ^= 0x10
    arena.noise[offsets[4]] = 0
    arena.refill()

    *different, copy = checksums(target.zeroer(views, BLOCKS), range(BLOCKS))
    assert (copy, different[4]) == (different[0], 0)
    assert len(set(different)) == len(different)
    arena.assert_untouched()


def test_there_is_an_int64_on_the_device_for_each_id_in_order(target):
    zeroer = target.zeroer(random_words(4, 8).to(target.device), 4)
    by_id = zeroer.checksum_blocks(range(4))
    assert (by_id.dtype, by_id.device.type) == (torch.int64, target.device)
    assert checksums(zeroer, np.array([3, 0, 1, 3])) == by_id.cpu()[[3, 0, 1, 3]].tolist()
    assert checksums(zeroer, []) == []
    assert checksums(target.zeroer(None, 4), [1, 2]) == [0, 0]
    for wrong in ([4], [-1], [1.0]):
        with pytest.raises(kvscrub.KVScrubError, match="block id"):
            zeroer.checksum_blocks(wrong)


def test_equal_bytes_have_equal_checksums_at_any_address(target):
    values, arena = random_words(2, 5000).view(torch.uint8), target.arena(1 << 16)
    found = []
    for offset, stride in (0, 20_000), (16, 20_496), (3, 20_001):
        cache = arena.view(values.shape, (stride, 1), offset=offset)
        for row, own in zip(cache, values, strict=True):
            row.copy_(own)
        found.append(checksums(target.zeroer(cache, 2), [0, 1]))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("flipped", [1, -(1 << 31), -1], ids=["lowest", "highest", "all"])
def test_changed_bits_in_any_word_are_noticed(target, flipped):
    blocks = random_words(12).repeat(13, 1)
    blocks[:12].diagonal().bitwise_xor_(flipped)
    assert len(set(checksums(target.zeroer(blocks.to(target.device), 13), range(13)))) == 13


def test_moved_words_heads_and_layers_are_noticed(target):
    # A head is 16 KiB, so that a key which repeated from tile to tile would show.
    sound = random_words(2, 2, 4096)
    blocks = [sound, sound.flip(0), sound.flip(1), sound.roll(1, 2), sound.clone(), sound.clone()]
    blocks[-2][0, 0, [5, 6]] = sound[0, 0, [6, 5]]
    # These four changes would cancel each other if the keys lay on a straight line.
    blocks[-1][0, 0, :4] += torch.tensor([1, -1, -1, 1], dtype=torch.int32)
    layers = [layer.contiguous().to(target.device) for layer in torch.stack(blocks).unbind(1)]
    assert len(set(checksums(target.zeroer(layers, 6), range(6)))) == 6


def test_a_read_comes_between_the_writes_around_it_and_follows_a_move(target):
    cache = random_words(2, 64).to(target.device)
    zeroer = target.zeroer(cache, 2)
    before = checksums(zeroer, [0, 1])
    zeroer.zero_block_ids([0])
    assert checksums(zeroer, [0, 1]) == [0, before[1]]
    cache.data = random_words(2, 64).flip(0).to(target.device)
    assert checksums(zeroer, [1, 0]) == before
