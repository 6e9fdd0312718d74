"""The `cuda` back end: one Triton launch clears all layers."""

import struct
from array import array
from typing import Any

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.cuda import kernels, staging, stale, stale_kernels
from kvscrub.cuda.launcher import (
    Grid,
    Launch,
    compile_once,
    current_gpu,
    gpu_index,
    split_blocks,
    stream_finder,
)
from kvscrub.cuda.reader import TritonReader
from kvscrub.cuda.tiles import count_neighbours, cut_into_tiles

_INLINE_WORDS = struct.Struct(f"<{kernels.INLINE_WORDS}q")
_MAX_INLINE_IDS = 2 * kernels.INLINE_WORDS
_PADDING = array("I", [0] * _MAX_INLINE_IDS)
KERNELS = (
    kernels.zero_inline_blocks,
    kernels.fetch_ids,
    kernels.zero_listed_blocks,
    kernels.zero_all_blocks,
    kernels.flag_dirty_blocks,
    stale_kernels.zero_stale_blocks,
)
# A graph can outlive the zeroer. Replayed on a freed table, it would write wherever that points.
_captured_tables: dict[int, torch.Tensor] = {}


class CudaZeroer(KVBlockZeroer):
    """Only `dirty_block_ids` and `checksum_blocks` ever wait for the device."""

    reader_class = TritonReader

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        tiles = cut_into_tiles(layout.ranges)
        self._device = layout.device
        self._gpu_index = gpu_index(layout.device)
        self._ragged = tiles.ragged
        self._num_tiles = len(tiles.table)
        self._neighbours = count_neighbours(layout.ranges, self._num_tiles, layout.num_blocks)
        self._table = torch.from_numpy(tiles.table).to(self._device)
        self._table_address = self._table.data_ptr()
        self._current_stream = stream_finder(self._gpu_index)
        self._last_stream: int | None = None
        self._lists_by_stream: dict[int, torch.Tensor] = {}
        # By name, since hashing a Triton kernel takes a lock.
        self._launches: dict[str, Launch] = {}

    def _zero_blocks(self, ids: PackedIds) -> None:
        count = len(ids)
        if count <= _MAX_INLINE_IDS:
            arguments = (self._table_address, count, *_INLINE_WORDS.unpack_from(ids + _PADDING))
            self._launch(kernels.zero_inline_blocks, (self._num_tiles, count, 1), arguments)
            return
        with staging.lock:
            listed = self._list_on_device(ids)
            for first, part, grid in split_blocks(self._num_tiles, count):
                arguments = (self._table_address, part, listed.data_ptr() + first * ids.itemsize)
                self._launch(kernels.zero_listed_blocks, grid, arguments)

    def _zero_stale_blocks(self, rows: StaleRows) -> None:
        self._keep_table_if_captured()
        grid = (self._num_tiles, stale.programs_per_tile(rows, self._num_tiles), 1)
        arguments = (self._table_address, *stale.row_arguments(rows, self._num_blocks))
        self._launch(stale_kernels.zero_stale_blocks, grid, arguments)

    def _zero_all_blocks(self) -> None:
        self._keep_table_if_captured()
        for first, part, grid in split_blocks(self._num_tiles, self.num_blocks, self._neighbours):
            arguments = (self._table_address, part, first, self._neighbours)
            self._launch(kernels.zero_all_blocks, grid, arguments)

    def _flag_dirty_blocks(self) -> torch.Tensor:
        flags = torch.zeros(self.num_blocks, dtype=torch.int8, device=self._device)
        for first, part, grid in split_blocks(self._num_tiles, self.num_blocks):
            arguments = (self._table_address, part, first, flags.data_ptr())
            self._launch(kernels.flag_dirty_blocks, grid, arguments)
        return flags

    def _compile(self) -> None:
        with staging.lock, torch.cuda.device(self._gpu_index):
            staging.ring()
            self._list_of_current_stream()
        for kernel in KERNELS:
            if kernel.__name__ not in self._launches:
                self._compile_one(kernel)

    def _release(self) -> None:
        del self._table, self._lists_by_stream

    def _list_on_device(self, ids: PackedIds) -> torch.Tensor:
        """Copy the ids to the device, for the kernels that are queued before the next call."""
        # Allocate before staging: if this failed afterwards, the slot would never be free again.
        listed = self._list_of_current_stream()
        slot = staging.stage(ids)
        if slot is None:
            return ids_to_device(ids, self._device)
        arguments = (len(ids), slot.address, slot.sequence, listed.data_ptr())
        self._launch(kernels.fetch_ids, (1, 1, 1), arguments)
        return listed

    def _list_of_current_stream(self) -> torch.Tensor:
        stream = self._current_stream()
        listed = self._lists_by_stream.get(stream)
        if listed is None:
            listed = torch.empty(staging.MAX_IDS, dtype=torch.int32, device=self._device)
            self._lists_by_stream[stream] = listed
        return listed

    def _compile_one(self, kernel: Any) -> Launch:
        constants = () if kernel is kernels.fetch_ids else (self._ragged,)
        launch = self._launches[kernel.__name__] = compile_once(self._gpu_index, kernel, *constants)
        return launch

    def _keep_table_if_captured(self) -> None:
        if self._is_capturing():
            _captured_tables[self._table_address] = self._table

    def _launch(self, kernel: Any, grid: Grid, arguments: tuple[int, ...]) -> None:
        if self._gpu_index >= 0 and current_gpu() != self._gpu_index:
            with torch.cuda.device(self._gpu_index):
                self._launch(kernel, grid, arguments)
            return
        launch = self._launches.get(kernel.__name__) or self._compile_one(kernel)
        stream = self._current_stream()
        if stream != self._last_stream and self._gpu_index >= 0:
            # Else torch could reuse a freed table while a kernel on this stream has yet to read
            # it, and the kernel would write wherever the new contents point.
            self._table.record_stream(torch.cuda.current_stream())
            self._last_stream = stream
        launch(grid, stream, arguments)
