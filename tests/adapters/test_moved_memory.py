"""A cache's memory can move, shrink or be replaced after its zeroer is made."""

import numpy as np
import pytest
import torch

import kvscrub

BLOCKS, WIDTH = 4, 64


@pytest.fixture(autouse=True)
def not_on_an_npu(target):
    if target.device == "npu":
        pytest.skip("resizing a storage has not been tried on an NPU")


def ones(target, rows=BLOCKS):
    return torch.ones(rows, WIDTH, dtype=torch.uint8, device=target.device)


def over_numpy_memory(memory):
    """A tensor whose memory the test can still read after the storage has given it up."""
    return torch.from_numpy(memory).view(BLOCKS, WIDTH)


def zeroed_rows(cache):
    assert torch.equal(cache.amax(1), cache.amin(1)), "a row is cleared in part"
    return (cache.amax(1) == 0).nonzero().flatten().tolist()


def new_row(target, block_id):
    return torch.tensor([False]).to(target.device), torch.tensor([block_id]).to(target.device)


def release_and_regrow(cache):
    """Returns tensors that the allocator may have put at the old address."""
    cache.untyped_storage().resize_(0)
    bystanders = [torch.ones_like(cache) for _ in range(8)]
    cache.untyped_storage().resize_(cache.nbytes)
    return bystanders


def grow_and_shrink(cache):
    cache.resize_(100 * BLOCKS, WIDTH).resize_(BLOCKS, WIDTH)
    return [torch.ones_like(cache) for _ in range(8)]


def set_to_other_memory(cache):
    old = cache.detach()
    cache.set_(torch.ones_like(cache))
    return [old]


def assign_data(cache):
    old, cache.data = cache.detach(), torch.ones_like(cache)
    return [old]


CALLS = {
    "few ids": (lambda zeroer, target: zeroer.zero_block_ids([3]), [3]),
    "many ids": (lambda zeroer, target: zeroer.zero_block_ids([3] * 33), [3]),
    "stale states": (lambda zeroer, target: zeroer.clear_stale_states(*new_row(target, 3)), [3]),
    "all": (lambda zeroer, target: zeroer.clear_all(), [0, 1, 2, 3]),
}


@pytest.mark.parametrize(
    "move", [release_and_regrow, grow_and_shrink, set_to_other_memory, assign_data]
)
def test_a_clear_follows_the_tensor(target, move):
    unmoved, cache = ones(target), ones(target)
    zeroer = target.zeroer([unmoved, cache], BLOCKS)
    for block_id in (1, 2):
        bystanders = move(cache)
        for tensor in (unmoved, cache, *bystanders):
            tensor.fill_(1)
        zeroer.zero_block_ids([block_id])
        assert zeroed_rows(cache) == zeroed_rows(unmoved) == [block_id]
        assert all(bystander.all() for bystander in bystanders)


@pytest.mark.parametrize("name", CALLS)
def test_every_call_follows_a_storage_into_shared_memory(target, name):
    if target.device != "cpu":
        pytest.skip("share_memory_ moves only host memory")
    call, cleared = CALLS[name]
    memory = np.ones(BLOCKS * WIDTH, dtype=np.uint8)
    cache = over_numpy_memory(memory)
    zeroer = target.zeroer(cache, BLOCKS)
    cache.share_memory_()
    call(zeroer, target)
    assert (zeroed_rows(cache), memory.all()) == (cleared, True)


def test_the_scan_reads_the_present_bytes(target):
    cache = ones(target)
    zeroer = target.zeroer(cache, BLOCKS)
    bystanders = release_and_regrow(cache)
    cache.zero_()[2, 5] = 1
    assert (zeroer.dirty_block_ids(), all(map(torch.all, bystanders))) == ([2], True)


def test_one_of_two_storages_at_one_address_may_move(target):
    if target.device != "cpu":
        pytest.skip("share_memory_ moves only host memory")
    memory = np.ones(BLOCKS * WIDTH, dtype=np.uint8)
    caches = [over_numpy_memory(memory), over_numpy_memory(memory)]
    zeroer = target.zeroer(caches, BLOCKS)
    for block_id, cache in enumerate(caches):
        cache.share_memory_()
        zeroer.zero_block_ids([block_id])
    assert [zeroed_rows(cache) for cache in caches] == [[0, 1], [0, 1]]


