"""Arguments that are too deep or too long are refused without being expanded."""

import tracemalloc

import numpy as np
import pytest
import torch

from kvscrub import CacheView, KVScrubError, clear_stale_decode_states, create_zeroer
from kvscrub.adapters import block_ids, nesting
from kvscrub.adapters.block_ids import pack_block_ids


def nested(leaf, depth, wrap=lambda inner: [inner]):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def doubled(leaf, depth):
    return nested(leaf, depth, lambda inner: [inner, inner])


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"key": x}], ids=["lists", "dicts"])
def test_caches_nest_1000_deep_and_no_deeper(wrap):
    cache = torch.ones(4, 8)
    create_zeroer(nested(cache, 1000, wrap), 4).clear_all()
    assert not cache.any()
    for depth in (1001, 5000):
        with pytest.raises(KVScrubError, match="caches is nested more than 1,000 deep"):
            create_zeroer(nested(cache, depth, wrap), 4)


def test_a_nesting_that_doubles_at_each_level_is_refused():
    with pytest.raises(KVScrubError, match="caches has more than 262,144 entries"):
        create_zeroer(doubled(torch.ones(4, 8), 900), 4)


def test_a_shared_list_counts_each_time_and_so_does_none(monkeypatch):
    monkeypatch.setattr(nesting, "MAX_ENTRIES", 14)
    assert create_zeroer(doubled(torch.ones(4, 8), 3), 4).bytes_per_block == 32
    with pytest.raises(KVScrubError, match="more than 14 entries"):
        create_zeroer([*doubled(None, 3), None], 4)


@pytest.mark.parametrize(
    "make_value",
    [lambda: nested(1, 5000), lambda: doubled(1, 100), lambda: 10**5000],
    ids=["deep", "doubled", "digits"],
)
def test_an_error_quotes_only_the_start_of_a_value(make_value):
    cache, value = torch.ones(4, 8), make_value()
    for call in (
        lambda: create_zeroer(cache, value),
        lambda: create_zeroer(cache, 4, backend=value),
        lambda: create_zeroer(CacheView(cache, block_dim=value), 4),
        lambda: create_zeroer(CacheView(cache, rows_per_block=value), 4),
        lambda: create_zeroer(cache, 4).zero_block_ids([value]),
    ):
        with pytest.raises(KVScrubError, match=r"^.{,200}$"):
            call()


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        pytest.param(range(10**8), "block id 4 is outside", id="range"),
        pytest.param(range(10**30), "block id 4 is outside", id="range-without-len"),
        pytest.param(range(3, -(10**30), -2), "block id -1 is outside", id="descending"),
        pytest.param(range(-(10**30), 3), f"block id -{10**30} is", id="bad-start"),
        pytest.param(np.broadcast_to(1, 10**12), "at most 16,777,216 block ids", id="array"),
        pytest.param(torch.tensor(1).expand(10**8), "at most 16,777,216 block ids", id="tensor"),
        pytest.param(np.broadcast_to(4, 10**7), "block id 4 is outside", id="bad-array"),
        pytest.param(torch.tensor(1.0).expand(10**7), "must be integers", id="floats"),
    ],
)
def test_too_many_ids_are_refused_without_being_listed(ids, message):
    cache = torch.ones(4, 8)
    zeroer = create_zeroer(cache, 4)
    tracemalloc.start()
    try:
        with pytest.raises(KVScrubError, match=message):
            zeroer.zero_block_ids(ids)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    assert cache.all()


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_a_call_may_name_as_many_ids_as_the_limit_or_the_pool(monkeypatch, form):
    monkeypatch.setattr(block_ids, "MAX_IDS_IN_A_CALL", 50)
    for num_blocks, most in (4, 50), (60, 60):
        assert pack_block_ids(form([3] * most), num_blocks).tolist() == [3] * most
        with pytest.raises(KVScrubError, match=f"at most {most} block ids, not {most + 1}"):
            pack_block_ids(form([3] * (most + 1)), num_blocks)


@pytest.mark.parametrize(
    "ids",
    [
        range(300),
        range(299, -1, -1),
        range(2, 301, 3),
        range(298, -2, -7),
        range(5, 10**30, 10**31),
        range(10**30, 0),
        np.arange(256, dtype=np.uint8),
        np.arange(300, dtype=">u8")[::-3],
        np.arange(300).astype(object),
        torch.arange(300, dtype=torch.int16)[::2],
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_long_ranges_and_arrays_are_packed_in_order(ids):
    assert pack_block_ids(ids, 300).tolist() == [int(block_id) for block_id in ids]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.array([1] * 50 + [2**32 + 1, -1]), f"block id {2**32 + 1} is outside"),
        (np.array([1] * 50 + [-1], dtype=np.int8), "block id -1 is outside"),
        (torch.tensor([1] * 50 + [300]), "block id 300 is outside"),
        (torch.ones(50, dtype=torch.bool), "must be integers, not True"),
        (torch.ones(50, dtype=torch.bfloat16), "must be integers, not 1.0"),
        (np.array([1] * 50 + [True], dtype=object), "must be integers, not True"),
        (np.ma.masked_equal([1] * 50 + [-1], -1), "must be integers, not None"),
    ],
)
def test_a_long_array_is_refused_for_its_first_bad_id(ids, message):
    with pytest.raises(KVScrubError, match=message):
        pack_block_ids(ids, 300)


@pytest.mark.parametrize("shape", [(10**12,), (1, 10**12), (10**12, 0)])
def test_too_many_stale_rows_are_refused(target, shape):
    state = torch.ones(4, 8, device=target.device)
    mask = torch.tensor(False).to(target.device).expand(shape[0])
    indices = torch.tensor(1).to(target.device).expand(shape)
    with pytest.raises(KVScrubError, match="at most 16,777,216 indices"):
        target.zeroer(state, 4).clear_stale_states(mask, indices)
    with pytest.raises(KVScrubError, match="at most 16,777,216 indices"):
        clear_stale_decode_states(mask, indices, state, backend=target.backend)
    assert state.all()
