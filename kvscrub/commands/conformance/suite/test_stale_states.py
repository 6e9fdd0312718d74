"""What every back end promises when the mask and the ids lie on the device."""

import gc
import weakref
from functools import partial

import pytest
import torch

import kvscrub
from kvscrub.commands.conformance.suite.layouts import ARENA_BYTES, BLOCKS, LAYOUTS

LAYOUTS_OF_STATES = [
    "dense_layers",
    "packed_with_gaps",
    "heads_outside_blocks",
    "every_other_element",
    "state_overlaid_on_attention",
    "odd_start_and_stride",
    "page_that_spills_into_a_second_tile_for_some_blocks",
    "different_strides_interleaved",
    "many_dtypes",
]


@pytest.fixture
def on_device(target):
    return lambda values, dtype=None: torch.as_tensor(values, dtype=dtype).to(target.device)


@pytest.fixture(params=["zeroer", "layer"])
def clearer(request, target):
    """Takes states, and gives a function of the mask and the indices."""

    def from_a_layer(*states):
        clear = partial(kvscrub.clear_stale_decode_states, backend=target.backend)
        return lambda mask, indices: clear(mask, indices, *states)

    def from_a_zeroer(*states):
        return target.zeroer(states, len(states[0])).clear_stale_states

    return from_a_zeroer if request.param == "zeroer" else from_a_layer


@pytest.mark.parametrize("make_views", LAYOUTS.values(), ids=LAYOUTS)
def test_a_zeroer_clears_exactly_the_new_rows_blocks(target, on_device, make_views):
    arena = target.arena(ARENA_BYTES)
    views = make_views(arena)
    zeroer = target.zeroer(views, BLOCKS)
    zeroer.clear_stale_states(on_device([False, True, False]), on_device([5, 2, 1]))
    arena.assert_cleared_exactly(views, BLOCKS, [5, 1])


@pytest.mark.parametrize("name", LAYOUTS_OF_STATES)
def test_a_layer_clears_exactly_the_new_rows_slots(target, on_device, name):
    arena = target.arena(ARENA_BYTES)
    states = LAYOUTS[name](arena)
    mask, indices = on_device([False, True, False]), on_device([[5, 0, 1], [2, 2, 2], [4, 3, 3]])
    kvscrub.clear_stale_decode_states(mask, indices, None, *states, backend=target.backend)
    arena.assert_cleared_exactly(states, BLOCKS, [0, 1, 3, 4, 5])


@pytest.mark.parametrize(
    ("mask", "indices", "cleared"),
    [
        pytest.param([False, True, False], [3, 7, -1], [3], id="padding"),
        pytest.param([False] * 4, [8, -8, 2**32 + 1, -(2**32) + 2], [], id="out-of-range"),
        pytest.param([False] * 3, [0, 7, 7], [0, 7], id="ends-and-repeats"),
        pytest.param([True, True], [1, 2], [], id="nobody-new"),
        pytest.param([True, False], [[1, 2, 3], [4, -1, 6]], [4, 6], id="speculative-slots"),
        pytest.param([], [], [], id="no-rows"),
        pytest.param([False], [[]], [], id="no-slots"),
    ],
)
def test_which_slots_are_cleared(target, on_device, clearer, mask, indices, cleared):
    arena = target.arena(1024)
    state = arena.view((8, 32))
    clearer(state)(on_device(mask, torch.bool), on_device(indices, torch.int64))
    arena.assert_cleared_exactly([state], 8, cleared)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_mask_and_the_indices_may_be_strided(target, on_device, clearer, dtype):
    arena = target.arena(1024)
    state = arena.view((16, 32))
    block_table = on_device(torch.arange(16).view(4, 4), dtype)
    mask = on_device([True, True, False, False, False, True])[1::2]
    clearer(state)(mask, block_table.T[1:, ::3])
    clearer(state)(mask, block_table[:3, 1])
    arena.assert_cleared_exactly([state], 16, [2, 14, 5])


def test_more_rows_than_one_scan_holds(target, on_device, clearer, monkeypatch):
    if target.backend == "cuda":
        monkeypatch.setattr("kvscrub.cuda.stale._PROGRAMS_TO_FILL_A_GPU", 2)
    arena = target.arena(700 * 16)
    state = arena.view((700, 16))
    new_rows = [0, 127, 128, 255, 256, 257, 599]
    mask = on_device([row not in new_rows for row in range(600)])
    clearer(state)(mask, on_device(range(100, 700)))
    arena.assert_cleared_exactly([state], 700, [100 + row for row in new_rows])


