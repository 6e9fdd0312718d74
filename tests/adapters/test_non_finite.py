"""Every back end's scan agrees with torch's `isfinite`, and reads only the blocks' own bytes."""

import numpy as np
import pytest
import torch

from kvscrub import CacheView
from kvscrub.adapters import non_finite
from kvscrub.adapters.selection import backend_for
from kvscrub.adapters.views import resolve_views

BLOCKS = 6
NAN_BYTE = 0xFF


def scan(target, view, num_blocks, block_ids, dtype=np.int64):
    (resolved,) = resolve_views(view, num_blocks)
    find = backend_for(resolved.tensor.device, target.backend).find_non_finite
    found = find(resolved, np.array(block_ids, dtype=dtype))
    assert found.dtype == np.int64
    return found.tolist()


@pytest.mark.parametrize("dtype", non_finite.NON_FINITE_BITS, ids=str)
def test_the_edges_of_each_format(target, dtype):
    if target.device == "npu" and dtype not in (torch.float16, torch.float32):
        pytest.skip("not every Ascend chip has this dtype")
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
    specials = torch.tensor([0, -0.0, 1, torch.inf, -torch.inf, torch.nan]).to(dtype).view(integer)
    largest = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min]).to(dtype).view(integer)
    values = torch.cat([specials, largest, largest + 1, specials - 1]).view(dtype)

    expected = (~values.float().isfinite()).nonzero().flatten().tolist()
    assert 0 < len(expected) < len(values)
    assert scan(target, values.to(target.device), len(values), range(len(values))) == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_ids_may_have_any_integer_dtype(target, dtype):
    values = torch.ones(256, 4)
    values[[0, 7, 255], 2] = torch.nan
    assert scan(target, values.to(target.device), 256, [0, 1, 255], dtype) == [0, 255]


SHAPES = {
    "dense": ((6, 4, 8), None, 0, {}),
    "longer than a tile": ((6, 20_000), (20_008, 1), 0, {}),
    "unaligned and padded": ((6, 8_195), (8_199, 1), 6, {}),
    "split blocks": ((18, 5), (8, 1), 0, {}),
    "keys and values outermost": ((2, 6, 8), None, 0, {"block_dim": 1}),
    "spare rows": ((15, 8), None, 0, {"rows_per_block": 2}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_first_and_last_values_count_and_padding_does_not(target, name, monkeypatch):
    monkeypatch.setattr(non_finite, "_MAX_PIECE_BYTES", 130)
    shape, strides, offset, placement = SHAPES[name]
    values = torch.ones(shape, dtype=torch.float16)
    block_dim = placement.get("block_dim", 0)
    rows = placement.get("rows_per_block", shape[block_dim] // BLOCKS)
    by_row = values.movedim(block_dim, 0)
    by_row[(1 * rows, *[0] * (values.ndim - 1))] = torch.nan
    by_row[(5 * rows - 1, *[-1] * (values.ndim - 1))] = -torch.inf
    by_row[3 * rows] = by_row[BLOCKS * rows :] = torch.nan

    arena = target.arena(1 << 18)
    arena.memory.copy_(torch.full(arena.memory.shape, NAN_BYTE, dtype=torch.uint8))
    tensor = arena.view(shape, strides, offset=offset, dtype=torch.float16)
    # As integers, because a device that saturates may not copy a NaN.
    tensor.view(torch.int16).copy_(values.view(torch.int16))
    view = CacheView(tensor, **placement)
    assert scan(target, view, BLOCKS, [0, 1, 2, 4, 5]) == [1, 4]
    assert scan(target, view, BLOCKS, []) == []


@pytest.mark.cuda
def test_on_a_gpu_it_needs_no_memory_like_the_caches():
    blocks = 70_000
    cache = torch.zeros(blocks, 8192, dtype=torch.bfloat16, device="cuda")
    cache[-1, -1] = torch.nan
    (view,) = resolve_views(cache, blocks)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = backend_for(cache.device, "cuda").find_non_finite(view, np.arange(blocks))
    assert found.tolist() == [blocks - 1]
    assert torch.cuda.max_memory_allocated() - before < 20 * blocks
