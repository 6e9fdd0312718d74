"""The sizes of launches and tables, which need no GPU."""

import os

import pytest
import torch

from kvscrub import create_zeroer
from kvscrub.adapters.layout import MAX_BLOCKS, plan_layout
from kvscrub.bench.geometries import GEOMETRIES
from kvscrub.cuda import launcher, tiles
from kvscrub.cuda.tiles import cut_into_tiles
from tests.arena import Arena

CUDA_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


def tiles_of(caches, num_blocks):
    return cut_into_tiles(plan_layout(caches, num_blocks).ranges).table


@pytest.mark.parametrize("count", [1, 6870, 65_535, 65_536, 70_000, MAX_BLOCKS])
def test_a_grid_is_within_cudas_limits_and_holds_every_id(count):
    (packed,) = [geometry for geometry in GEOMETRIES if geometry.is_packed]
    num_tiles = len(tiles_of(packed.allocate(2, "cpu"), 2))
    grid = launcher.grid_for_blocks(num_tiles, count)
    assert all(0 < size <= limit for size, limit in zip(grid, CUDA_GRID_LIMITS, strict=True))
    assert count <= grid[1] * grid[2] < count + grid[2]


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="for the interpreter")
@pytest.mark.parametrize("count", [9, 41])
def test_ids_that_spill_onto_the_third_axis(monkeypatch, count):
    monkeypatch.setattr(launcher, "_MAX_GRID_Y", 7)
    monkeypatch.setattr(tiles, "_NEIGHBOURS_FOR_SHORT_RANGES", 2)
    arena = Arena(100 * 32)
    view, block_ids = arena.view((95, 32)), range(1, 2 * count, 2)
    zeroer = create_zeroer(view, 95, "cuda")
    zeroer.zero_block_ids(block_ids)
    arena.assert_cleared_exactly([view], 95, block_ids)
    assert zeroer.dirty_block_ids() == sorted(set(range(95)).difference(block_ids))
    zeroer.clear_all()
    arena.assert_cleared_exactly([view], 95, range(95))


@pytest.mark.parametrize("row_stride", [32_768, 32_768 + 128], ids=["adjacent", "apart"])
def test_the_table_for_200_layers_of_64_rows_is_under_8_mib(row_stride):
    layers = [torch.empty(64, row_stride, dtype=torch.uint8)[:, :32_768] for _ in range(200)]
    assert 0 < tiles_of(layers, 1).nbytes < 8 << 20
