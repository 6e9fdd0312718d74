"""The Triton kernels. In most, a program handles one tile of one block.

Grid axis 0 is the tile. Axes 1 and 2 together are the block's slot in the call, because CUDA
allows each of them only 65,535. A program whose slot is not below `count` does nothing. A call
with too many programs for one launch is split, and `first` is then the block of a launch's slot 0.

Every run-time argument, addresses too, is an unspecialised 64-bit integer, so no value can cause
a second compilation or overflow an offset.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from kvscrub.adapters import checksums
from kvscrub.cuda import checksum_tiles, tiles

INTERPRETED = bool(triton.knobs.runtime.interpret)
INLINE_WORDS = 16

_COLUMNS = tl.constexpr(tiles.TABLE_COLUMNS)
_IDS_PER_FETCH = tl.constexpr(2048)
_WARP = tl.constexpr(tiles.WARP_BYTES)
_TILE = tl.constexpr(tiles.TILE_BYTES)
_VECTOR = tl.constexpr(tiles.VECTOR_BYTES)
_READ_COLUMNS = tl.constexpr(checksum_tiles.TABLE_COLUMNS)
_RECORD = tl.constexpr(checksum_tiles.RECORD.itemsize)
_ID = tl.constexpr(checksum_tiles.ID_OFFSET)
_FLAG = tl.constexpr(checksum_tiles.FLAG_OFFSET)
_WORD = tl.constexpr(checksums.WORD_BYTES)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, checksums.KEY_FACTORS)
_SHIFT = tl.constexpr(checksums.KEY_SHIFT)


def run_time_parameters(function: Callable[..., None]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.annotation is tl.int64]


def kernel(function: Callable[..., None]) -> Any:
    return triton.jit(function, do_not_specialize=run_time_parameters(function))


@triton.jit
def pointer(address: tl.tensor, element: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(element))


@triton.jit
def _slot() -> tl.tensor:
    return tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def row_of(table: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    row = pointer(table, tl.int64) + tile.to(tl.int64) * _COLUMNS
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def _locate(row: tl.tuple, block_id: tl.tensor) -> tuple[tl.tensor, ...]:
    """The tile's address, and the offsets at which the block's bytes begin and end in it."""
    start, stride, length, offset = row
    begin = start + block_id.to(tl.int64) * stride
    end = begin + length
    tile = begin - (begin & (_WARP - 1)) + offset
    return (
        tile,
        tl.maximum(begin - tile, 0).to(tl.int32),
        tl.minimum(end - tile, _TILE).to(tl.int32),
    )


@triton.jit
def _vectors(tile: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the tile's words, and the mask of those in whole vectors of the block.

    Triton issues 16-byte accesses only if it can see that the address is aligned and that the
    mask is the same across each vector. The hint and the products show it both.
    """
    words = tl.arange(0, _TILE // 4)
    first = (begin + _VECTOR - 1) // _VECTOR * (_VECTOR // 4)
    stop = end // _VECTOR * (_VECTOR // 4)
    base = tl.multiple_of(tile.to(tl.pointer_type(tl.int32)), _VECTOR)
    return base + words, (words >= first) & (words < stop)


@triton.jit
def _edges(tile: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the bytes of the two vectors that the block may fill in part, and its mask."""
    lanes = tl.arange(0, 2 * _VECTOR)
    offsets = tl.where(lanes < _VECTOR, begin, end) // _VECTOR * _VECTOR + lanes % _VECTOR
    return pointer(tile, tl.int8) + offsets, (offsets >= begin) & (offsets < end)


@triton.jit
def zero_tile(row: tl.tuple, block_id: tl.tensor, RAGGED: tl.constexpr) -> None:
    tile, begin, end = _locate(row, block_id)
    words, inside = _vectors(tile, begin, end)
    tl.store(words, 0, mask=inside)
    if RAGGED:
        edge_bytes, on_edge = _edges(tile, begin, end)
        tl.store(edge_bytes, 0, mask=on_edge)


# fmt: off
@kernel
def zero_inline_blocks(
    table: tl.int64, count: tl.int64,
    w0: tl.int64, w1: tl.int64, w2: tl.int64, w3: tl.int64,
    w4: tl.int64, w5: tl.int64, w6: tl.int64, w7: tl.int64,
    w8: tl.int64, w9: tl.int64, w10: tl.int64, w11: tl.int64,
    w12: tl.int64, w13: tl.int64, w14: tl.int64, w15: tl.int64,
    RAGGED: tl.constexpr,
) -> None:
    # fmt: on
    """Clear blocks whose ids come two to a word in the arguments, which saves a copy."""
    slot = _slot()
    if slot < count:
        words = (w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15)
        word = w0.to(tl.int64)
        for index in tl.static_range(1, len(words)):
            word = tl.where(slot // 2 == index, words[index].to(tl.int64), word)
        zero_tile(row_of(table, tl.program_id(0)), (word >> (slot % 2 * 32)).to(tl.int32), RAGGED)


@kernel
def fetch_ids(count: tl.int64, staged: tl.int64, sequence: tl.int64, ids: tl.int64) -> None:
    """One program copies int32 ids from a slot of `staging`, and writes `sequence` back there."""
    if count > 0:
        header = pointer(staged, tl.int32)
        first = tl.zeros((), tl.int64)
        while first < count:
            at = first + tl.arange(0, _IDS_PER_FETCH)
            tl.store(pointer(ids, tl.int32) + at, tl.load(header + 1 + at, at < count), at < count)
            first += _IDS_PER_FETCH
        # The host may write the slot as soon as it sees the sequence number.
        tl.debug_barrier()
        tl.store(header, sequence.to(tl.int32))


@kernel
def zero_listed_blocks(
    table: tl.int64, count: tl.int64, ids: tl.int64, RAGGED: tl.constexpr
) -> None:
    """Clear blocks whose int32 ids lie on the device."""
    slot = _slot()
    if slot < count:
        zero_tile(row_of(table, tl.program_id(0)), tl.load(pointer(ids, tl.int32) + slot), RAGGED)


@kernel
def zero_all_blocks(
    table: tl.int64, count: tl.int64, first: tl.int64, neighbours: tl.int64, RAGGED: tl.constexpr
) -> None:
    """Clear `count` blocks, `neighbours` at a time, so that adjacent programs write close by."""
    if count > 0:
        slot = _slot() * neighbours + tl.program_id(0) % neighbours
        if slot < count:
            zero_tile(row_of(table, tl.program_id(0) // neighbours), first + slot, RAGGED)


@kernel
def flag_dirty_blocks(
    table: tl.int64, count: tl.int64, first: tl.int64, flags: tl.int64, RAGGED: tl.constexpr
) -> None:
    """Set the int8 flag of each block that holds a non-zero byte. Never clears a flag."""
    slot = _slot()
    if slot < count:
        block_id = first + slot
        tile, begin, end = _locate(row_of(table, tl.program_id(0)), block_id)
        words, inside = _vectors(tile, begin, end)
        dirty = tl.max((tl.load(words, mask=inside, other=0) != 0).to(tl.int32))
        if RAGGED:
            edge_bytes, on_edge = _edges(tile, begin, end)
            dirty |= tl.max((tl.load(edge_bytes, mask=on_edge, other=0) != 0).to(tl.int32))
        tl.store(pointer(flags, tl.int8) + block_id, 1, mask=dirty != 0)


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


@kernel
def read_blocks(
    table: tl.int64,
    count: tl.int64,
    records: tl.int64,
    TILES: tl.constexpr,
    TILE_BYTES: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Add to the sum in each slot's record, and set its flag if the block is not all finite.

    A program takes `TILES` tiles of `checksum_tiles`, so it has enough to read even in small pages.
    """
    slot = _slot()
    if slot < count:
        record = records + slot * _RECORD
        block_id = tl.load(pointer(record + _ID, tl.int32)).to(tl.int64)
        own_tiles = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)[:, None]
        rows = pointer(table, tl.int64) + own_tiles * _READ_COLUMNS
        starts = tl.load(rows) + block_id * tl.load(rows + 1)
        lanes = tl.arange(0, TILE_BYTES // _WORD)[None, :]
        words = _load_words(starts, tl.load(rows + 2).to(tl.int32), lanes, RAGGED)

        positions = tl.load(rows + 3).to(tl.uint32)
        keys = (positions + lanes.to(tl.uint32)) * _FIRST_FACTOR
        keys = (keys ^ (keys >> _SHIFT)) * ((positions != 0).to(tl.uint32) * _SECOND_FACTOR)
        total = tl.sum(words.to(tl.uint64) * keys.to(tl.uint64))
        tl.atomic_add(pointer(record, tl.int64), total.to(tl.int64), sem="relaxed")

        # A value that matches becomes zero. Subtracting 1 from each value of a word then sets a
        # sign bit that was clear, which happens in no word that lacks such a zero.
        mask, pattern = tl.load(rows + 4).to(tl.uint32), tl.load(rows + 5).to(tl.uint32)
        signs = tl.load(rows + 6).to(tl.uint32)
        differences = (words & mask) ^ pattern
        found = (differences - (signs << 1 | 1)) & (differences ^ signs) & signs
        tl.store(pointer(record + _FLAG, tl.int8), 1, mask=tl.max(found) != 0)
