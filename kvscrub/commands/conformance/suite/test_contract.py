"""What every back end promises."""

import gc
import weakref

import numpy as np
import pytest
import torch

import kvscrub
from kvscrub.adapters.zeroer import dirty_flags
from kvscrub.commands.conformance.suite.layouts import ARENA_BYTES, BLOCKS, LAYOUTS

every_layout = pytest.mark.parametrize("make_views", LAYOUTS.values(), ids=LAYOUTS)


@every_layout
def test_a_clear_writes_exactly_the_blocks_bytes(target, make_views):
    arena = target.arena(ARENA_BYTES)
    views = make_views(arena)
    zeroer = target.zeroer(views, BLOCKS)
    for block_ids in ([0], [5, 2, 5], [1, 3, 4]):
        arena.refill()
        zeroer.zero_block_ids(block_ids)
        arena.assert_cleared_exactly(views, BLOCKS, block_ids)


@every_layout
def test_clear_all_spares_padding_and_gaps(target, make_views):
    arena = target.arena(ARENA_BYTES)
    views = make_views(arena)
    target.zeroer(views, BLOCKS).clear_all()
    arena.assert_cleared_exactly(views, BLOCKS, range(BLOCKS))


@every_layout
def test_one_byte_anywhere_in_a_block_makes_it_dirty(target, make_views):
    arena = target.arena(ARENA_BYTES)
    views = make_views(arena)
    zeroer = target.zeroer(views, BLOCKS)
    zeroer.clear_all()
    assert zeroer.dirty_block_ids() == []

    for block_id, position, value in [(1, 0, 0x01), (3, -1, 0x80), (4, 2, 0xFF)]:
        arena.memory[arena.offsets_of(views, BLOCKS, block_id)[position]] = value
    assert zeroer.dirty_block_ids() == [1, 3, 4]


def test_it_names_its_back_end_and_size(target):
    zeroer = target.zeroer(target.arena(4096).view((4, 100), (128, 1)), 4)
    assert isinstance(zeroer, kvscrub.KVBlockZeroer)
    assert (zeroer.backend, zeroer.num_blocks, zeroer.bytes_per_block) == (target.backend, 4, 100)


def test_negative_zero_nan_and_infinity_are_dirty_and_become_zero_bits(target):
    cache = torch.tensor([[-0.0], [0.0], [torch.nan], [torch.inf]], device=target.device)
    zeroer = target.zeroer(cache, 4)
    assert zeroer.dirty_block_ids() == [0, 2, 3]
    np.testing.assert_array_equal(dirty_flags(zeroer), [True, False, True, True], strict=True)
    zeroer.zero_block_ids([0, 2, 3])
    assert cache.view(torch.int32).tolist() == [[0]] * 4


def test_caches_nest_and_may_lie_in_separate_storages(target):
    arenas = [target.arena(1024) for _ in range(3)]
    views = [arena.view((4, 64)) for arena in arenas]
    caches = {"a": (views[0], None), "b": [{"c": kvscrub.CacheView(views[1])}, torch.empty(0)]}
    target.zeroer([caches, views[2], views[2]], 4).zero_block_ids([2])
    for arena, view in zip(arenas, views, strict=True):
        arena.assert_cleared_exactly([view], 4, [2])


@pytest.mark.parametrize("caches", [None, [], {"layer": torch.empty(0, 8)}])
def test_with_no_view_it_does_nothing(target, caches):
    zeroer = target.zeroer(caches, 4)
    zeroer.warmup()
    zeroer.zero_block_ids([3])
    zeroer.clear_all()
    assert (zeroer.backend, zeroer.dirty_block_ids()) == (target.backend, [])


@pytest.mark.parametrize(
    "block_ids",
    [
        [],
        (5, 1, 3),
        range(1, 6, 2),
        [np.int64(1), np.uint8(3), torch.tensor(5)],
        np.array([5, 0, 3, 0, 1], dtype=np.uint16)[::2],
        torch.tensor([3, 1, 5], dtype=torch.int32),
        torch.tensor([]),
    ],
    ids=repr,
)
def test_ids_come_in_any_form(target, block_ids):
    arena = target.arena(1024)
    view = arena.view((6, 32))
    target.zeroer(view, 6).zero_block_ids(block_ids)
    arena.assert_cleared_exactly([view], 6, [int(block_id) for block_id in block_ids])


