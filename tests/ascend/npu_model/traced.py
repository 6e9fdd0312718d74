"""The torch operations that kvscrub may apply to a tensor on the NPU, and the source behind each.

torch_npu chooses an operation's code by the format of each tensor's storage, by how the tensor lies
in that storage, and by `jit_compile`. Some of those paths write the wrong bytes and raise nothing.
So the model refuses every combination that is not listed here. Before you add one, read its path as
far as the call into CANN, and cite the functions on it.

A citation is `file: function`. Files under `torch_npu/` are in github.com/Ascend/pytorch at the tag
v26.1.0-pytorch2.10.0, which is torch_npu 2.10.0.post4. Files under `op_plugin/` are in
github.com/Ascend/op-plugin at 8b9c8534, which that tag pins.

An operation that torch_npu has in two forms takes the newer one, "aclnn", if `jit_compile` is off
and all of its tensors are plain. Otherwise it takes the older one, "aclop". The `torchnpugen`
package of each repository generates that choice.
"""

from enum import Enum
from typing import NamedTuple

import torch

from tests.ascend.npu_model import memory

aten = torch.ops.aten


class Kind(Enum):
    """What torch_npu's choice of a path depends on, for one tensor."""

    HOST = "a tensor on the host"
    DENSE = "a contiguous plain tensor"
    DENSE_IN_FLAT_STORAGE = "a contiguous plain tensor whose storage has one dimension"
    STRIDED = "a strided plain tensor"
    STRIDED_AND_NARROWER = "a strided plain tensor of a narrower dtype than its storage's"
    TILED = "a whole tiled tensor"
    TILED_PART = "a contiguous part of a tiled tensor"
    TILED_STRIDED = "a strided part of a tiled tensor"
    TILED_FLAT = "a view of a tiled tensor with fewer than two dimensions"
    TILED_RETYPED = "a view of a tiled tensor through another dtype"


_HOST = {Kind.HOST}
_DENSE = {Kind.DENSE, Kind.DENSE_IN_FLAT_STORAGE}
_PLAIN = _DENSE | {Kind.STRIDED, Kind.STRIDED_AND_NARROWER}
_TILED = {Kind.TILED, Kind.TILED_PART, Kind.TILED_STRIDED}
_ANY = set(Kind) - _HOST

_OFF, _ON, _EITHER = {False}, {True}, {False, True}


class Trace(NamedTuple):
    operation: object
    """As it reaches the model, where torch has turned some operations into their `out` forms."""
    operands: list[set[Kind]]
    """For each positional tensor. A copy has its source first."""
    jit_compile: set[bool]
    citations: list[str]
    broadcasts: bool = False
    """Whether a copy's source may have another shape than its target. No copy changes the dtype."""


_COMMON = "torch_npu/csrc/aten/common"
_COPY = f"{_COMMON}/CopyKernel.cpp"
_CAST = f"{_COMMON}/FormatCastKernelNpu.cpp"
_ACLNN_COPY = "torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp"
_UTILS = "torch_npu/csrc/framework/utils/NpuUtils.cpp"
_ACLNN, _ACLOP = "op_plugin/ops/opapi", "op_plugin/ops/aclops"
_GENERATED = "op_plugin/config/op_plugin_functions.yaml"

# `.cpu()` and `.to()` allocate their result, and then copy.
_TO = f"{_COMMON}/ToKernelNpu.cpp: _to_copy"
# The whole storage is converted to a plain one, and the view is taken from that.
_UNTILE = f"{_CAST}: npu_format_cast_impl"
# The whole storage is converted, changed and converted back, so the target's offset is kept.
_WRITE_TILED_PART = [f"{_COPY}: copy_d2d_dtype", _UNTILE, f"{_CAST}: format_cast_impl_out_npu"]
_ACLOP_ZERO = f"{_ACLOP}/ZerosLikeKernelNpu.cpp: zero_"
# An aclop operator works on a dense copy of any view, which is then copied back.
_STAGE = [f"{_UTILS}: format_contiguous", f"{_UTILS}: format_fresh_view"]
_GATHER = [
    f"{_COMMON}/TensorFactories.cpp: clone",
    "torch_npu/csrc/framework/contiguous/slice_opt.cpp: slice_to_contiguous",
    f"{_ACLOP}/AsStridedKernelNpu.cpp: npu_stride_copy_out",
]
_SCATTER = f"{_ACLOP}/ViewcopyKernelNpu.cpp: npu_view_copy"

