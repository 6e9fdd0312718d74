"""The Triton kernels of the check for NaN logits. `kernels.py` explains their integer arguments."""

import triton.language as tl

from kvscrub.cuda import tiles
from kvscrub.cuda.kernels import kernel, pointer

HALF_WORDS_PER_PROGRAM = 1024

_HALF_WORDS = tl.constexpr(HALF_WORDS_PER_PROGRAM)
_TILE = tl.constexpr(tiles.TILE_BYTES)
_VECTOR = tl.constexpr(tiles.VECTOR_BYTES)


@kernel
def replace_nan_logits(
    logits: tl.int64,
    flags: tl.int64,
    row_stride: tl.int64,
    row_bytes: tl.int64,
    infinity: tl.int64,
    WIDE: tl.constexpr,
    RAGGED: tl.constexpr,
    INDIRECT: tl.constexpr,
) -> None:
    """Zero each NaN and `+inf` in one tile of one row, and set the row's flag if there was any.

    Grid axis 0 is the row and axis 1 the tile, so that even one row is read by many programs.
    `infinity` has the bits of `+inf`, and `flags` may be 0. Values take four bytes if `WIDE`, and
    otherwise two. Unless `RAGGED`, every row begins and ends at a multiple of 16 bytes.
    If `INDIRECT`, `flags` points to the flags' address, so that a graph can serve every step.
    """
    width: tl.constexpr = 4 if WIDE else 2
    integer: tl.constexpr = tl.int32 if WIDE else tl.int16
    unit: tl.constexpr = width if RAGGED else _VECTOR
    row, offset = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * _TILE
    lanes = tl.arange(0, _TILE // width)
    tile = logits + row * row_stride + offset
    values = tl.multiple_of(tile.to(tl.pointer_type(integer)), unit) + lanes
    # The product lets Triton see a mask that is the same across a vector.
    inside = lanes < tl.minimum(row_bytes - offset, _TILE).to(tl.int32) // unit * (unit // width)
    bits = tl.load(values, mask=inside, other=0).to(tl.int32)

    exponent = infinity.to(tl.int32)
    minus_infinity = (infinity.to(tl.int64) - (1 << (8 * width - 1))).to(tl.int32)
    is_nan = inside & ((bits & exponent) == exponent) & (bits != minus_infinity)
    if tl.max(is_nan.to(tl.int32)) != 0:
        tl.store(values, 0, mask=is_nan)
        first_flag = tl.load(pointer(flags, tl.int64)) if INDIRECT else flags
        if first_flag != 0:
            tl.store(pointer(first_flag + row, tl.int8), 1)


@kernel
def set_graph_inputs(
    hidden_states: tl.int64,
    half_words: tl.int64,
    flags: tl.int64,
    graphs_hidden_states: tl.int64,
    graphs_flags_pointer: tl.int64,
) -> None:
    """Copy a step's hidden states, and the address of its flags, to where a graph reads them.

    `half_words` is the size of the hidden states in units of two bytes. It is 0 only in the launch
    that compiles this kernel, which must write nothing.
    """
    lanes = tl.program_id(0) * _HALF_WORDS + tl.arange(0, _HALF_WORDS)
    inside = lanes < half_words
    values = tl.load(pointer(hidden_states, tl.int16) + lanes, mask=inside)
    tl.store(pointer(graphs_hidden_states, tl.int16) + lanes, values, mask=inside)
    if (tl.program_id(0) == 0) & (half_words != 0):
        tl.store(pointer(graphs_flags_pointer, tl.int64), flags)
