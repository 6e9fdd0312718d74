"""The Triton kernels that find the new rows on the device, and so need no wait for it.

Grid axis 0 is the tile. The programs along axis 1 share out the entries of `indices`. Each scans
its share of the mask and loops over the new rows, so a row that has state costs no program.

Their arguments are unspecialised 64-bit integers, as in `kernels`.
"""

import triton
import triton.language as tl

from kvscrub.cuda import tiles
from kvscrub.cuda.kernels import kernel, pointer, row_of, zero_tile

INLINE_RUNS = 3

_SCAN = tl.constexpr(128)
_TILE = tl.constexpr(tiles.TILE_BYTES)
_LONGEST_LEAD = tl.constexpr(tiles.WARP_BYTES - 1)


@triton.jit
def _load_stale_ids(rows: tl.tuple, entries: tl.tensor) -> tl.tensor:
    """The block id of each of these entries that is to be cleared, and -1 for the others."""
    count, slots, mask, mask_stride, indices, row_stride, slot_stride, id_bytes, num_blocks = rows
    row, slot = entries // slots, entries % slots
    is_new = tl.load(pointer(mask, tl.int8) + row * mask_stride, entries < count, other=1) == 0
    at = row * row_stride + slot * slot_stride
    if id_bytes == 8:
        ids = tl.load(pointer(indices, tl.int64) + at, is_new, other=-1)
    else:
        ids = tl.load(pointer(indices, tl.int32) + at, is_new, other=-1).to(tl.int64)
    return tl.where((ids >= 0) & (ids < num_blocks), ids, -1).to(tl.int32)


@triton.jit
def _zero_stale_tiles(rows: tl.tuple, tile: tl.tuple, RAGGED: tl.constexpr) -> None:
    first, step = tl.program_id(1).to(tl.int64), tl.num_programs(1).to(tl.int64)
    while first < rows[0]:
        ids = _load_stale_ids(rows, first + step * tl.arange(0, _SCAN))
        block_id = tl.max(ids)
        while block_id >= 0:
            zero_tile(tile, block_id, RAGGED)
            block_id = tl.max(tl.where(ids < block_id, ids, -1))
        first += step * _SCAN


# fmt: off
@kernel
def zero_stale_blocks(
    table: tl.int64, count: tl.int64, slots: tl.int64, mask: tl.int64, mask_stride: tl.int64,
    indices: tl.int64, row_stride: tl.int64, slot_stride: tl.int64, id_bytes: tl.int64,
    num_blocks: tl.int64,
    RAGGED: tl.constexpr,
) -> None:
    # fmt: on
    """Clear the new rows' blocks in all of a table's tiles. `count` is rows times slots."""
    if count > 0:
        rows = (
            count, slots, mask, mask_stride, indices, row_stride, slot_stride, id_bytes, num_blocks
        )  # fmt: skip
        _zero_stale_tiles(rows, row_of(table, tl.program_id(0)), RAGGED)


# fmt: off
@kernel
def zero_stale_runs(
    count: tl.int64, slots: tl.int64, mask: tl.int64, mask_stride: tl.int64,
    indices: tl.int64, row_stride: tl.int64, slot_stride: tl.int64, id_bytes: tl.int64,
    num_blocks: tl.int64,
    start0: tl.int64, stride0: tl.int64, length0: tl.int64, step0: tl.int64, repeats0: tl.int64,
    start1: tl.int64, stride1: tl.int64, length1: tl.int64, step1: tl.int64, repeats1: tl.int64,
    start2: tl.int64, stride2: tl.int64, length2: tl.int64, step2: tl.int64, repeats2: tl.int64,
    RAGGED: tl.constexpr,
) -> None:
    # fmt: on
    """The same with no table, for runs of evenly spaced ranges. Grid axis 2 is the run."""
    length = _of_own_run(length0, length1, length2)
    tiles_per_range = (length + _LONGEST_LEAD + _TILE - 1) // _TILE
    repeat, position = tl.program_id(0) // tiles_per_range, tl.program_id(0) % tiles_per_range
    if repeat < _of_own_run(repeats0, repeats1, repeats2):
        start = _of_own_run(start0, start1, start2) + repeat * _of_own_run(step0, step1, step2)
        tile = (start, _of_own_run(stride0, stride1, stride2), length, position * _TILE)
        rows = (
            count, slots, mask, mask_stride, indices, row_stride, slot_stride, id_bytes, num_blocks
        )  # fmt: skip
        _zero_stale_tiles(rows, tile, RAGGED)


@triton.jit
def _of_own_run(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    later = tl.where(tl.program_id(2) == 1, second.to(tl.int64), third.to(tl.int64))
    return tl.where(tl.program_id(2) == 0, first.to(tl.int64), later)
