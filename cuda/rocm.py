"""The `rocm` back end: the same kernels on an AMD GPU, where they touch no host memory.

Whether a kernel sees the host's last write to pinned memory depends on HIP's settings, and an id
that is out of date could clear a live block. So torch copies the ids, and the logits' flags.
"""

import torch

from kvscrub.adapters.block_ids import PackedIds
from kvscrub.adapters.transfer import ids_to_device
from kvscrub.cuda.kernels import fetch_ids
from kvscrub.cuda.logits import TritonLogitsGuard
from kvscrub.cuda.tiles import VECTOR_BYTES
from kvscrub.cuda.zeroer import KERNELS, CudaZeroer


class RocmZeroer(CudaZeroer):
    def _list_on_device(self, ids: PackedIds) -> torch.Tensor:
        return ids_to_device(ids, self._device)

    def _compile(self) -> None:
        for kernel in KERNELS:
            if kernel is not fetch_ids and kernel.__name__ not in self._launches:
                self._compile_one(kernel)


class RocmLogitsGuard(TritonLogitsGuard):
    def replace_and_flag_nans(self, logits: torch.Tensor) -> memoryview:
        address = logits.data_ptr()
        plan = self._plan(logits.shape, logits.stride(), logits.dtype, address % VECTOR_BYTES)
        if plan is None:
            return super().replace_and_flag_nans(logits)
        flags = torch.zeros(len(logits), dtype=torch.uint8, device=logits.device)
        plan.launch(plan.grid, self._current_stream(), (address, flags.data_ptr(), *plan.arguments))
        return flags.to("cpu", non_blocking=True).numpy().data
