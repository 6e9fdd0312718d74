"""The `torch` back end: batched tensor writes, on any device."""

from array import array

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.adapters.windows import windows_on
from kvscrub.adapters.zeroer import KVBlockZeroer


class TorchZeroer(KVBlockZeroer):
    """Writes through windows on the caches' storages, one write per window and call."""

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        self._device = layout.device
        # On a CPU, `index_fill_` stores one element at a time. Other devices may lack complex128.
        self._windows = windows_on(layout, widest_word=16 if self._device.type == "cpu" else 8)

    def _zero_blocks(self, ids: PackedIds) -> None:
        index = ids_to_device(ids, self._device).long()
        for window in self._windows:
            window.index_fill_(0, index, 0)

    def _zero_all_blocks(self) -> None:
        for window in self._windows:
            window.zero_()

    def _flag_dirty_blocks(self) -> torch.Tensor:
        dirty = torch.zeros(self.num_blocks, dtype=torch.bool, device=self._device)
        for window in self._windows:
            words = window.view(torch.int64) if window.is_complex() else window
            # Unlike any(), these make no copy of the window.
            dirty |= (words.amax(dim=(1, 2)) != 0) | (words.amin(dim=(1, 2)) != 0)
        return dirty

    def _compile(self) -> None:
        """CUDA waits for the device when it first loads one of torch's kernels."""
        index = ids_to_device(array("I", [0]), self._device).long()
        for dtype in {window.dtype for window in self._windows}:
            torch.empty(2, 2, 2, dtype=dtype, device=self._device).index_fill_(0, index, 0)

    def _release(self) -> None:
        self._windows.clear()
