"""Addresses of 2^63 and more, which an Intel XPU has.

The tensors are real, but no memory lies behind a high one. Planning never reads it, and the
kernels' loads and stores are redirected to an arena.
"""

import os

import numpy as np
import pytest
import torch

from kvscrub import KVScrubError, clear_stale_decode_states, create_zeroer
from kvscrub.adapters.views import resolve_views
from kvscrub.commands.conformance.suite.arena import Arena

XPU = 0xFFFF_D556_B640_0000
SIZE = 4096
HIGH = pytest.mark.parametrize("address", [XPU, 2**63, 2**64 - SIZE], ids=hex)
BLOCKS = 4


@pytest.fixture(autouse=True)
def _print_no_values(monkeypatch):
    """pytest's report of a failure would read them, and crash."""
    for owner in (torch.Tensor, torch.UntypedStorage):
        monkeypatch.setattr(owner, "__repr__", object.__repr__)


def memory_at(address):
    # torch takes the address as an int64, and reports it unsigned.
    bits = int(np.uint64(address).view(np.int64))
    storage = torch._C._construct_storage_from_data_pointer(bits, torch.device("cpu"), SIZE)
    memory = torch.empty(0, dtype=torch.uint8).set_(storage)
    assert memory.data_ptr() == address
    return memory


def views_of(memory):
    """Ragged and repeated ranges, a view that overlays those, and aligned words."""
    return [
        memory.as_strided((BLOCKS, 3, 21), (200, 50, 1), 301),
        memory.as_strided((BLOCKS, 40), (200, 1), 311),
        memory.view(torch.float32).as_strided((BLOCKS, 16), (32, 1), 512),
    ]


@HIGH
def test_the_torch_back_end_writes_at_the_same_offsets_as_at_a_low_address(address):
    low, high = torch.empty(SIZE, dtype=torch.uint8), memory_at(address)
    zeroer = create_zeroer([views_of(low), views_of(high)], BLOCKS)
    zeroer.warmup()
    assert zeroer.bytes_per_block == 2 * (71 + 21 + 64)

    def windows_on(memory):
        return [
            (window.data_ptr() - memory.data_ptr(), window.dtype, window.shape, window.stride())
            for window in zeroer._windows
            if window.untyped_storage().data_ptr() == memory.data_ptr()
        ]

    assert windows_on(high) == windows_on(low) != []


@HIGH
def test_ids_that_share_bytes_are_found_beside_a_low_cache(address):
    pages = memory_at(address).view(-1, 16)
    caches = {"low": torch.ones(8, 4), "keys": pages[-9:-1], "state": pages[-8:, 8:]}
    message = r"block 1 of caches\['keys'\] shares bytes with block 0 of caches\['state'\]"
    with pytest.raises(KVScrubError, match=message):
        create_zeroer(caches, 8)


def test_addresses_that_differ_only_in_the_top_bit_share_nothing():
    low, high = memory_at(XPU - 2**63).view(-1, 16), memory_at(XPU).view(-1, 16)
    assert create_zeroer([low[:8], high[1:9]], 8).bytes_per_block == 32


def test_a_cache_may_move_to_a_high_address():
    cache = torch.ones(BLOCKS, SIZE // BLOCKS, dtype=torch.uint8)
    zeroer = create_zeroer(cache, BLOCKS)
    cache.set_(memory_at(XPU).view_as(cache))
    zeroer.warmup()
    assert [window.data_ptr() for window in zeroer._windows] == [XPU]


@pytest.mark.parametrize("address", [2**63 - SIZE, 2**63 - 16], ids=hex)
def test_a_storage_that_reaches_2_to_the_63_from_below_is_refused(address):
    with pytest.raises(KVScrubError, match=r"caches\[0\] reaches address 2\^63"):
        create_zeroer([memory_at(address)], BLOCKS)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="for the interpreter")
def test_the_kernels_reach_the_right_bytes_of_a_low_and_a_high_cache(monkeypatch):
    from triton.runtime import interpreter

    from kvscrub.cuda.reader import find_non_finite

    low, behind_high, native = Arena(SIZE), Arena(SIZE), interpreter._interpreter
    shift = np.uint64(XPU - behind_high.memory.data_ptr())

    def redirected(access):
        return lambda at, *rest: access(np.where(at >> np.uint64(63), at - shift, at), *rest)

    for name in ("load", "store"):
        monkeypatch.setattr(native, name, redirected(getattr(native, name)))
    high = views_of(memory_at(XPU))
    caches = [*views_of(low.memory), *high]

    def assert_cleared(block_ids):
        for arena in (low, behind_high):
            arena.assert_cleared_exactly(views_of(arena.memory), BLOCKS, block_ids)

    zeroer = create_zeroer(caches, BLOCKS, "cuda")
    zeroer.zero_block_ids([3])
    assert_cleared([3])
    clear_stale_decode_states(torch.tensor([False]), torch.tensor([1]), *caches, backend="cuda")
    assert_cleared([1, 3])
    assert zeroer.dirty_block_ids() == [0, 2]
    assert (zeroer.checksum_blocks(range(BLOCKS)) != 0).tolist() == [True, False, True, False]
    zeroer.clear_all()
    assert_cleared(range(BLOCKS))
    views_of(behind_high.memory)[-1][2, 5] = torch.nan
    assert find_non_finite(*resolve_views(high[-1], BLOCKS), np.arange(BLOCKS)).tolist() == [2]
