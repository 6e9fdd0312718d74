"""The `ascend-310p` back end: goes by address, where torch would convert or compile."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kvscrub.adapters.checksums import Copies
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.views import ResolvedView
from kvscrub.ascend import tiled
from kvscrub.ascend.direct import DirectZeroer
from kvscrub.ascend.plain import compiles_each_shape
from kvscrub.ascend.reader import SliceReader
from kvscrub.ascend.runtime import ALIGNMENT, RuntimeWriter, writer_for


class _BlockArray(NamedTuple):
    """Bytes of every block, with no gap between one block's and the next's."""

    address: int
    block_bytes: int


class AddressReader(SliceReader):
    """Takes a tiled block's bytes as they lie, through a plain tensor, and so converts nothing."""

    def _plan_tiled_copy(self, view: ResolvedView) -> Callable[[list[range]], Copies]:
        """This is decided once, because slices give a block's elements in another order."""
        device = self._device
        if not tiled.has_gapless_blocks(view) or writer_for(device).write != "copy":
            return super()._plan_tiled_copy(view)
        address, size = _array_of(view)

        def copy(runs: list[range]) -> Copies:
            staged = torch.empty(sum(map(len, runs)), 1, size, dtype=torch.int8, device=device)
            extents = [(address + run.start * size, len(run) * size) for run in runs]
            writer_for(device).gather(extents, staged.data_ptr())
            return [staged.to("cpu", non_blocking=True)]

        return copy


class AddressZeroer(DirectZeroer):
    """Whatever the runtime cannot write, or fails to, takes `zero_` on slices."""

    reader_class = AddressReader

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        self._device = layout.device
        self._proven = {v: _array_of(v) for v in self._tiled if tiled.has_gapless_blocks(v)}
        self._unproven = [view for view in self._tiled if view not in self._proven]
        self._plain_arrays = [array for window in self._windows for array in _arrays_in(window)]
        self._scattered = [window for window in self._windows if not _arrays_in(window)]

    @property
    def tiled_writer(self) -> RuntimeWriter | None:
        """What writes the tiled tensors whose layout is proven, or None if there are none."""
        return writer_for(self._device) if self._proven else None

    @property
    def slow_write_reason(self) -> str | None:
        if self._unproven:
            return f"the physical layout of {self._unproven[0].name} is not proven"
        writer = self.tiled_writer
        return writer.failure if writer and not writer.write else None

    def _zero_all_blocks(self) -> None:
        """Prefer `zero_` unless it would be compiled: on a whole tensor it converts nothing."""
        if self._avoids_operators() and not self.slow_write_reason:
            self._zero_spans([range(self.num_blocks)])
        else:
            super()._zero_all_blocks()

    def _zero_tiled(self, views: list[ResolvedView], spans: list[range]) -> None:
        if self._zero_arrays([self._proven[v] for v in views if v in self._proven], spans):
            views = [view for view in views if view in self._unproven]
        super()._zero_tiled(views, spans)

    def _zero_plain(self, spans: list[range]) -> None:
        if self._avoids_operators() and self._zero_arrays(self._plain_arrays, spans):
            self._zero_windows(self._scattered, spans)
        else:
            super()._zero_plain(spans)

    def _zero_arrays(self, arrays: list[_BlockArray], spans: list[range]) -> bool:
        """Return whether there were any, and the runtime took all of their writes."""
        extents = [
            (address + span.start * block_bytes, len(span) * block_bytes)
            for address, block_bytes in arrays
            for span in spans
        ]
        return bool(extents) and writer_for(self._device).zero(extents)

    def _avoids_operators(self) -> bool:
        """Unless it is compiled, `zero_` suits a plain tensor, and does not wait for the queue."""
        return compiles_each_shape() and not self._is_capturing()

    def _compile(self) -> None:
        """Make the zeros and try the writes, so that a broken one shows before the first step."""
        needs_writer = self._proven or (self._plain_arrays and compiles_each_shape())
        if needs_writer and not self._is_capturing():
            writer_for(self._device)

    def _release(self) -> None:
        super()._release()
        self._proven.clear()
        self._unproven.clear()
        self._scattered.clear()


def _array_of(view: ResolvedView) -> _BlockArray:
    """It starts a storage and its blocks are whole tiles, so it is aligned for a copy."""
    tensor = view.tensor
    return _BlockArray(tensor.data_ptr(), tensor.nbytes // len(tensor) * view.rows_per_block)


def _arrays_in(window: torch.Tensor) -> list[_BlockArray]:
    """Return one for each of the window's ranges, or none if they have gaps or are not aligned."""
    _, ranges, words = window.shape
    start, step = window.data_ptr(), window.stride(1) * window.itemsize
    block_bytes = words * window.itemsize
    if window.stride(0) != words or any(size % ALIGNMENT for size in (start, step, block_bytes)):
        return []
    return [_BlockArray(start + index * step, block_bytes) for index in range(ranges)]