def test_nan_and_infinity_become_zero_bits(on_device, clearer):
    state = on_device([[1.0, 1.0]] * 3 + [[torch.nan, -torch.inf]])
    clearer(state)(on_device([False, True]), on_device([3, -1]))
    assert state.view(torch.int32).tolist() == [[0x3F800000] * 2] * 3 + [[0, 0]]


def test_without_a_mask_or_a_state_nothing_happens(target, on_device, clearer):
    arena = target.arena(1024)
    clearer(arena.view((8, 32)))(None, on_device([1]))
    target.zeroer(None, 8).clear_stale_states(on_device([False]), on_device([1]))
    kvscrub.clear_stale_decode_states(on_device([False]), on_device([1]), arena.view((0, 32)))
    arena.assert_untouched()


@pytest.mark.parametrize(
    ("mask", "indices", "error", "message"),
    [
        ([False], [1, 2], ValueError, r"one flag for each of the 2 rows .* not shape \(1,\)"),
        ([[False], [False]], [1, 2], ValueError, "one flag for each"),
        ([False], [[[1]]], ValueError, r"indices must be \[rows\] or \[rows, slots\]"),
        ([0, 1], [1, 2], TypeError, "has_initial_states must be a tensor of torch.bool"),
        ([False], [1.0], TypeError, "indices must be a tensor of torch.int32 or torch.int64"),
    ],
)
def test_bad_rows_raise_before_any_write(target, on_device, clearer, mask, indices, error, message):
    arena = target.arena(1024)
    with pytest.raises(error, match=message) as raised:
        clearer(arena.view((8, 32)))(on_device(mask), on_device(indices))
    assert isinstance(raised.value, kvscrub.KVScrubError)
    arena.assert_untouched()


def test_rows_must_be_tensors_on_the_states_device(target, on_device, clearer):
    arena = target.arena(1024)
    clear = clearer(arena.view((8, 32)))
    with pytest.raises(kvscrub.KVScrubError, match=r"indices must be a tensor .* not list"):
        clear(on_device([False]), [1])
    with pytest.raises(kvscrub.KVScrubError, match="indices is on meta but the states are on"):
        clear(on_device([False]), torch.ones(1, dtype=torch.int32, device="meta"))
    arena.assert_untouched()


@pytest.mark.parametrize(
    ("second_state", "message"),
    [
        (lambda arena: (arena.view((8, 4)),), r"states\[1\] must be a tensor or None, not tuple"),
        (lambda arena: arena.view((16, 4)), r"states\[1\] has shape \(16, 4\), but every state"),
        (lambda arena: arena.view((8, 4), offset=32), r"states\[1\] shares bytes with block 1"),
    ],
    ids=["nested", "other-count", "shared-bytes"],
)
def test_bad_states_raise_before_any_write(target, on_device, second_state, message):
    arena = target.arena(1024)
    arguments = on_device([False]), on_device([1]), arena.view((8, 32)), second_state(arena)
    with pytest.raises(kvscrub.KVScrubError, match=message):
        kvscrub.clear_stale_decode_states(*arguments, backend=target.backend)
    arena.assert_untouched()


def test_a_layers_call_keeps_no_state_alive_and_is_right_for_the_next_at_its_address(
    target, on_device
):
    arena = target.arena(1024)
    for shape, strides in [((8, 32), (32, 1)), ((8, 16), (32, 1)), ((8, 16), (16, 1))]:
        arena.refill()
        state = arena.view(shape, strides)
        rows = on_device([False]), on_device([3])
        kvscrub.clear_stale_decode_states(*rows, state, backend=target.backend)
        arena.assert_cleared_exactly([state], 8, [3])

    storage = weakref.ref(state.untyped_storage())
    del arena, state
    gc.collect()
    assert storage() is None


def test_a_closed_zeroer_raises(target, on_device):
    zeroer = target.zeroer(on_device([[1], [1]], torch.int8), 2)
    zeroer.close()
    with pytest.raises(kvscrub.KVScrubError, match="closed"):
        zeroer.clear_stale_states(on_device([False]), on_device([1]))