_VIEWS = [
    # These share the storage and its format. `narrow`, indexing with slices, `expand` and
    # `view(dtype)` are torch's own code, and end in one of them or touch no device code.
    Trace(aten.as_strided.default, [_ANY], _EITHER, [f"{_COMMON}/TensorShape.cpp: as_strided"]),
    Trace(aten.view.default, [_ANY], _EITHER, [f"{_COMMON}/TensorShape.cpp: view"]),
]

_COPIES = [
    Trace(
        aten._copy_from.default,
        [_HOST, _PLAIN],
        _OFF,
        [_TO, f"{_ACLNN_COPY}: copy_h2d_baseformat_opapi"],
        broadcasts=True,
    ),
    Trace(aten._copy_from.default, [_HOST, _DENSE], _ON, [_TO, f"{_COPY}: copy_h2d_baseformat"]),
    # Not a part of it: the conversion sets the target's offset to 0.
    Trace(
        aten._copy_from.default,
        [_HOST, {Kind.TILED}],
        _EITHER,
        [f"{_COPY}: copy_h2d", f"{_CAST}: format_cast_impl_out_npu"],
    ),
    Trace(
        aten._copy_from.default,
        [_PLAIN, _HOST],
        _OFF,
        [_TO, f"{_ACLNN_COPY}: copy_d2h_baseformat_opapi"],
    ),
    # Not a narrower dtype: aclop is told the storage's number of elements with the view's dtype.
    Trace(
        aten._copy_from.default,
        [_DENSE | {Kind.STRIDED}, _HOST],
        _ON,
        [_TO, f"{_COPY}: copy_d2h_baseformat", *_GATHER],
    ),
    Trace(aten._copy_from.default, [_TILED, _HOST], _EITHER, [_TO, f"{_COPY}: copy_d2h", _UNTILE]),
    Trace(
        aten._copy_from.default,
        [_PLAIN, _PLAIN],
        _OFF,
        [f"{_ACLNN_COPY}: copy_d2d_baseformat_opapi"],
        broadcasts=True,
    ),
    Trace(aten._copy_from.default, [_DENSE, _DENSE], _ON, [f"{_COPY}: copy_d2d_dtype_baseformat"]),
    # Not from a storage of one dimension: that goes straight to an `Identity` operator, which
    # neither broadcasts nor knows that its target is a part.
    Trace(
        aten._copy_from.default,
        [{Kind.DENSE}, {Kind.TILED, Kind.TILED_PART}],
        _EITHER,
        _WRITE_TILED_PART,
    ),
]

_FILLS = [
    Trace(aten.zero_.default, [_PLAIN], _OFF, [f"{_ACLNN}/ZerosLikeKernelNpuOpApi.cpp: zero_"]),
    Trace(aten.zero_.default, [_DENSE], _ON, [_ACLOP_ZERO, *_STAGE]),
    Trace(aten.zero_.default, [{Kind.STRIDED}], _ON, [_ACLOP_ZERO, *_STAGE, *_GATHER, _SCATTER]),
    Trace(aten.zero_.default, [{Kind.TILED}], _EITHER, [_ACLOP_ZERO]),
    # Not a flat view: its dense copy would have a storage of one dimension.
    Trace(
        aten.zero_.default, [{Kind.TILED_PART}], _EITHER, [_ACLOP_ZERO, *_STAGE, *_WRITE_TILED_PART]
    ),
    Trace(
        aten.zero_.default,
        [{Kind.TILED_STRIDED}],
        _EITHER,
        [_ACLOP_ZERO, *_STAGE, *_GATHER, f"{_COPY}: copy_d2d_dtype_format", _SCATTER],
    ),
    # `torch.ones` reaches the model as a fill too.
    Trace(
        aten.fill_.Scalar,
        [_PLAIN],
        _OFF,
        [f"{_ACLNN}/FillKernelNpuOpApi.cpp: fill_", f"{_ACLNN}/OnesKernelNpuOpApi.cpp: ones"],
    ),
    Trace(
        aten.fill_.Scalar,
        [_DENSE | {Kind.STRIDED}],
        _ON,
        [f"{_ACLOP}/FillKernelNpu.cpp: fill_", f"{_ACLOP}/OnesKernelNpu.cpp: ones", *_STAGE],
    ),
    Trace(aten.fill_.Scalar, [{Kind.TILED}], _EITHER, [f"{_ACLOP}/FillKernelNpu.cpp: fill_"]),
]