@pytest.mark.parametrize("count", [1, 2, 31, 32, 33, 39, 40, 200])
def test_any_number_of_ids(target, count):
    arena = target.arena(300 * 48)
    view = arena.view((300, 48))
    block_ids = np.random.default_rng(count).permutation(np.arange(1, 300))[:count].tolist()
    target.zeroer(view, 300).zero_block_ids(block_ids)
    arena.assert_cleared_exactly([view], 300, block_ids)


@pytest.mark.parametrize("good_ids", [[2], [2] * 500], ids=["short", "long"])
@pytest.mark.parametrize(
    ("bad_id", "error"),
    [
        (-2, ValueError),
        (6, ValueError),
        (2**32 + 1, ValueError),
        (1.5, TypeError),
        (1.0, TypeError),
        (True, TypeError),
        (np.False_, TypeError),
        (torch.tensor(True), TypeError),
        ("1", TypeError),
        (None, TypeError),
    ],
    ids=repr,
)
def test_a_bad_id_raises_before_any_write(target, good_ids, bad_id, error):
    arena = target.arena(1024)
    zeroer = target.zeroer(arena.view((6, 32)), 6)
    with pytest.raises(error, match="block id") as raised:
        zeroer.zero_block_ids([*good_ids, bad_id])
    assert isinstance(raised.value, kvscrub.KVScrubError)
    arena.assert_untouched()


@pytest.mark.parametrize(
    "block_ids",
    [3, None, "12", b"\1", np.array([1.0]), torch.tensor([True]), torch.tensor([[1]]), np.array(1)],
    ids=repr,
)
def test_a_bad_collection_of_ids_raises_before_any_write(target, block_ids):
    arena = target.arena(1024)
    with pytest.raises(kvscrub.KVScrubError, match="block ids must"):
        target.zeroer(arena.view((6, 32)), 6).zero_block_ids(block_ids)
    arena.assert_untouched()


def test_warmup_changes_no_byte(target):
    arena = target.arena(1024)
    target.zeroer(arena.view((6, 33)), 6).warmup()
    arena.assert_untouched()


@pytest.mark.parametrize("used_in_inference_mode", [False, True])
@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_inference_mode_does_not_matter(target, made_in_inference_mode, used_in_inference_mode):
    with torch.inference_mode(made_in_inference_mode):
        cache = torch.ones(4, 8, device=target.device)
        zeroer = target.zeroer(cache, 4)
    with torch.inference_mode(used_in_inference_mode):
        zeroer.zero_block_ids([1])
        assert zeroer.dirty_block_ids() == [0, 2, 3]
        zeroer.clear_all()
    assert not cache.cpu().any()


def test_it_keeps_its_tensors_until_closed(target):
    cache = torch.ones(4, 8, device=target.device)
    tensor, storage = weakref.ref(cache), weakref.ref(cache.untyped_storage())
    zeroer = target.zeroer(cache, 4)
    zeroer.zero_block_ids([1])
    zeroer.checksum_blocks([1])
    del cache
    gc.collect()
    assert tensor() is not None

    zeroer.close()
    zeroer.close()
    assert (tensor(), storage()) == (None, None)
    for method in (zeroer.clear_all, zeroer.dirty_block_ids, zeroer.warmup):
        with pytest.raises(kvscrub.KVScrubError, match="closed"):
            method()
    for method in (zeroer.zero_block_ids, zeroer.checksum_blocks):
        with pytest.raises(kvscrub.KVScrubError, match="closed"):
            method([1])


def test_it_follows_a_tensor_to_other_memory(target):
    old, new = target.arena(1024), target.arena(1024)
    cache = old.view((6, 32))
    zeroer = target.zeroer(cache, 6)
    cache.data = new.view((6, 32), offset=3)
    zeroer.zero_block_ids([4])
    old.assert_untouched()
    new.assert_cleared_exactly([cache], 6, [4])


def test_offsets_past_32_bits(target):
    stride = (1 << 31) + 48
    # On the CPU, pages that are never touched take no memory.
    memory = torch.empty(2 * stride + 96, dtype=torch.uint8, device=target.device)
    surroundings = memory.as_strided((3, 96), (stride, 1)).fill_(7)
    target.zeroer(surroundings[:, 16:80], 3).zero_block_ids([2])
    assert surroundings.tolist() == [[7] * 96, [7] * 96, [7] * 16 + [0] * 64 + [7] * 16]
