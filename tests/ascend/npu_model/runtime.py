"""CANN's `acl.rt`, which writes by address and knows nothing of torch_npu's queue or formats."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.ascend.npu_model import memory
from tests.ascend.npu_model.device import STREAM_HANDLE, Refused

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3

_COPY_ALIGNMENT = 64
# A memset fills this much from the host, and copies it on the device for the rest.
_MEMSET_PIECE_BYTES = 64 << 20
_COPY_PIECE_BYTES = 4 << 30


@dataclass
class Fault:
    """What one function does, once it has worked `after` times."""

    outcome: int | Exception | Callable = 507899
    """A code to return, an exception to raise, or the wrong `(address, count)` for a right one."""
    after: int = 0


class Runtime:
    def __init__(self, device):
        self._device = device
        self._allocations = {}

    def functions(self):
        names = ("malloc", "free", "memcpy", "memcpy_async", "memset_async")
        return {name: getattr(self, name) for name in names}

    def malloc(self, size, policy):
        self._refuse_under_capture()
        if code := self._next_outcome("malloc"):
            return 0, code
        self._device.calls["device byte allocated"] += size
        buffer = self._device.allocate([size], dtype=torch.uint8, is_torchs=False)
        self._allocations[buffer.data_ptr()] = buffer
        return buffer.data_ptr(), 0

    def free(self, address):
        self._device.calls["device byte freed"] += self._allocations.pop(address).nbytes
        return 0

    def memcpy(self, target, room, source, count, kind):
        self._refuse_under_capture()
        on_device = {HOST_TO_DEVICE: target, DEVICE_TO_HOST: source}[kind]
        _require_in_storage(on_device, count, room)
        self._device.calls["bus byte"] += count
        if (code := self._next_outcome("memcpy")) is not None:
            return code
        ctypes.memmove(target, source, count)
        return 0

    def memcpy_async(self, target, room, source, count, kind, stream):
        """One task for the device's own DMA engine, which the host does not stage."""
        if kind != DEVICE_TO_DEVICE or target % _COPY_ALIGNMENT or source % _COPY_ALIGNMENT:
            raise Refused(f"a copy of kind {kind} from {source:#x} to {target:#x}")
        _require_in_storage(source, count, count)
        self._check_write(target, room, count, stream)
        self._device.calls.update(
            {"device copy": 1, "DMA task": math.ceil(count / _COPY_PIECE_BYTES)}
        )
        code = self._write(
            "memcpy_async", target, count, lambda at, size: ctypes.memmove(at, source, size)
        )
        if self._device.has_late_memsets and source not in self._allocations:
            # This reads blocks. Its target is read and freed on the same stream, and so after it.
            self._device.wait_for_event()
        return code

    def memset_async(self, target, room, value, count, stream):
        """These chips have no memset task, so the runtime fills host memory and copies that."""
        self._check_write(target, room, count, stream)
        self._device.calls.update(
            {
                "memset": 1,
                "DMA task": math.ceil(count / _MEMSET_PIECE_BYTES),
                "host allocation": 1,
                "bus byte": min(count, _MEMSET_PIECE_BYTES),
            }
        )
        return self._write(
            "memset_async", target, count, lambda at, size: ctypes.memset(at, value, size)
        )

    def _check_write(self, target, room, count, stream):
        self._refuse_under_capture()
        description = _require_in_storage(target, count, room).description
        if not description.is_in_logical_order:
            raise Refused(f"a write by logical address in {description}")
        if stream != STREAM_HANDLE:
            raise Refused("a write on the wrong stream")

    def _write(self, function, target, count, write):
        """Bypasses the queue, and so overtakes whatever still waits in it."""
        outcome = self._next_outcome(function)
        if isinstance(outcome, int):
            return outcome
        if outcome:
            target, count = outcome(target, count)
            _require_in_storage(target, count, count)
        if self._device.has_late_memsets:
            self._device.second_stream.append(lambda: write(target, count))
        else:
            write(target, count)
        return 0

    def _next_outcome(self, function):
        if (fault := self._device.faults.get(function)) is None:
            return None
        if fault.after:
            fault.after -= 1
            return None
        if isinstance(fault.outcome, Exception):
            raise fault.outcome
        return fault.outcome

    def _refuse_under_capture(self):
        if self._device.capturing:
            raise Refused("a call of the runtime under capture")


def _require_in_storage(address, count, room):
    storage = memory.storage_around(address)
    if storage is None or not 0 < count <= room:
        raise Refused(f"{count} bytes at {address:#x}, with room for {room}")
    if address + room > storage.data_ptr() + storage.nbytes():
        raise Refused("a call that claims room past the end of its storage")
    return storage
