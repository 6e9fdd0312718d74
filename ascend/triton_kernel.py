"""One of vllm-ascend's own Triton kernels for zeroing attention blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from kvscrub.adapters.ranges import Ranges

# triton-ascend flattens a grid into one dimension of 16 bits.
_MAX_PROGRAMS = 65535


@dataclass(frozen=True)
class TritonKernel:
    launch: Callable[[list[int]], None]
    ranges: Ranges
    """The bytes that it writes. It checks no id."""
    programs_per_id: int
    """0 if the grid does not grow with the ids, whose count is then a kernel argument."""

    @property
    def can_launch(self) -> bool:
        return self.programs_per_id <= _MAX_PROGRAMS

    def zero_block_ids(self, block_ids: list[int]) -> None:
        at_once = _MAX_PROGRAMS // (self.programs_per_id or 1)
        for first in range(0, len(block_ids), at_once):
            self.launch(block_ids[first : first + at_once])

    def compile(self) -> None:
        """Clears block 0, vLLM's scratch. Triton specialises counts of 1, and multiples of 16."""
        for count in (1,) if self.programs_per_id else (1, 2, 16):
            self.zero_block_ids([0] * count)
