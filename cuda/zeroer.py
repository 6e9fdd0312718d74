"""The `cuda` back end: one Triton launch per call, for all layers."""

import struct
from typing import Any

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.cuda import kernels, stale, stale_kernels
from kvscrub.cuda.launcher import (
    Grid,
    Launch,
    compile_kernel,
    current_stream,
    gpu_index,
    grid_for_blocks,
)
from kvscrub.cuda.tiles import cut_into_tiles

_INLINE_WORDS = struct.Struct(f"<{kernels.INLINE_WORDS}q")
_MAX_INLINE_IDS = 2 * kernels.INLINE_WORDS
_KERNELS = (
    kernels.zero_inline_blocks,
    kernels.zero_listed_blocks,
    kernels.zero_all_blocks,
    kernels.flag_dirty_blocks,
    stale_kernels.zero_stale_blocks,
)
# A graph can outlive the zeroer. Replayed on a freed table, it would write wherever that points.
_captured_tables: dict[int, torch.Tensor] = {}


class CudaZeroer(KVBlockZeroer):
    """Only `dirty_block_ids` ever waits for the device."""

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        tiles = cut_into_tiles(layout.ranges)
        self._device = layout.device
        self._gpu_index = gpu_index(layout.device)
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
            self._launch_per_block(kernels.zero_inline_blocks, len(ids), words)
        else:
            listed = ids_to_device(ids, self._device)
            self._launch_per_block(kernels.zero_listed_blocks, len(ids), (listed.data_ptr(),))

    def _zero_stale_blocks(self, rows: StaleRows) -> None:
        self._keep_table_if_captured()
        grid = (self._num_tiles, stale.count_scanners(rows, self._num_tiles), 1)
        arguments = stale.row_arguments(rows, self._num_blocks)
        self._launch(stale_kernels.zero_stale_blocks, grid, arguments)

    def _zero_all_blocks(self) -> None:
        self._keep_table_if_captured()
        self._launch_per_block(kernels.zero_all_blocks, self.num_blocks, ())

    def _flag_dirty_blocks(self) -> torch.Tensor:
        flags = torch.zeros(self.num_blocks, dtype=torch.int8, device=self._device)
        self._launch_per_block(kernels.flag_dirty_blocks, self.num_blocks, (flags.data_ptr(),))
        return flags

    def _compile(self) -> None:
        for kernel in _KERNELS:
            if kernel.__name__ not in self._launches:
                self._compile_one(kernel)

    def _release(self) -> None:
        del self._table

    def _compile_one(self, kernel: Any) -> Launch:
        with torch.cuda.device(self._gpu_index):
            launch = self._launches[kernel.__name__] = compile_kernel(kernel, self._ragged)
        return launch

    def _keep_table_if_captured(self) -> None:
        if self._is_capturing is not None and self._is_capturing():
            _captured_tables[self._table_address] = self._table

    def _launch_per_block(self, kernel: Any, count: int, arguments: tuple[int, ...]) -> None:
        self._launch(kernel, grid_for_blocks(self._num_tiles, count), (count, *arguments))

    def _launch(self, kernel: Any, grid: Grid, arguments: tuple[int, ...]) -> None:
        if self._gpu_index >= 0 and torch.cuda.current_device() != self._gpu_index:
            with torch.cuda.device(self._gpu_index):
                self._launch(kernel, grid, arguments)
            return
        launch = self._launches.get(kernel.__name__) or self._compile_one(kernel)
        launch(grid, self._enter_stream(), (self._table_address, *arguments))

    def _enter_stream(self) -> int:
        if self._gpu_index < 0:
            return 0
        stream = current_stream()
        if stream != self._last_stream:
            # Else torch could reuse a freed table while a kernel on this stream has yet to read
            # it, and the kernel would write wherever the new contents point.
            self._table.record_stream(torch.cuda.current_stream())
            self._last_stream = stream
        return stream
