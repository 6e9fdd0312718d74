"""Checking that a tensor lies inside its storage. torch does not, once a storage is resized."""

from collections.abc import Sequence
from operator import mul

import torch

from kvscrub.adapters.errors import InvalidValueError


def require_memory(name: str, tensor: torch.Tensor, shape: Sequence[int] | None = None) -> None:
    """Raise unless the tensor is dense and its storage holds it, or its first `shape` elements."""
    require_dense(name, tensor)
    if not (span := tensor.numel()):
        return
    # A step's mask and indices are mostly contiguous, and skipping the sums saves host time.
    if shape or not tensor.is_contiguous():
        strides = tensor.stride()
        span = 1 + sum(map(mul, shape or tensor.shape, strides)) - sum(strides)
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    present = tensor.untyped_storage().nbytes()
    if needed > present:
        raise InvalidValueError(
            f"{name} needs {needed:,} bytes of its storage, which has {present:,}"
        )


def require_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidValueError(f"{name} must be a dense tensor")
