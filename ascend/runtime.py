"""Writing by address with CANN's runtime, which converts no format and compiles no operator."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch_npu

from kvscrub.adapters.errors import ReadInterruptedError
from kvscrub.ascend.direct import warn_once
from kvscrub.ascend.zeros import ZEROS_BYTES, require_success, zeros_on

ALIGNMENT = 64
"""CANN requires this of both addresses of a copy."""

_DEVICE_TO_DEVICE = 3
_PROBE_BYTES = 512


class RuntimeWriter:
    """Writes with the cheapest of the runtime's writes that has not failed on this device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._writes = {"copy": self._copy, "memset": self._memset}
        self._failures: dict[str, str] = {}
        with torch_npu.npu.device(device):
            # Both now, because a step cannot stop to try the memset.
            for name, write in self._writes.items():
                try:
                    self._probe(write)
                except Exception as error:
                    self._failures[name] = _describe(error)
        self._warn_if_on_memset()

    @property
    def write(self) -> str | None:
        """`copy`, `memset`, or None if both have failed."""
        return next((name for name in self._writes if name not in self._failures), None)

    @property
    def failure(self) -> str:
        """What went wrong with each write that has failed."""
        failures = self._failures.items()
        return " and ".join(f"the {name} is unusable ({cause})" for name, cause in failures)

    def reject(self, write: str, cause: str) -> None:
        """Never use this write again. The first cause is the one to report."""
        self._failures.setdefault(write, cause)
        self._warn_if_on_memset()

    def zero(self, extents: Sequence[tuple[int, int]]) -> bool:
        """Queue zeros for each `(address, count)`, or return False if no write can.

        After a failure, the next write starts again from the first extent.
        """
        # The runtime takes its context from the thread's current device.
        with torch_npu.npu.device(self._device):
            while name := self.write:
                try:
                    write, stream = self._writes[name], self._drained_stream()
                    for address, count in extents:
                        write(address, count, stream)
                    return True
                except Exception as error:
                    self.reject(name, _describe(error))
        return False

    def gather(self, extents: Sequence[tuple[int, int]], target: int) -> None:
        """Queue a copy of each `(address, count)`, end to end from `target`."""
        import acl

        kind = _DEVICE_TO_DEVICE
        try:
            with torch_npu.npu.device(self._device):
                stream = self._drained_stream()
                for address, count in extents:
                    code = acl.rt.memcpy_async(target, count, address, count, kind, stream)
                    require_success("memcpy_async", code)
                    target += count
        except Exception as error:
            self.reject("copy", _describe(error))
            raise ReadInterruptedError(
                f"the copy of tiled blocks failed ({_describe(error)}), so later reads take "
                "slices, and their checksums will differ from earlier ones"
            ) from error

    def _copy(self, address: int, count: int, stream: int) -> None:
        import acl

        zeros = zeros_on(self._device)
        for done in range(0, count, ZEROS_BYTES):
            size = min(count - done, ZEROS_BYTES)
            code = acl.rt.memcpy_async(address + done, size, zeros, size, _DEVICE_TO_DEVICE, stream)
            require_success("memcpy_async", code)

    def _memset(self, address: int, count: int, stream: int) -> None:
        import acl

        require_success("memset_async", acl.rt.memset_async(address, count, 0, count, stream))

    def _drained_stream(self) -> int:
        """Return the current stream's handle, which makes torch_npu submit its queued launches.

        The runtime's writes bypass that queue. With a cached handle, one could overtake an earlier
        write to the same block.
        """
        stream: int = torch_npu.npu.current_stream(self._device).npu_stream
        if not stream:
            raise RuntimeError("torch_npu could not submit its queued work")
        return stream

    def _probe(self, write: Callable[[int, int, int], None]) -> None:
        """Raise unless the write zeroes the middle of some scratch memory, and nothing else."""
        expected = torch.ones(3, _PROBE_BYTES, dtype=torch.int8, device="cpu")
        scratch = expected.to(self._device)
        write(scratch.data_ptr() + _PROBE_BYTES, _PROBE_BYTES, self._drained_stream())
        expected[1] = 0
        if not scratch.cpu().equal(expected):
            raise RuntimeError("it reported success, but left scratch memory with the wrong bytes")

    def _warn_if_on_memset(self) -> None:
        if self.write == "memset":
            warn_once(
                "kvscrub clears blocks with memsets, because %s. That is slower: each one "
                "allocates host memory and sends its zeros over the bus.",
                self.failure,
            )


@functools.cache
def writer_for(device: torch.device) -> RuntimeWriter:
    """One for all of a device's zeroers, so that a new zeroer does not retry a failed write.

    The first call waits for the device, so it must not come under graph capture.
    """
    return RuntimeWriter(device)


def _describe(error: Exception) -> str:
    return str(error) if type(error) is RuntimeError else repr(error)
