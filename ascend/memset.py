"""The `ascend-310p` back end: the runtime's memset for FRACTAL_NZ, which converts no format."""

from collections.abc import Callable

import torch
import torch_npu

from kvscrub.adapters.layout import Layout
from kvscrub.adapters.views import ResolvedView
from kvscrub.ascend import tiled
from kvscrub.ascend.direct import DirectZeroer

_PROBE_BYTES = 64


class MemsetZeroer(DirectZeroer):
    """Once a memset has failed, it uses slice writes for that write and all later ones."""

    def __init__(self, backend: str, layout: Layout) -> None:
        super().__init__(backend, layout)
        self._device = layout.device
        self._unproven = [view for view in self._tiled if not tiled.has_gapless_blocks(view)]
        self._failure: str | None = None
        self._is_probed = False
        if self._tiled:
            try:
                import acl

                self._memset_async: Callable[..., int] = acl.rt.memset_async
            except (ImportError, AttributeError, OSError) as error:
                self._failure = f"acl.rt.memset_async is not available ({error})"

    @property
    def slow_write_reason(self) -> str | None:
        if self._unproven:
            return f"the physical layout of {self._unproven[0].name} is not proven"
        return self._failure

    def _compile(self) -> None:
        """Try the memset on scratch memory, so that a broken one shows before the first step."""
        if self._is_probed or self._failure or not self._tiled:
            return
        self._is_probed = True
        scratch = torch.ones(_PROBE_BYTES, dtype=torch.int8, device="cpu").to(self._device)
        with torch_npu.npu.device(self._device):
            submitted = self._memset(scratch, 0, _PROBE_BYTES, self._drained_stream())
        if submitted and scratch.cpu().any():
            self._failure = "acl.rt.memset_async reported success but wrote nothing"

    def _release(self) -> None:
        super()._release()
        self._unproven.clear()

    def _zero_tiled(self, views: list[ResolvedView], spans: list[range]) -> None:
        proven = [view for view in views if view not in self._unproven]
        if not proven or self._failure:
            super()._zero_tiled(views, spans)
            return
        # The runtime takes its context from the thread's current device.
        with torch_npu.npu.device(self._device):
            stream = self._drained_stream()
            for view in proven:
                block_bytes = view.tensor.nbytes // len(view.tensor) * view.rows_per_block
                for span in spans:
                    offset, count = span.start * block_bytes, len(span) * block_bytes
                    if not self._memset(view.tensor, offset, count, stream):
                        self._zero_tiled_slice(view, span)
        super()._zero_tiled([view for view in views if view in self._unproven], spans)

    def _drained_stream(self) -> int:
        """Return the current stream's handle, which makes torch_npu submit its queued launches.

        A memset bypasses that queue. With a cached handle, it could overtake an earlier write to
        the same block.
        """
        stream: int = torch_npu.npu.current_stream(self._device).npu_stream
        if not stream:
            self._failure = "torch_npu could not submit its queued work"
        return stream

    def _memset(self, tensor: torch.Tensor, offset: int, count: int, stream: int) -> bool:
        if self._failure is None:
            address, room = tensor.data_ptr() + offset, tensor.nbytes - offset
            try:
                if code := self._memset_async(address, room, 0, count, stream):
                    self._failure = f"acl.rt.memset_async failed with error {code}"
            except Exception as error:
                self._failure = f"acl.rt.memset_async raised {error!r}"
        return self._failure is None
