"""Tensors in one of the NPU's tiled formats, such as FRACTAL_NZ, which strides do not describe."""

import torch
import torch_npu

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.views import ResolvedView
from kvscrub.ascend.soc import Soc, detect_soc

# NCHW, NHWC, ND and NCDHW.
_PLAIN_FORMATS = (0, 1, 2, 30)
_FRACTAL_NZ = 29
_TILE_SIDE = 16


def is_tiled(tensor: torch.Tensor) -> bool:
    """The format belongs to the storage, so it is the same for every view."""
    return int(torch_npu.get_npu_format(tensor)) not in _PLAIN_FORMATS


def described_bytes(tensor: torch.Tensor) -> int:
    """The size that torch_npu's older operators take the tensor's storage to have.

    They combine the number of elements that the storage was allocated with and the view's dtype.
    """
    return int(torch_npu.get_storage_size(tensor)) * tensor.itemsize


def require_clearable(view: ResolvedView) -> None:
    """Refuse a tiled view for which torch_npu's `zero_` on a slice could write the wrong bytes."""
    tensor = view.tensor
    if detect_soc() is not Soc.ASCEND_310P:
        # On later chips, torch_npu 2.13 can drop the conversion that writes the slice back.
        fault = "kvscrub can clear such a tensor only on a 310P"
    elif tensor.ndim < 2:
        fault = "this view of it has one dimension; pass the tensor in its own shape"
    elif described_bytes(tensor) != tensor.untyped_storage().nbytes():
        fault = "this view of it has another dtype; pass the tensor in its own dtype"
    else:
        return
    raise UnsafeLayoutError(f"{view.name} has a tiled format, such as FRACTAL_NZ, and {fault}")


def covers_storage(tensor: torch.Tensor) -> bool:
    """Whether this is the tensor that the storage was tiled for, not a part or a reshaping."""
    base = tensor._base
    is_original = base is None or (base.shape, base.dtype) == (tensor.shape, tensor.dtype)
    return is_original and tensor.is_contiguous() and not tensor.storage_offset()


def has_gapless_blocks(view: ResolvedView) -> bool:
    """Whether a block's bytes lie, in some order, just where the strides would put them.

    FRACTAL_NZ tiles the last two dimensions, and pads them to whole tiles. A tile's width depends
    on the dtype, so only the storage's size proves that there is no padding.
    """
    tensor = view.tensor
    return (
        int(torch_npu.get_npu_format(tensor)) == _FRACTAL_NZ
        and (tensor.ndim, view.block_dim) == (4, 0)
        and all(side % _TILE_SIDE == 0 for side in tensor.shape[-2:])
        and covers_storage(tensor)
        and tensor.untyped_storage().nbytes() == tensor.nbytes
    )


def blocks_of(view: ResolvedView, span: range) -> torch.Tensor:
    """Return the blocks' rows. The whole tensor stays unsliced, since a slice is slow to write."""
    first, count = span.start * view.rows_per_block, len(span) * view.rows_per_block
    if count == view.tensor.shape[view.block_dim]:
        return view.tensor
    return view.tensor.narrow(view.block_dim, first, count)


def tiled_views(layout: Layout) -> list[ResolvedView]:
    """Return each of them once."""

    def identity(view: ResolvedView) -> object:
        tensor = view.tensor
        placement = (tensor.data_ptr(), tensor.shape, tensor.stride())
        return placement, view.block_dim, view.rows_per_block

    return list({identity(view): view for view in layout.views if is_tiled(view.tensor)}.values())
