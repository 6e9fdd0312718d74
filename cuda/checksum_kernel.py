"""The kernel that reads blocks: for checksums, and for the search for NaN and infinity.

Its grid is that of `kernels`, but a program takes `TILES` tiles of one block, so that it has enough
to read however short the block's ranges are.
"""

import triton
import triton.language as tl

from kvscrub.adapters import checksums
from kvscrub.cuda import checksum_tiles, tiles
from kvscrub.cuda.kernels import kernel, pointer, slot_in_call

_COLUMNS = tl.constexpr(checksum_tiles.TABLE_COLUMNS)
_RECORD = tl.constexpr(checksum_tiles.RECORD.itemsize)
_ID = tl.constexpr(checksum_tiles.ID_OFFSET)
_FLAG = tl.constexpr(checksum_tiles.FLAG_OFFSET)
_VECTOR = tl.constexpr(tiles.VECTOR_BYTES)
_WORD = tl.constexpr(checksums.WORD_BYTES)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, checksums.KEY_FACTORS)
_SHIFT = tl.constexpr(checksums.KEY_SHIFT)


@triton.jit
def _load_words(
    starts: tl.tensor, lengths: tl.tensor, lanes: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    """Return each tile's words, with zeros past its end."""
    if RAGGED:
        words = tl.zeros((starts.shape[0], lanes.shape[1]), tl.uint32)
        for index in tl.static_range(_WORD):
            at = lanes * _WORD + index
            byte = tl.load(pointer(starts, tl.uint8) + at, mask=at < lengths, other=0)
            words |= byte.to(tl.uint32) << (8 * index)
    else:
        # The hint and the product let Triton see that it can load 16 bytes at a time.
        first = tl.multiple_of(starts.to(tl.pointer_type(tl.uint32)), (_VECTOR, _VECTOR))
        inside = lanes < lengths // _VECTOR * (_VECTOR // _WORD)
        words = tl.load(first + lanes, mask=inside, other=0)
    return words


@triton.jit
def _non_finite_bits(words: tl.tensor, mask: tl.tensor, pattern: tl.tensor) -> tl.tensor:
    """Return words in which the sign bit of each value that has `pattern` is set, and no other.

    `mask` is a run of bits just under each sign. If all of them match, adding the lowest carries
    into the sign. A sign counts only where `pattern` has it set.
    """
    lowest, signs = mask & ~(mask << 1), ~mask & (mask << 1)
    return ((words ^ ~pattern) & mask) + lowest & (words | ~pattern) & signs


@kernel
def read_blocks(
    table: tl.int64,
    count: tl.int64,
    records: tl.int64,
    TILES: tl.constexpr,
    TILE_BYTES: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Add to the sum in each slot's record, and set its flag if the block is not all finite."""
    slot = slot_in_call()
    if slot < count:
        record = records + slot * _RECORD
        block_id = tl.load(pointer(record + _ID, tl.int32)).to(tl.int64)
        own_tiles = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)[:, None]
        rows = pointer(table, tl.int64) + own_tiles * _COLUMNS
        starts = tl.load(rows) + block_id * tl.load(rows + 1)
        lanes = tl.arange(0, TILE_BYTES // _WORD)[None, :]
        words = _load_words(starts, tl.load(rows + 2).to(tl.int32), lanes, RAGGED)

        positions = tl.load(rows + 3).to(tl.uint32)
        keys = (positions + lanes.to(tl.uint32)) * _FIRST_FACTOR
        keys = (keys ^ (keys >> _SHIFT)) * ((positions != 0).to(tl.uint32) * _SECOND_FACTOR)
        total = tl.sum(words.to(tl.uint64) * keys.to(tl.uint64))
        tl.atomic_add(pointer(record, tl.int64), total.to(tl.int64), sem="relaxed")

        mask, pattern = tl.load(rows + 4).to(tl.int32), tl.load(rows + 5).to(tl.int32)
        found = _non_finite_bits(words.to(tl.int32), mask, pattern).to(tl.uint32)
        tl.store(pointer(record + _FLAG, tl.int8), 1, mask=tl.max(found) != 0)
