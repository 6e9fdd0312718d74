"""What a block's checksum is, and the reader that takes it on any device.

A block's byte ranges are laid end to end, each padded with zeros to whole 32-bit words. Each word
is multiplied by the key of its position, and the products are added modulo 2^64.

Keys have 32 bits, are not zero, and differ from each other. So a changed word, or an exchange of
two unequal words, changes the sum by a product that is neither zero nor as large as 2^64. Other
damage escapes only by chance. A block of zeros has the sum 0.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.adapters.windows import windows_on

WORD_BYTES = 4
FIRST_POSITION = 1
"""Position 0 has the key 0."""
KEY_FACTORS = 0x9E37_79B1, 0x85EB_CA6B
KEY_SHIFT = 15

_NUM_POSITIONS = 1 << 32
# A serving engine has little memory to spare, on the device and pinned on the host.
_MAX_STAGED_BYTES = 32 << 20

Sums: TypeAlias = npt.NDArray[np.int64]
Flags: TypeAlias = npt.NDArray[np.bool_]
WaitForRead: TypeAlias = Callable[[], tuple[Sums, Flags]]
"""To be called once. It gives each block's checksum, and whether it has a NaN or an infinity."""
Copies: TypeAlias = list[torch.Tensor]
"""The same ranges of some blocks, on the host. Each is `[blocks, ranges, elements]`."""
CopyBlocks: TypeAlias = Callable[[PackedIds], list[Copies]]
"""Queues the copies of all ranges of the blocks, which are in the order of their ids."""


class Part(NamedTuple):
    """Some of each block's bytes, and what a read does with them."""

    layout: Layout
    is_summed: bool = True
    searched_as: torch.dtype | None = None
    """The floats that they hold, if they are to be searched for NaN and infinity."""


class BlockReader:
    """Copies blocks to the host and adds them up there, so it needs no arithmetic of a device.

    It serves several groups of parts, because vLLM's cache groups overlay each other's memory.
    """

    is_quick = False
    """Whether a read costs so little that one can follow every step."""

    def __init__(self, groups: Mapping[int, Sequence[Part]], device: torch.device) -> None:
        self._device = device
        self._groups = {
            group: [(part, self._plan_copies(part.layout)) for part in parts]
            for group, parts in groups.items()
        }
        self._blocks_per_piece = {
            group: _MAX_STAGED_BYTES // sum(part.layout.bytes_per_block for part in parts) or 1
            for group, parts in groups.items()
        }

    def start(self, ids_by_group: Mapping[int, PackedIds]) -> WaitForRead:
        """Queue a read of valid ids on the current stream. An unknown group reads as zeros.

        Only a read of more than `_MAX_STAGED_BYTES` in one group waits for the device here.
        """
        count = sum(map(len, ids_by_group.values()))
        sums, flags = np.zeros(count, np.uint64), np.zeros(count, np.bool_)
        staged: list[tuple[slice, list[tuple[Part, Copies]]]] = []
        module = torch.get_device_module(self._device)
        copied = module.Event()

        def wait_and_add_up() -> tuple[Sums, Flags]:
            copied.synchronize()
            while staged:
                slots, copies = staged.pop()
                _add_up(copies, sums[slots], flags[slots])
            return sums.view(np.int64), flags

        for group, first, ids, is_last in self._pieces(ids_by_group):
            copies = [(part, one) for part, copy in self._groups[group] for one in copy(ids)]
            staged.append((slice(first, first + len(ids)), copies))
            copied.record(module.current_stream(self._device))
            if not is_last:
                wait_and_add_up()
        return wait_and_add_up

    def _plan_copies(self, layout: Layout) -> CopyBlocks:
        """A subclass may copy a block's elements in another order, if all blocks have the same."""
        windows, device = windows_on(layout, WORD_BYTES), layout.device

        def copy(ids: PackedIds) -> list[Copies]:
            index = ids_to_device(ids, device)
            return [[one.index_select(0, index).to("cpu", non_blocking=True)] for one in windows]

        return copy

    def _pieces(
        self, ids_by_group: Mapping[int, PackedIds]
    ) -> Iterator[tuple[int, int, PackedIds, bool]]:
        """Yield each one's group, its first slot, its ids, and whether it is its group's last."""
        first = 0
        for group, ids in ids_by_group.items():
            if step := self._blocks_per_piece.get(group):
                for at in range(0, len(ids), step):
                    yield group, first + at, ids[at : at + step], at + step >= len(ids)
            first += len(ids)


def keys_of(first_position: int, count: int) -> npt.NDArray[np.uint32]:
    """Each of the three steps is one to one. The shift keeps keys from following a straight line.

    On such a line, two changes would cancel two others that are the same distance apart.
    """
    require_positions(first_position + count)
    keys = np.arange(first_position, first_position + count, dtype=np.uint32)
    keys *= np.uint32(KEY_FACTORS[0])
    keys ^= keys >> np.uint32(KEY_SHIFT)
    keys *= np.uint32(KEY_FACTORS[1])
    return keys


def require_positions(stop: int) -> None:
    if stop > _NUM_POSITIONS:
        raise UnsafeLayoutError("a block must be smaller than 16 GiB to have a checksum")


def _add_up(copies: list[tuple[Part, Copies]], sums: npt.NDArray[np.uint64], flags: Flags) -> None:
    position = FIRST_POSITION
    for part, runs in copies:
        copy = torch.cat(runs) if len(runs) > 1 else runs[0]
        ranges = copy.contiguous().view(-1).view(torch.uint8).view(*copy.shape[:2], -1).numpy()
        if padding := -ranges.shape[-1] % WORD_BYTES:
            ranges = np.pad(ranges, [(0, 0), (0, 0), (0, padding)])
        blocks = ranges.reshape(len(ranges), -1)
        if part.is_summed:
            words = blocks.view(np.uint32)
            sums += np.einsum("bw,w->b", words, keys_of(position, words.shape[1]), dtype=np.uint64)
            position += words.shape[1]
        if part.searched_as is not None:
            mask, pattern = NON_FINITE_BITS[part.searched_as]
            flags |= (blocks.view(f"i{part.searched_as.itemsize}") & mask == pattern).any(1)
