"""The caller's nesting of tensors, checked and flattened into named views."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import torch

from kvscrub.adapters.bounds import require_dense, require_memory
from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError, UnsafeLayoutError, describe
from kvscrub.adapters.nesting import flatten


@dataclass(frozen=True, eq=False)
class CacheView:
    """A cache tensor, and how block ids index it.

    Block `b` is rows `b * rows_per_block` up to `(b + 1) * rows_per_block` along `block_dim`.
    `rows_per_block` defaults to `shape[block_dim] // num_blocks`. When it is given, the tensor
    may have more rows than the blocks need, and those are never touched.
    """

    tensor: torch.Tensor
    block_dim: int = 0
    rows_per_block: int | None = None


Caches: TypeAlias = torch.Tensor | CacheView | Sequence["Caches"] | Mapping[Any, "Caches"] | None


@dataclass(frozen=True, eq=False)
class ResolvedView:
    """A valid `CacheView` with its defaults filled in, named by where it sat in `caches`."""

    name: str
    tensor: torch.Tensor
    block_dim: int
    rows_per_block: int


def resolve_views(caches: Caches, num_blocks: int, name: str = "caches") -> list[ResolvedView]:
    """List the views in `caches` that hold any bytes. They all lie on one device."""
    views = [
        resolve_view(path, given, num_blocks)
        for path, leaf in flatten(caches, name)
        if (given := _as_view(path, leaf)).tensor.numel()
    ]
    for view in views:
        if view.tensor.device != views[0].tensor.device:
            raise InvalidValueError(
                f"{view.name} is on {view.tensor.device} but {views[0].name} is on "
                f"{views[0].tensor.device}; create one zeroer for each device"
            )
    return views


def require_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {describe(value)}")
    return int(value)


def _as_view(name: str, leaf: object) -> CacheView:
    if isinstance(leaf, torch.Tensor):
        return CacheView(leaf)
    if not isinstance(leaf, CacheView):
        raise InvalidTypeError(
            f"{name} must be a tensor, a CacheView, None, or a list, tuple or dict of them, "
            f"not {type(leaf).__name__}"
        )
    if not isinstance(leaf.tensor, torch.Tensor):
        raise InvalidTypeError(f"{name}.tensor must be a tensor, not {type(leaf.tensor).__name__}")
    return leaf


def resolve_view(name: str, view: CacheView, num_blocks: int) -> ResolvedView:
    tensor = view.tensor
    require_dense(name, tensor)
    if not tensor.untyped_storage().data_ptr():
        raise InvalidValueError(f"{name} must be a dense tensor with memory behind it")

    block_dim = require_integer(f"block_dim of {name}", view.block_dim)
    if not -tensor.ndim <= block_dim < tensor.ndim:
        raise InvalidValueError(
            f"{name} has shape {tuple(tensor.shape)}, so block_dim cannot be {describe(block_dim)}"
        )
    block_dim %= tensor.ndim

    rows = tensor.shape[block_dim]
    if view.rows_per_block is None:
        rows_per_block, spare_rows = divmod(rows, num_blocks)
        if spare_rows:
            raise UnsafeLayoutError(
                f"{name} has {rows} rows along dimension {block_dim}, which {num_blocks} blocks "
                "do not divide; give block_dim or rows_per_block in a CacheView"
            )
    else:
        rows_per_block = require_integer(f"rows_per_block of {name}", view.rows_per_block)
        if not 1 <= rows_per_block <= rows // num_blocks:
            raise InvalidValueError(
                f"{name} has {rows} rows along dimension {block_dim}, so its {num_blocks} blocks "
                f"cannot have {describe(rows_per_block)} rows each"
            )
    # Spare rows are never touched, so they need no memory.
    shape = list(tensor.shape)
    shape[block_dim] = num_blocks * rows_per_block
    require_memory(name, tensor, shape)
    return ResolvedView(name, tensor, block_dim, rows_per_block)