_ON_LOGITS = [
    Trace(aten.lt.Scalar_out, [_PLAIN], _OFF, [f"{_ACLNN}/LtKernelNpuOpApi.cpp: lt"]),
    Trace(aten.bitwise_not.out, [_DENSE], _OFF, [f"{_GENERATED}: bitwise_not"]),
    Trace(
        aten.masked_fill_.Scalar,
        [_PLAIN, _DENSE],
        _OFF,
        [f"{_ACLNN}/MaskedFillKernelNpuOpApi.cpp: masked_fill_"],
    ),
    Trace(aten.any.out, [_DENSE], _OFF, [f"{_ACLNN}/AnyKernelNpuOpApi.cpp: any"]),
]

_IN_THE_BENCH = [
    Trace(aten.amax.out, [_PLAIN], _OFF, [f"{_GENERATED}: amax"]),
    Trace(aten.amin.out, [_PLAIN], _OFF, [f"{_GENERATED}: amin"]),
    Trace(aten.sum.IntList_out, [_DENSE], _OFF, [f"{_ACLNN}/SumKernelNpuOpApi.cpp: sum"]),
    Trace(
        aten._local_scalar_dense.default,
        [_DENSE],
        _EITHER,
        [f"{_COMMON}/LocalScalarDenseNpu.cpp: _local_scalar_dense"],
    ),
    Trace(aten.index.Tensor_out, [_DENSE], _OFF, [f"{_ACLNN}/IndexKernelNpuOpApi.cpp: index"]),
    Trace(aten.mul.out, [_DENSE, _DENSE], _OFF, [f"{_ACLNN}/MulKernelNpuOpApi.cpp: mul_"]),
    Trace(
        aten._index_put_impl_.default,
        [_DENSE, _DENSE],
        _OFF,
        [f"{_ACLNN}/IndexPutKernelNpuOpApi.cpp: _index_put_impl_"],
    ),
]

_BY_CALLER = {"kvscrub.adapters.logits": _ON_LOGITS, "kvscrub.commands.bench.": _IN_THE_BENCH}
"""Arithmetic has no place in a clear, so only these modules may use these operations."""


def why_untraced(caller, operation, args, jit_compile):
    """Describe the call if no trace covers it. Otherwise return None."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    kinds = list(map(_kind_of, tensors))
    is_copy = operation is aten._copy_from.default
    broadcasts = is_copy and tensors[0].shape != tensors[1].shape
    casts = is_copy and tensors[0].dtype != tensors[1].dtype
    if not casts and any(
        trace.operation is operation
        and jit_compile in trace.jit_compile
        and (trace.broadcasts or not broadcasts)
        and all(kind in allowed for kind, allowed in zip(kinds, trace.operands, strict=True))
        for trace in _traces_for(caller)
    ):
        return None
    operands = " and ".join(kind.value for kind in kinds)
    changes = ", which broadcasts" * broadcasts + ", which casts" * casts
    mode = "on" if jit_compile else "off"
    return f"{operation} of {operands}{changes}, with jit_compile {mode}, has not been traced"


def _traces_for(caller):
    own = (traces for prefix, traces in _BY_CALLER.items() if caller.startswith(prefix))
    return [*_VIEWS, *_COPIES, *_FILLS, *next(own, [])]


def _kind_of(tensor):
    if tensor.device.type != "npu":
        return Kind.HOST
    storage = memory.description_of(tensor)
    if storage.format == memory.ND:
        if tensor.is_contiguous():
            return Kind.DENSE_IN_FLAT_STORAGE if len(storage.shape) == 1 else Kind.DENSE
        is_narrower = tensor.itemsize < storage.dtype.itemsize
        return Kind.STRIDED_AND_NARROWER if is_narrower else Kind.STRIDED
    if tensor.dtype != storage.dtype:
        return Kind.TILED_RETYPED
    if tensor.ndim < 2:
        return Kind.TILED_FLAT
    if not tensor.is_contiguous():
        return Kind.TILED_STRIDED
    return Kind.TILED if tensor.shape == storage.shape else Kind.TILED_PART
