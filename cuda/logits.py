"""The logits guard of the `cuda` back end: one launch a step, and no copy to the host."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from kvscrub.adapters.errors import KVScrubError
from kvscrub.adapters.logits import ComputeLogits, LogitsGraphs, LogitsGuard
from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.cuda.kernels import INTERPRETED
from kvscrub.cuda.launcher import Grid, Launch, compile_once, gpu_index, stream_finder
from kvscrub.cuda.logits_graphs import LEAST_FREE_BYTES, CudaLogitsGraphs, free_bytes
from kvscrub.cuda.logits_kernel import replace_nan_logits
from kvscrub.cuda.tiles import TILE_BYTES, VECTOR_BYTES

_SLOTS = 64
_ROWS_IN_SLOT = 16_384
_DIRECT, _INDIRECT = False, True
_INFINITY_BITS = {
    dtype: NON_FINITE_BITS[dtype].pattern
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
}


class _Plan(NamedTuple):
    """A launch for logits of one shape and layout."""

    launch: Launch
    grid: Grid
    arguments: tuple[int, ...]
    """Those after the addresses of the logits and the flags."""
    no_flags: bytes


class TritonLogitsGuard(LogitsGuard):
    """Logits that the kernel cannot take, such as transposed ones, go to the base class.

    Its device must be the current one, as a worker's always is.
    """

    def __init__(self, device: torch.device) -> None:
        index = gpu_index(device)
        self._current_stream = stream_finder(index)
        self._compile = functools.partial(compile_once, index, replace_nan_logits)
        for wide, ragged in itertools.product([False, True], repeat=2):
            self._compile(wide, ragged, _DIRECT)
        self._plan = functools.cache(functools.partial(_plan_launch, self._compile, _DIRECT))

    def replace_nans(self, logits: torch.Tensor) -> None:
        address = logits.data_ptr()
        if plan := self._plan(logits.shape, logits.stride(), logits.dtype, address % VECTOR_BYTES):
            plan.launch(plan.grid, self._current_stream(), (address, 0, *plan.arguments))
        else:
            super().replace_nans(logits)


class CudaLogitsGuard(TritonLogitsGuard):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        with torch.cuda.device(gpu_index(device)):
            self._slots = _flag_slots()

    def replace_and_flag_nans(self, logits: torch.Tensor) -> memoryview:
        address = logits.data_ptr()
        plan = self._plan(logits.shape, logits.stride(), logits.dtype, address % VECTOR_BYTES)
        if plan is None:
            return super().replace_and_flag_nans(logits)
        launch, grid, arguments, no_flags = plan
        slot, slot_address = next(self._slots)
        flags = slot[: grid[0]]
        flags[:] = no_flags
        launch(grid, self._current_stream(), (address, slot_address, *arguments))
        return flags

    def capture(
        self, compute_logits: ComputeLogits, hidden_states: torch.Tensor, reserved_bytes: int = 0
    ) -> LogitsGraphs | None:
        if INTERPRETED or free_bytes() < reserved_bytes + LEAST_FREE_BYTES:
            return None
        return CudaLogitsGraphs(compute_logits, hidden_states, self._check_in_graph, self._slots)

    def _check_in_graph(self, logits: torch.Tensor, flags_pointer: torch.Tensor) -> None:
        """The flags go to the address that `flags_pointer` holds when the kernel runs."""
        layout = logits.shape, logits.stride(), logits.dtype, logits.data_ptr() % VECTOR_BYTES
        if (plan := _plan_launch(self._compile, _INDIRECT, *layout)) is None:
            raise KVScrubError(f"a graph cannot check logits with the layout {layout}")
        addresses = logits.data_ptr(), flags_pointer.data_ptr()
        plan.launch(plan.grid, self._current_stream(), (*addresses, *plan.arguments))


def _plan_launch(
    compile_variant: Callable[[bool, bool, bool], Launch],
    is_indirect: bool,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    misalignment: int,
) -> _Plan | None:
    if dtype not in _INFINITY_BITS or strides[1:] != (1,) or not 0 < shape[0] <= _ROWS_IN_SLOT:
        return None
    row_stride, row_bytes = strides[0] * dtype.itemsize, shape[1] * dtype.itemsize
    is_ragged = (misalignment | row_stride | row_bytes) % VECTOR_BYTES != 0
    return _Plan(
        compile_variant(dtype.itemsize == 4, is_ragged, is_indirect),
        grid=(shape[0], -(-row_bytes // TILE_BYTES), 1),
        arguments=(row_stride, row_bytes, _INFINITY_BITS[dtype]),
        no_flags=bytes(shape[0]),
    )


@functools.cache
def _flag_slots() -> Iterator[tuple[memoryview, int]]:
    """Cycle through pinned arrays, which the kernel writes directly, with their addresses.

    They are never freed, because torch cannot know that a queued kernel may write to them.
    """
    shape = _SLOTS, _ROWS_IN_SLOT
    memory = torch.zeros(shape, dtype=torch.uint8, device="cpu", pin_memory=not INTERPRETED)
    return itertools.cycle([(row.numpy().data, row.data_ptr()) for row in memory])
