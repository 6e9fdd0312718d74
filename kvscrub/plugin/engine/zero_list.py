"""A step's list of blocks to zero, while the scheduler is still deciding on it."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from kvscrub.plugin.compat.protocols import SchedulerOutput


class ZeroList:
    """Keeps the ids that vLLM has listed apart from those that kvscrub adds."""

    def __init__(self, step: SchedulerOutput, new_ids: Iterable[int]) -> None:
        self.step = step
        self.added = set(new_ids)
        self._listed_by_vllm = set(step.new_block_ids_to_zero or ())

    def spare(self, block_ids: set[int]) -> None:
        """Do not add these blocks. They are still zeroed if vLLM itself has listed them."""
        self.added -= block_ids

    def remove(self, block_ids: set[int]) -> None:
        """Spare these blocks, and cancel vLLM's own zeroing of them too."""
        self.spare(block_ids)
        self._listed_by_vllm -= block_ids

    def write_to_step(self) -> None:
        self.step.new_block_ids_to_zero = sorted(self.added | self._listed_by_vllm) or None


ZeroListEditor: TypeAlias = Callable[[ZeroList], None]
