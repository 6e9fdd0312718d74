"""The table from which the kernel `read_blocks` takes its tiles, and the records that it fills."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton

from kvscrub.adapters.checksums import FIRST_POSITION, WORD_BYTES, require_positions
from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.adapters.ranges import Int64Array, Ranges, concatenate
from kvscrub.cuda.tiles import is_ragged

TABLE_COLUMNS = 7
ID_OFFSET, FLAG_OFFSET = 8, 12
RECORD = np.dtype(
    {
        "names": ["sum", "id", "flag"],
        "formats": [np.int64, np.uint32, np.bool_],
        "offsets": [0, ID_OFFSET, FLAG_OFFSET],
        "itemsize": 16,
    }
)
"""One for each block of a read. So one copy brings the device both the ids and zeroed sums."""

# The tiles of a program, the bytes of a tile, and the warps, as measured on an H200. Small programs
# queue for their atomic additions to a large block's sum, and large ones idle in small pages.
_SHAPES = ((1, 16_384, 4), (1, 8192, 1), (1, 4096, 1), (4, 1024, 1))
_MOST_IDLE_SHARE = 0.35
# The interpreter's time goes by programs, not by bytes.
_INTERPRETED_PROGRAM_BYTES = 64 * 1024


class PartRanges(NamedTuple):
    """A `Part`, with only the ranges of its layout."""

    ranges: Ranges
    is_summed: bool
    searched_as: torch.dtype | None


class Shape(NamedTuple):
    """How the kernel is compiled."""

    tiles_per_program: int
    tile_bytes: int
    num_warps: int
    ragged: bool


def choose_shape(parts: Sequence[PartRanges]) -> Shape:
    """Take the longest tile that leaves few lanes idle at the ends of the ranges."""
    ranges = concatenate([part.ranges for part in parts])
    most_idle = _MOST_IDLE_SHARE * ranges.lengths.sum()
    fitting = (shape for shape in _SHAPES if (-ranges.lengths % shape[1]).sum() <= most_idle)
    tiles, tile_bytes, num_warps = next(fitting, _SHAPES[-1])
    if triton.knobs.runtime.interpret:
        tiles = _INTERPRETED_PROGRAM_BYTES // tile_bytes
    return Shape(tiles, tile_bytes, num_warps, is_ragged(ranges))


def make_table(parts: Sequence[PartRanges], shape: Shape) -> Int64Array:
    """Return `[programs, tiles, columns]`, filled up with tiles of no length.

    The columns are a tile's start, stride and length, the position of its first word, or 0 if it
    is not summed, and the three words of `_bits_in_word`.
    """
    require_positions(FIRST_POSITION + sum(_words_in(part.ranges.lengths).sum() for part in parts))
    tables, position = [], FIRST_POSITION
    for ranges, is_summed, searched_as in parts:
        counts = -(-ranges.lengths // shape.tile_bytes)
        owners = ranges.take(np.repeat(np.arange(len(ranges)), counts))
        indices = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
        offsets = indices * shape.tile_bytes
        lengths = np.minimum(owners.lengths - offsets, shape.tile_bytes)
        words = _words_in(lengths)
        positions = position + np.cumsum(words) - words if is_summed else 0
        position += int(words.sum()) if is_summed else 0
        columns = owners.starts + offsets, owners.strides, lengths, positions
        tables.append(np.stack(np.broadcast_arrays(*columns, *_bits_in_word(searched_as)), 1))
    spare_tiles = -sum(map(len, tables)) % shape.tiles_per_program
    table: Int64Array = np.concatenate([*tables, np.zeros((spare_tiles, TABLE_COLUMNS), np.int64)])
    return table.reshape(-1, shape.tiles_per_program, TABLE_COLUMNS)


def _words_in(lengths: Int64Array) -> Int64Array:
    return -(-lengths // WORD_BYTES)


def _bits_in_word(dtype: torch.dtype | None) -> list[int]:
    """Repeat the mask and the pattern of a NaN, and the sign bit, for each value of a word."""
    if dtype is None:
        return [0, 0, 0]
    values = 1 << 8 * dtype.itemsize
    repeat = ((1 << 8 * WORD_BYTES) - 1) // (values - 1)
    return [bits % values * repeat for bits in (*NON_FINITE_BITS[dtype], values // 2)]
