"""The sizes of launches and tables, which need no GPU."""

import math
import os

import numpy as np
import pytest
import torch

from kvscrub import KVScrubError, clear_stale_decode_states, create_zeroer
from kvscrub.adapters.layout import MAX_BLOCKS, plan_layout
from kvscrub.adapters.views import resolve_views
from kvscrub.commands.bench.geometries import GEOMETRIES
from kvscrub.commands.conformance.suite.arena import Arena
from kvscrub.cuda import kernels, launcher, tiles
from kvscrub.cuda.reader import find_non_finite
from kvscrub.cuda.tiles import cut_into_tiles

CUDA_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
needs_interpreter = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="for the interpreter"
)


def tiles_of(caches, num_blocks):
    return cut_into_tiles(plan_layout(caches, num_blocks).ranges).table


@pytest.mark.parametrize("count", [1, 6870, 65_535, 65_536, 70_000, MAX_BLOCKS])
def test_a_grid_is_within_cudas_limits_and_holds_every_id(count):
    (packed,) = [geometry for geometry in GEOMETRIES if geometry.is_packed]
    num_tiles = len(tiles_of(packed.allocate(2, "cpu"), 2))
    grid = launcher.grid_for_blocks(num_tiles, count)
    assert all(0 < size <= limit for size, limit in zip(grid, CUDA_GRID_LIMITS, strict=True))
    assert count <= grid[1] * grid[2] < count + grid[2]


@needs_interpreter
@pytest.mark.parametrize("count", [9, 41])
def test_ids_that_spill_onto_the_third_axis(monkeypatch, count):
    monkeypatch.setattr(launcher, "_MAX_GRID_Y", 7)
    monkeypatch.setattr(tiles, "MAX_TILES", 2)
    arena = Arena(100 * 32)
    view, block_ids = arena.view((95, 32)), range(1, 2 * count, 2)
    zeroer = create_zeroer(view, 95, "cuda")
    zeroer.zero_block_ids(block_ids)
    arena.assert_cleared_exactly([view], 95, block_ids)
    assert zeroer.dirty_block_ids() == sorted(set(range(95)).difference(block_ids))
    zeroer.clear_all()
    arena.assert_cleared_exactly([view], 95, range(95))


@pytest.mark.parametrize(
    ("num_tiles", "count", "neighbours"),
    [
        (1, MAX_BLOCKS, 1),
        (1, MAX_BLOCKS, 64),
        (3, MAX_BLOCKS, 64),
        (1 << 15, 1 << 16, 1),
        (3 << 20, 1000, 10),
        (3 << 20, 1000, 64),
        (1, MAX_BLOCKS, tiles.MAX_TILES),
        (tiles.MAX_TILES, 1000, 1),
    ],
)
def test_no_launch_has_2_to_the_31_programs(num_tiles, count, neighbours):
    done = 0
    for first, part, grid in launcher.split_blocks(num_tiles, count, neighbours):
        assert first == done
        assert num_tiles * part <= math.prod(grid) < 2**31
        assert all(size <= limit for size, limit in zip(grid, CUDA_GRID_LIMITS, strict=True))
        done += part
    assert done == count


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=needs_interpreter),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)
def test_calls_that_are_split_reach_every_block(monkeypatch, device):
    kernel_class = type(kernels.zero_all_blocks)
    with_grid = kernel_class.__getitem__

    def with_small_grid(kernel, grid):
        assert math.prod(grid) <= 14
        return with_grid(kernel, grid)

    monkeypatch.setattr(kernel_class, "__getitem__", with_small_grid)
    monkeypatch.setattr(launcher, "_MAX_PROGRAMS", 14)
    monkeypatch.setattr(tiles, "MAX_TILES", 4)
    arena = Arena(40 * 32, device)
    view, kept = arena.view((37, 32)), [0, 14, 27, 36]
    block_ids = [block_id for block_id in reversed(range(37)) if block_id not in kept]
    zeroer = create_zeroer(view, 37, "cuda")
    zeroer.zero_block_ids(block_ids)
    arena.assert_cleared_exactly([view], 37, block_ids)
    assert zeroer.dirty_block_ids() == kept

    values = view.view(torch.float32)
    values[kept, 3] = torch.nan
    assert find_non_finite(*resolve_views(values, 37), np.arange(1, 37)).tolist() == kept[1:]
    zeroer.clear_all()
    arena.assert_cleared_exactly([view], 37, range(37))


@pytest.mark.parametrize(
    ("row_bytes", "num_tiles", "neighbours"),
    [(4096, 240, 1000), (4096, tiles.MAX_TILES // 999, 500), (65_536, 4, 1)],
)
def test_short_blocks_are_cleared_in_equal_rounds_that_fit_a_grid(row_bytes, num_tiles, neighbours):
    ranges = plan_layout(torch.empty(2, row_bytes, dtype=torch.uint8), 2).ranges
    assert tiles.count_neighbours(ranges, num_tiles, 1000) == neighbours


@needs_interpreter
def test_a_block_with_too_many_tiles_for_any_launch_is_refused(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_TILES", 2)
    arena = Arena(6 * tiles.TILE_BYTES)
    view, rows = arena.view((2, 3 * tiles.TILE_BYTES)), (torch.tensor([False]), torch.tensor([1]))
    with pytest.raises(KVScrubError, match="cuda back end takes at most 2"):
        create_zeroer(view, 2, "cuda")
    with pytest.raises(KVScrubError, match="cuda back end takes at most 2"):
        clear_stale_decode_states(*rows, view, backend="cuda")
    arena.assert_untouched()


@pytest.mark.parametrize("row_stride", [32_768, 32_768 + 128], ids=["adjacent", "apart"])
def test_the_table_for_200_layers_of_64_rows_is_under_8_mib(row_stride):
    layers = [torch.empty(64, row_stride, dtype=torch.uint8)[:, :32_768] for _ in range(200)]
    assert 0 < tiles_of(layers, 1).nbytes < 8 << 20
