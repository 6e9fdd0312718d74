"""Reads blocks with one copy to the device, one launch for each group, and one copy back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch

from kvscrub.adapters.block_ids import IdArray, PackedIds
from kvscrub.adapters.checksums import BlockReader, Flags, Part, Sums, WaitForRead
from kvscrub.adapters.ranges import ranges_of
from kvscrub.adapters.views import ResolvedView
from kvscrub.cuda.checksum_tiles import RECORD, PartRanges, choose_shape, make_table
from kvscrub.cuda.kernels import read_blocks
from kvscrub.cuda.launcher import compile_once, current_gpu, gpu_index, split_blocks, stream_finder

# Allocating records costs more host time than all the rest of a short read, so these are reused.
_REUSED_RECORDS = 512


class Records:
    """A read's records, on the host and on the device. As ROCm needs, torch copies them."""

    def __init__(self, count: int, device: torch.device) -> None:
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            size, is_pinned = count * RECORD.itemsize, device.type != "cpu"
            self._on_host = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
            self._on_device = torch.empty_like(self._on_host, device=device)
        self._bytes = self._on_host.numpy()
        fields = self._bytes.view(RECORD)
        self._sums, self.ids, self._flags = fields["sum"], fields["id"], fields["flag"]
        self.address = self._on_device.data_ptr()
        self._copied = torch.get_device_module(device).Event()

    def clear(self) -> None:
        self._bytes.fill(0)

    def send(self) -> None:
        self._on_device.copy_(self._on_host, non_blocking=True)

    def fetch(self, stream: "torch.cuda.Stream | None") -> None:
        self._on_host.copy_(self._on_device, non_blocking=True)
        self._copied.record(stream)

    def wait(self, count: int) -> tuple[Sums, Flags]:
        self._copied.synchronize()
        return self._sums[:count].copy(), self._flags[:count].copy()


class GroupLaunch:
    """The launch for one group. Its device must be the current one in every call."""

    def __init__(self, parts: Sequence[PartRanges], device: torch.device) -> None:
        shape = choose_shape(parts)
        self.table = torch.from_numpy(make_table(parts, shape)).to(device)
        self._address, self._num_programs = self.table.data_ptr(), len(self.table)
        constants = shape.tiles_per_program, shape.tile_bytes, shape.ragged
        self._launch = compile_once(
            gpu_index(device), read_blocks, *constants, num_warps=shape.num_warps
        )

    def __call__(self, records: int, count: int, stream: int) -> None:
        for first, part, grid in split_blocks(self._num_programs, count):
            self._launch(grid, stream, (self._address, part, records + first * RECORD.itemsize))


class TritonReader(BlockReader):
    is_quick = True

    def __init__(self, groups: Mapping[int, Sequence[Part]], device: torch.device) -> None:
        self._device, self._gpu_index = device, gpu_index(device)
        # The tables have only addresses, so this keeps the tensors alive.
        self._parts = groups
        self._launches = {
            group: GroupLaunch(
                [PartRanges(part.layout.ranges, *part[1:]) for part in parts], device
            )
            for group, parts in groups.items()
        }
        self._current_stream = stream_finder(self._gpu_index)
        self._last_stream: tuple[int, torch.cuda.Stream | None] = (-1, None)
        self._spare_records: list[Records] = []

    def start(self, ids_by_group: Mapping[int, PackedIds]) -> WaitForRead:
        """It never waits for the device."""
        if self._gpu_index >= 0 and current_gpu() != self._gpu_index:
            with torch.cuda.device(self._gpu_index):
                return self.start(ids_by_group)
        count = sum(map(len, ids_by_group.values()))
        records, first = self._take_records(count), 0
        listed = []
        for group, ids in ids_by_group.items():
            records.ids[first : first + len(ids)] = ids
            if launch := self._launches.get(group):
                listed.append((launch, records.address + first * RECORD.itemsize, len(ids)))
            first += len(ids)
        handle, stream = self._stream()
        records.send()
        for launch, address, num_ids in listed:
            launch(address, num_ids, handle)
        records.fetch(stream)

        def wait() -> tuple[Sums, Flags]:
            answer = records.wait(count)
            if count <= _REUSED_RECORDS:
                self._spare_records.append(records)
            return answer

        return wait

    def _take_records(self, count: int) -> Records:
        if count <= _REUSED_RECORDS:
            with suppress(IndexError):
                records = self._spare_records.pop()
                records.clear()
                return records
        return Records(max(count, _REUSED_RECORDS), self._device)

    def _stream(self) -> tuple[int, "torch.cuda.Stream | None"]:
        """Return the current stream's handle, and its object, which is slow to build."""
        handle, last = self._current_stream(), self._last_stream
        if handle != last[0]:
            stream = None
            if self._gpu_index >= 0:
                stream = torch.cuda.current_stream()
                # Else torch could reuse a freed table before a kernel on this stream has read it.
                for launch in self._launches.values():
                    launch.table.record_stream(stream)
            last = self._last_stream = handle, stream
        return last


def find_non_finite(view: ResolvedView, block_ids: IdArray) -> IdArray:
    ids, device = np.asarray(block_ids, dtype=np.int64), view.tensor.device
    if not len(ids):
        return ids
    with torch.cuda.device(gpu_index(device)):
        launch = GroupLaunch([PartRanges(ranges_of(view), False, view.tensor.dtype)], device)
        records = Records(len(ids), device)
        records.ids[:] = ids
        records.send()
        launch(records.address, len(ids), stream_finder(gpu_index(device))())
        records.fetch(None)
        return ids.compress(records.wait(len(ids))[1])
