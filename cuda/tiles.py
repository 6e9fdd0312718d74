"""A block's byte ranges, cut into the tiles that the kernels' programs take one each."""

from dataclasses import dataclass

import numpy as np
import torch

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.ranges import Int64Array, Ranges

# The widest store that a thread can issue. Its address must be a multiple of its size.
VECTOR_BYTES = 16
# What one store of a warp covers. Tiles start at multiples of it, wherever their range starts,
# because a store across such a boundary is slower.
WARP_BYTES = 512
TILE_BYTES = 16 * 1024
TABLE_COLUMNS = 4
# 512 GiB. The launches that are never split hold up to 32 programs for each tile of a block.
# On ROCm 128 GiB, because HIP allows a grid axis fewer than 2^32 threads, at 256 to a program.
MAX_TILES = 1 << 23 if torch.version.hip else 1 << 25


@dataclass(frozen=True, eq=False)
class Tiles:
    table: Int64Array
    """A row per tile: its range's start, stride and length, then its offset from the last
    multiple of `WARP_BYTES` at or before the range's start."""
    ragged: bool
    """Whether a range of some block starts or ends inside a vector."""


def cut_into_tiles(ranges: Ranges) -> Tiles:
    # A range's distance from such a multiple changes from block to block, in steps of this size.
    step = np.gcd(ranges.strides, WARP_BYTES)
    longest_lead = ranges.starts % step + WARP_BYTES - step
    counts = -(-(longest_lead + ranges.lengths) // TILE_BYTES)
    require_few_tiles(int(counts.sum()))

    owners = ranges.take(np.repeat(np.arange(len(ranges)), counts))
    positions = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
    return Tiles(
        table=np.stack([owners.starts, owners.strides, owners.lengths, positions * TILE_BYTES], 1),
        ragged=is_ragged(ranges),
    )


def require_few_tiles(num_tiles: int) -> None:
    if num_tiles > MAX_TILES:
        raise UnsafeLayoutError(
            f"a block has {num_tiles:,} tiles of {TILE_BYTES:,} bytes, and the "
            f"{'rocm' if torch.version.hip else 'cuda'} back end takes at most {MAX_TILES:,}"
        )


def count_neighbours(ranges: Ranges, num_tiles: int, num_blocks: int) -> int:
    """How many blocks to take at once in clearing them all, so that writes follow the addresses.

    Short writes far apart are slow. So where a tensor's blocks are short and lie close together,
    one tile is cleared in as many blocks as fit on a grid axis, and then the next tile.
    """
    if ranges.strides.max() > 2 * TILE_BYTES:
        return 1
    # Rounds of equal size leave few programs idle.
    rounds = -(-num_blocks // (MAX_TILES // num_tiles))
    return -(-num_blocks // rounds)


def is_ragged(ranges: Ranges) -> bool:
    return bool(((ranges.starts | ranges.strides | ranges.lengths) % VECTOR_BYTES).any())


def most_tiles_in(length: int) -> int:
    """Enough for a range that starts at any address."""
    return -(-(WARP_BYTES - 1 + length) // TILE_BYTES)