def test_a_released_storage_is_refused_until_it_is_back(target):
    kept, cache = ones(target), ones(target)
    zeroer = target.zeroer([kept, cache], BLOCKS)
    cache.untyped_storage().resize_(0)
    for call in [*(call for call, _ in CALLS.values()), lambda *_: zeroer.dirty_block_ids()]:
        with pytest.raises(kvscrub.KVScrubError, match=r"has changed.*caches\[1\]"):
            call(zeroer, target)
    assert kept.all()

    cache.untyped_storage().resize_(cache.nbytes)
    cache.fill_(1)
    zeroer.zero_block_ids([1])
    assert zeroed_rows(cache) == [1]


def shrink_in_place(cache, size):
    """What an allocator does when it gives a smaller storage the address of the released one.

    Returns the storage that now owns the memory.
    """
    storage, address = cache.untyped_storage(), cache.data_ptr()
    if not hasattr(storage, "_swap_data_ptr_"):
        pytest.skip("this release of torch cannot place a storage at a chosen address")
    owner = torch.UntypedStorage(0, device=cache.device)
    owner._swap_data_ptr_(storage)
    storage._swap_data_ptr_(owner[:size])
    assert (cache.data_ptr(), storage.nbytes()) == (address, size)
    return torch.empty(0, dtype=torch.uint8, device=cache.device).set_(owner)


@pytest.mark.parametrize("name", CALLS)
def test_a_storage_that_shrank_at_its_address_is_refused(target, name):
    cache = ones(target)
    zeroer = target.zeroer(cache, BLOCKS)
    memory = shrink_in_place(cache, WIDTH)
    with pytest.raises(kvscrub.KVScrubError, match="needs 256 bytes of its storage, which has 64"):
        CALLS[name][0](zeroer, target)
    assert memory.all()


def test_a_layers_call_does_not_reuse_its_plan_for_a_smaller_storage(target):
    state = ones(target)
    kvscrub.clear_stale_decode_states(*new_row(target, 0), state, backend=target.backend)
    memory = shrink_in_place(state.fill_(1), WIDTH)
    with pytest.raises(kvscrub.KVScrubError, match=r"states\[0\] needs 256 bytes"):
        kvscrub.clear_stale_decode_states(*new_row(target, 3), state, backend=target.backend)
    assert memory.all()


def test_the_operator_of_compiled_code_follows_too(target):
    cache = ones(target)
    zeroer = target.zeroer(cache, BLOCKS)
    bystanders = release_and_regrow(cache)
    torch.ops.kvscrub.clear_stale_states(*new_row(target, 2), [cache.fill_(1)], zeroer._handle)
    assert (zeroed_rows(cache), all(map(torch.all, bystanders))) == ([2], True)


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.resize_(100 * BLOCKS, WIDTH),
        lambda cache: cache.set_(cache.new_empty(WIDTH, BLOCKS).T),
        lambda cache: setattr(cache, "data", cache.short()),
    ],
    ids=["shape", "strides", "dtype"],
)
def test_a_tensor_that_moved_and_has_another_form_is_refused(target, change):
    cache = ones(target)
    zeroer = target.zeroer(cache, BLOCKS)
    change(cache)
    cache.fill_(1)
    with pytest.raises(kvscrub.KVScrubError, match="caches has another shape, strides"):
        zeroer.zero_block_ids([1])
    assert cache.all()


def test_a_move_that_makes_two_ids_share_bytes_is_refused(target):
    memory, cache = ones(target, BLOCKS + 1), ones(target)
    zeroer = target.zeroer([memory[:-1], cache], BLOCKS)
    cache.data = memory[1:]
    with pytest.raises(kvscrub.KVScrubError, match="shares bytes"):
        zeroer.zero_block_ids([1])
    assert memory.all()


def test_a_later_view_of_a_storage_is_followed_from_the_next_call_on_all_blocks(target):
    memory = ones(target, 2 * BLOCKS)
    first, second = memory[:BLOCKS], memory[BLOCKS:]
    zeroer = target.zeroer([first, second], BLOCKS)
    second.data = ones(target)
    zeroer.zero_block_ids([1])
    assert (zeroed_rows(memory), zeroed_rows(second)) == ([1, BLOCKS + 1], [])
    assert zeroer.dirty_block_ids() == [0, 1, 2, 3]
    zeroer.zero_block_ids([2])
    assert (zeroed_rows(memory), zeroed_rows(second)) == ([1, 2, BLOCKS + 1], [2])
