"""The logits guard of the `cuda` back end: one launch a step, and no copy."""

import functools
import itertools
from collections.abc import Iterator

import torch

from kvscrub.adapters.logits import LogitsGuard, RowFlags
from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.cuda.kernels import INTERPRETED
from kvscrub.cuda.launcher import compile_kernel, gpu_index, stream_finder
from kvscrub.cuda.logits_kernel import replace_nan_logits
from kvscrub.cuda.tiles import TILE_BYTES, VECTOR_BYTES

_SLOTS = 64
_ROWS_IN_SLOT = 16_384
_INFINITY_BITS = {
    dtype: NON_FINITE_BITS[dtype].pattern
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
}


class CudaLogitsGuard(LogitsGuard):
    """Logits that the kernel cannot take, such as transposed ones, go to the base class.

    Its device must be the current one, as a worker's always is.
    """

    def __init__(self, device: torch.device) -> None:
        index = gpu_index(device)
        self._current_stream = stream_finder(index)
        with torch.cuda.device(index):
            self._slots = _flag_slots()
            self._launches = {
                variant: compile_kernel(replace_nan_logits, *variant)
                for variant in itertools.product([False, True], repeat=2)
            }

    def replace_nans(self, logits: torch.Tensor) -> None:
        if not self._try_launch(logits, flags_address=0):
            super().replace_nans(logits)

    def replace_and_flag_nans(self, logits: torch.Tensor) -> RowFlags:
        slot, address = next(self._slots)
        flags = slot[: logits.shape[0]]
        flags.fill(False)
        return flags if self._try_launch(logits, address) else super().replace_and_flag_nans(logits)

    def _try_launch(self, logits: torch.Tensor, flags_address: int) -> bool:
        shape, strides, infinity = logits.shape, logits.stride(), _INFINITY_BITS.get(logits.dtype)
        if infinity is None or strides[1:] != (1,) or not 0 < shape[0] <= _ROWS_IN_SLOT:
            return False
        address, width = logits.data_ptr(), logits.itemsize
        row_stride, row_bytes = strides[0] * width, shape[1] * width
        is_ragged = (address | row_stride | row_bytes) % VECTOR_BYTES != 0
        self._launches[width == 4, is_ragged](
            (shape[0], -(-row_bytes // TILE_BYTES), 1),
            self._current_stream(),
            (address, row_stride, row_bytes, infinity, flags_address),
        )
        return True


@functools.cache
def _flag_slots() -> Iterator[tuple[RowFlags, int]]:
    """Cycle through pinned arrays, which the kernel writes directly, with their addresses.

    They are never freed, because torch cannot know that a queued kernel may write to them.
    """
    shape = _SLOTS, _ROWS_IN_SLOT
    memory = torch.zeros(shape, dtype=torch.bool, device="cpu", pin_memory=not INTERPRETED)
    return itertools.cycle([(row.numpy(), row.data_ptr()) for row in memory])
