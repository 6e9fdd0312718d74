"""The object that kvscrub puts in the place of a model runner's own zeroer."""

from collections.abc import Collection, Sequence
from typing import TypedDict, get_args

from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.integration.step_ids import Cause, StepIds

NULL_BLOCK = 0
"""Padded rows write to it, and a sliding window's block table points at it."""


class Cleared(TypedDict):
    blocks: int
    bytes: int


class Counts:
    """What a worker's zeroer has done since start-up."""

    def __init__(self) -> None:
        self.ids_from_steps = 0
        self.by_cause = {cause: Cleared(blocks=0, bytes=0) for cause in get_args(Cause)}


class RunnerZeroer:
    """Has the interface of vLLM's `KVBlockZeroer`, and counts what it clears.

    The zeroers in `parts` must share no byte, and together cover the cache.
    """

    # 0.26's warm-up compiles vLLM's own kernel from this, unless it is None.
    _meta = None

    needs_groups = False
    """Whether the scheduler should fill in `StepIds.groups`."""

    long_list_length = 33
    """Enough ids for the self-test to reach the kernel for long lists. `cuda` has one past 32."""

    def __init__(self, parts: Sequence[KVBlockZeroer]) -> None:
        self._parts = parts
        self.backend = parts[0].backend
        self.num_blocks = parts[0].num_blocks
        self.bytes_per_block = sum(part.bytes_per_block for part in parts)
        # A part with no bytes is of the common class, whatever its back end's name.
        self.reader_class = max(parts, key=lambda part: part.bytes_per_block).reader_class
        self.counts = Counts()

    @property
    def limits(self) -> list[str]:
        """What this zeroer leaves uncleared at present, and why."""
        return []

    @property
    def uncleared_groups(self) -> Collection[int]:
        """The cache groups that a step leaves uncleared, as `limits` says."""
        return ()

    @property
    def details(self) -> dict[str, str]:
        """The vendor's choices, for `details` in the worker's status."""
        return {}

    def use_fallback_write(self, fault: str) -> None:
        """The self-test found this fault. If `details` shows another write now, it runs again."""

    def zero_block_ids(self, block_ids: list[int]) -> None:
        """Clear a step's blocks. The runner calls this before it copies blocks or runs a layer."""
        self.counts.ids_from_steps += len(block_ids)
        if isinstance(block_ids, StepIds) and block_ids.freed:
            for cause, freed in block_ids.freed.items():
                self.zero_freed(freed, cause)
            block_ids = block_ids.without_freed()
        if block_ids:
            self._zero(block_ids, self.counts.by_cause["allocate"])

    def zero_freed(self, block_ids: list[int], cause: Cause) -> None:
        """Clear blocks that no request holds, in every cache group."""
        self._zero(block_ids, self.counts.by_cause[cause])

    def zero_null_block(self) -> None:
        """No request receives this block, so it is not counted."""
        self._zero([NULL_BLOCK], Cleared(blocks=0, bytes=0))

    def clear_all(self) -> None:
        for part in self._parts:
            part.clear_all()

    def warmup(self, num_blocks: int) -> None:
        for part in self._parts:
            part.warmup()

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _zero(self, block_ids: list[int], count: Cleared) -> None:
        """Clear the blocks, and add what was cleared to `count`."""
        for part in self._parts:
            part.zero_block_ids(block_ids)
        count["blocks"] += len(block_ids)
        count["bytes"] += len(block_ids) * self.bytes_per_block
