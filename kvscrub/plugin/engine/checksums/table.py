"""Each block's checksum on each rank."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from kvscrub.adapters.block_ids import IdArray
from kvscrub.plugin.compat.protocols import KVCacheBlock
from kvscrub.plugin.messages.checksums import Checksums

Mask: TypeAlias = npt.NDArray[np.bool_]

NOT_FINAL = -1
_UNREAD, _READ, _CORRUPT = range(3)


class ChecksumTable:
    """Takes 11 bytes for each block of the pool, and 8 more for each rank.

    The scheduler runs ahead of the workers' answers, so the table has two halves. Which blocks are
    final follows the scheduler. The checksums follow the answers, in the order of the device: a
    block that is handed out again loses its checksum when the first check after that is concluded.
    """

    def __init__(self, num_blocks: int, num_ranks: int) -> None:
        self.groups = array("h", [NOT_FINAL]) * num_blocks
        """The cache group of each final block. Single items are quicker here than in NumPy."""
        self.group_array = np.frombuffer(self.groups, np.int16)
        self.state_hashes: list[bytes | None] = [None] * num_blocks
        """A recurrent state is final only while its block has the prefix hash that is here."""
        self.reallocated: list[int] = []
        """The blocks that were handed out since the newest check was opened."""

        self._statuses = np.zeros(num_blocks, np.uint8)
        self._checksums = np.zeros((num_blocks, num_ranks), np.int64)

    # The scheduler's half.

    def unmark(self, block_id: int) -> None:
        self.groups[block_id], self.state_hashes[block_id] = NOT_FINAL, None

    def is_final_and_live(self, block: KVCacheBlock) -> bool:
        """Nothing keeps the bytes of a block that is neither held nor cached."""
        if self.groups[block.block_id] == NOT_FINAL:
            return False
        if state_hash := self.state_hashes[block.block_id]:
            return state_hash == block.block_hash
        return block.block_hash is not None or block.ref_cnt > 0

    # The answers' half.

    def forget(self, block_ids: Sequence[int] | slice) -> None:
        self._statuses[block_ids] = _UNREAD

    def forget_unless_corrupt(self, block_ids: Sequence[int] | slice) -> None:
        """A write to a part of a block does not repair the rest."""
        statuses = self._statuses[block_ids]
        self._statuses[block_ids] = np.where(statuses == _CORRUPT, _CORRUPT, _UNREAD)

    def mark_corrupt(self, block_ids: Sequence[int]) -> None:
        """Every later check of these blocks fails, which reaches the requests that still wait."""
        self._statuses[block_ids] = _CORRUPT

    def are_corrupt(self, block_ids: IdArray) -> Mask:
        return np.equal(self._statuses[block_ids], _CORRUPT)

    def compare(self, block_ids: IdArray, checksums: Checksums) -> tuple[Mask, Mask]:
        """Return which blocks have a checksum, and for each block and rank whether it differs."""
        has_checksum = self._statuses[block_ids] == _READ
        return has_checksum, (self._checksums[block_ids] != checksums) & has_checksum[:, None]

    def record(self, block_ids: IdArray, checksums: Checksums) -> None:
        self._statuses[block_ids] = _READ
        self._checksums[block_ids] = checksums

    def block_with(self, checksum: int, rank_index: int) -> int | None:
        """Return a block whose checksum on that rank this is. It reads the whole table."""
        is_equal = (self._checksums[:, rank_index] == checksum) & (self._statuses == _READ)
        return int(is_equal.argmax()) if is_equal.any() else None
