"""The record for the devices that torch calls `cuda`: NVIDIA's GPUs, and AMD's under ROCm."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.logits import LogitsGuard
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.vendor import Backend, Choice, Vendor
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.cuda.errors import USE_TORCH, TritonError, explain_triton_errors

_OLDEST_TRITON_ON_ROCM = (3, 6)


def _choose(device: torch.device) -> Choice:
    if not torch.version.hip:
        return Choice("cuda", "an NVIDIA GPU runs the Triton kernels")
    try:
        reason = _why_not_rocm(device)
    except TritonError as error:
        reason = f"Triton could not be imported ({error.__cause__!r})"
    if reason:
        return Choice("torch", f"an AMD GPU takes plain tensor writes, because {reason}")
    return Choice("rocm", "an AMD GPU gets the Triton kernels (compiled, not run, by the tests)")


def _why_not_cuda(device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu"):
        return "it needs an NVIDIA GPU"
    if device.type == "cuda" and torch.version.hip:
        # torch calls an AMD GPU `cuda`, and so may a user. `_load` gives it the code of `rocm`.
        return _why_not_rocm(device)
    if find_spec("triton") is None:
        return f"Triton is not installed; install it, or {USE_TORCH}"
    return _why_triton_cannot_reach(device, "NVIDIA")


def _why_not_rocm(device: torch.device) -> str | None:
    if device.type != "cpu" and not (device.type == "cuda" and torch.version.hip):
        return "it needs an AMD GPU"
    if find_spec("triton") is None:
        return "Triton is not installed"
    with explain_triton_errors("be imported"):
        from triton import __version__ as version
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON_ON_ROCM:
        return f"Triton {version} is older than {'.'.join(map(str, _OLDEST_TRITON_ON_ROCM))}"
    return _why_triton_cannot_reach(device, "AMD")


def _why_triton_cannot_reach(device: torch.device, maker: str) -> str | None:
    """Return why the kernels, as interpreted or as compiled, do not suit the device, or None."""
    with explain_triton_errors("load the kernels"):
        from kvscrub.cuda.kernels import INTERPRETED

    if device.type == "cpu" and not INTERPRETED:
        return f"it needs an {maker} GPU, or TRITON_INTERPRET=1 set before Triton is imported"
    if device.type == "cuda" and INTERPRETED:
        return "under TRITON_INTERPRET=1 the kernels run on the host and cannot reach GPU memory"
    return None


def _load() -> type[KVBlockZeroer]:
    from kvscrub.cuda.zeroer import CudaZeroer

    return _load_rocm() if torch.version.hip else CudaZeroer


def _plan_stale_clear(layout: Layout) -> Callable[[StaleRows], None]:
    from kvscrub.cuda.stale import plan_stale_clear

    return plan_stale_clear(layout)


def _find_non_finite(view: ResolvedView, block_ids: IdArray) -> IdArray:
    from kvscrub.cuda.reader import find_non_finite

    return find_non_finite(view, block_ids)


def _load_logits_guard() -> type[LogitsGuard]:
    from kvscrub.cuda.logits import CudaLogitsGuard

    return _load_rocm_logits_guard() if torch.version.hip else CudaLogitsGuard


def _load_rocm() -> type[KVBlockZeroer]:
    from kvscrub.cuda.rocm import RocmZeroer

    return RocmZeroer


def _load_rocm_logits_guard() -> type[LogitsGuard]:
    from kvscrub.cuda.rocm import RocmLogitsGuard

    return RocmLogitsGuard


_CUDA = Backend(
    "cuda",
    _why_not_cuda,
    _load,
    _plan_stale_clear,
    _find_non_finite,
    _load_logits_guard,
)
_ROCM = replace(
    _CUDA,
    name="rocm",
    unavailable_reason=_why_not_rocm,
    load=_load_rocm,
    load_logits_guard=_load_rocm_logits_guard,
)
VENDOR = Vendor(device_type="cuda", backends=(_CUDA, _ROCM), choose=_choose)
