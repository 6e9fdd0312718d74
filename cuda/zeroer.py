"""The `cuda` back end: one Triton launch per call, for all layers."""

import struct
from typing import Any

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.cuda import kernels
from kvscrub.cuda.launcher import Launch, compile_kernel, current_stream
from kvscrub.cuda.tiles import cut_into_tiles

_INLINE_WORDS = struct.Struct(f"<{kernels.INLINE_WORDS}q")
_MAX_INLINE_IDS = 2 * kernels.INLINE_WORDS
_MAX_GRID_Y = 65_535
_KERNELS = (
    kernels.zero_inline_blocks,
    kernels.zero_listed_blocks,
    kernels.zero_all_blocks,
    kernels.flag_dirty_blocks,
)


class CudaZeroer(KVBlockZeroer):
    """Only `dirty_block_ids` ever waits for the device."""

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        tiles = cut_into_tiles(layout.ranges)
        self._device = layout.device
        self._gpu_index: int | None = None if kernels.INTERPRETED else layout.device.index
        self._ragged = tiles.ragged
        self._num_tiles = len(tiles.table)
        self._table = torch.from_numpy(tiles.table).to(self._device)
        self._table_address = self._table.data_ptr()
        self._last_stream: int | None = None
        # By name, since hashing a Triton kernel takes a lock.
        self._launches: dict[str, Launch] = {}

    def _zero_blocks(self, ids: PackedIds) -> None:
        if len(ids) <= _MAX_INLINE_IDS:
            words = _INLINE_WORDS.unpack(ids.tobytes().ljust(_INLINE_WORDS.size, b"\0"))
            self._launch(kernels.zero_inline_blocks, len(ids), words)
        else:
            listed = ids_to_device(ids, self._device)
            self._launch(kernels.zero_listed_blocks, len(ids), (listed.data_ptr(),))

    def _zero_all_blocks(self) -> None:
        self._launch(kernels.zero_all_blocks, self.num_blocks, ())

    def _flag_dirty_blocks(self) -> torch.Tensor:
        flags = torch.zeros(self.num_blocks, dtype=torch.int8, device=self._device)
        self._launch(kernels.flag_dirty_blocks, self.num_blocks, (flags.data_ptr(),))
        return flags

    def _compile(self) -> None:
        for kernel in _KERNELS:
            if kernel.__name__ not in self._launches:
                self._compile_one(kernel)

    def _release(self) -> None:
        del self._table

    def _compile_one(self, kernel: Any) -> Launch:
        with torch.cuda.device(-1 if self._gpu_index is None else self._gpu_index):
            launch = self._launches[kernel.__name__] = compile_kernel(kernel, self._ragged)
        return launch

    def _launch(self, kernel: Any, count: int, arguments: tuple[int, ...]) -> None:
        if self._gpu_index is not None and torch.cuda.current_device() != self._gpu_index:
            with torch.cuda.device(self._gpu_index):
                self._launch(kernel, count, arguments)
            return
        launch = self._launches.get(kernel.__name__) or self._compile_one(kernel)
        depth = -(-count // _MAX_GRID_Y)
        grid = (self._num_tiles, -(-count // depth), depth)
        launch(grid, self._enter_stream(), (self._table_address, count, *arguments))

    def _enter_stream(self) -> int:
        if self._gpu_index is None:
            return 0
        stream = current_stream()
        if stream != self._last_stream:
            # Else torch could reuse a freed table while a kernel on this stream has yet to read
            # it, and the kernel would write wherever the new contents point.
            self._table.record_stream(torch.cuda.current_stream())
            self._last_stream = stream
        return stream
