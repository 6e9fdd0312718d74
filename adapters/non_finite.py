"""Finding the blocks that hold a NaN or an infinity, by their bits."""

from typing import NamedTuple

import numpy as np
import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.views import ResolvedView

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# A serving engine has little device memory to spare.
_MAX_PIECE_BYTES = 16 << 20


class NonFiniteBits(NamedTuple):
    """A value is not finite if, read as a signed integer, `bits & mask == pattern`."""

    mask: int
    pattern: int


# Bits, because not every device has `isfinite` for every cache dtype.
NON_FINITE_BITS = {
    torch.float32: NonFiniteBits(0x7F80_0000, 0x7F80_0000),
    torch.bfloat16: NonFiniteBits(0x7F80, 0x7F80),
    torch.float16: NonFiniteBits(0x7C00, 0x7C00),
    torch.float8_e5m2: NonFiniteBits(0x7C, 0x7C),
    torch.float8_e4m3fn: NonFiniteBits(0x7F, 0x7F),
    # These have one NaN, in the place of -0.
    torch.float8_e4m3fnuz: NonFiniteBits(-1, -0x80),
    torch.float8_e5m2fnuz: NonFiniteBits(-1, -0x80),
}


def find_non_finite(view: ResolvedView, block_ids: IdArray, on_host: bool = False) -> IdArray:
    """Those of the sorted `block_ids` in which the view has a value that is not finite."""
    tensor, rows = view.tensor, view.rows_per_block
    mask, pattern = NON_FINITE_BITS[tensor.dtype]
    block_bytes = tensor.nbytes // tensor.shape[view.block_dim] * rows
    blocks_per_piece = max(1, _MAX_PIECE_BYTES // block_bytes)

    # Searching for a Python int would convert an array of any other dtype, once for each piece.
    ids = np.asarray(block_ids, dtype=np.int64)
    found = np.zeros(len(ids), dtype=np.bool_)
    start = 0
    while start < len(ids):
        first = int(ids[start])
        stop = int(ids.searchsorted(first + blocks_per_piece))
        count = int(ids[stop - 1]) + 1 - first
        piece = tensor.narrow(view.block_dim, first * rows, count * rows)
        bits = (piece.cpu() if on_host else piece).view(_INTEGERS[tensor.itemsize])
        hits = (bits & mask == pattern).movedim(view.block_dim, 0).reshape(count, -1)
        found[start:stop] = hits.any(1).cpu().numpy()[ids[start:stop] - first]
        start = stop
    return ids[found]
