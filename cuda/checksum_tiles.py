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

NUM_WARPS = 1
"""A sum over several warps costs enough instructions to slow the read of an H200's memory."""

# The interpreter's time goes by programs, not by bytes.
_PROGRAM_BYTES = 64 * 1024 if triton.knobs.runtime.interpret else 4096
_TILE_SIZES = (4096, 2048, 1024)
_MOST_IDLE_SHARE = 0.15


class PartRanges(NamedTuple):
    """A `Part`, with only the ranges of its layout."""

    ranges: Ranges
    is_summed: bool
    searched_as: torch.dtype | None


class Shape(NamedTuple):
    """The kernel's constants."""

    tiles_per_program: int
    tile_bytes: int
    ragged: bool


def choose_shape(parts: Sequence[PartRanges]) -> Shape:
    """Take the longest tile that leaves few lanes idle at the ends of the ranges."""
    ranges = concatenate([part.ranges for part in parts])
    most_idle = _MOST_IDLE_SHARE * ranges.lengths.sum()
    fitting = (size for size in _TILE_SIZES if (-ranges.lengths % size).sum() <= most_idle)
    tile_bytes = next(fitting, _TILE_SIZES[-1])
    return Shape(_PROGRAM_BYTES // tile_bytes, tile_bytes, is_ragged(ranges))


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
