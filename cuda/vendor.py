"""NVIDIA's record for the selection."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.logits import LogitsGuard
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.vendor import Backend, Choice, Vendor
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.zeroer import KVBlockZeroer


def _choose(device: torch.device) -> Choice:
    if torch.version.hip:
        return Choice("torch", "this is an AMD GPU, and the Triton kernels are made for NVIDIA's")
    return Choice("cuda", "an NVIDIA GPU runs the Triton kernels")


def _unavailable_reason(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu"):
        return "it needs an NVIDIA GPU"
    if find_spec("triton") is None:
        return "Triton is not installed; install it, or choose the torch back end"
    from kvscrub.cuda.kernels import INTERPRETED

    if device.type == "cpu" and not INTERPRETED:
        return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1 set before Triton is imported"
    if device.type == "cuda" and INTERPRETED:
        return "under TRITON_INTERPRET=1 its kernels run on the host and cannot reach GPU memory"
    return None


def _load() -> type[KVBlockZeroer]:
    from kvscrub.cuda.zeroer import CudaZeroer

    return CudaZeroer


def _plan_stale_clear(layout: Layout) -> Callable[[StaleRows], None]:
    from kvscrub.cuda.stale import plan_stale_clear

    return plan_stale_clear(layout)


def _find_non_finite(view: ResolvedView, block_ids: IdArray) -> IdArray:
    from kvscrub.cuda.non_finite import find_non_finite

    return find_non_finite(view, block_ids)


def _load_logits_guard() -> type[LogitsGuard]:
    from kvscrub.cuda.logits import CudaLogitsGuard

    return CudaLogitsGuard


_BACKEND = Backend(
    "cuda", _unavailable_reason, _load, _plan_stale_clear, _find_non_finite, _load_logits_guard
)
VENDOR = Vendor(backends=(_BACKEND,), choose=_choose)
