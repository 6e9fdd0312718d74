"""The device's behaviour: what it accepts, when it runs it, and what it costs."""

import os
import sys
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_map

from tests.ascend.npu_model import memory
from tests.ascend.npu_model.traced import why_untraced

aten = torch.ops.aten

STREAM_HANDLE = 0x5EED
SOC_CODES = {"310P": 202, "A2": 222}

_METADATA_OPERATIONS = {
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
}
_DTYPES_OF_310P = {
    *(torch.float16, torch.float32, torch.bool),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
}
# Copied out, zeroed, and written back, each time through the whole storage.
_CONVERSIONS_PER_PARTIAL_WRITE = 3


class Refused(BaseException):
    """A breach of the device's rules. No `except Exception` in the product can hide it."""


class Device:
    """Writes wait in a queue, as in torch_npu, until something drains it."""

    def __init__(self, soc):
        self.soc = soc
        self.calls = Counter()
        self._queue = deque()
        self.second_stream = []
        """Work that runs only when something waits for an event."""
        self.initialised_by = None
        """The id of the process that has initialised the NPU."""
        self.reset()

    def reset(self):
        self.drain()
        self.capturing = False
        self.stream_handle = STREAM_HANDLE
        self.has_late_memsets = False
        """Whether memsets and copies run only when something waits for an event, as if busy."""
        self.faults = {}
        """A `Fault` for each function of the runtime that should have one."""
        self.missing_operations = set()
        """torch operations for which CANN should have no operator."""
        self.jit_compile = self.soc == "310P"
        self._compiled = set()

    @contextmanager
    def counting(self):
        """Yields a counter that, after the block, holds the calls made inside it."""
        before, made = self.calls.copy(), Counter()
        yield made
        made.update(self.calls - before)

    @property
    def saturates(self):
        """Whether operators turn NaN into 0, and infinity into the largest finite value.

        See `IsSupportInfNan` in torch_npu/csrc/core/npu/NpuVariables.cpp.
        """
        return self.soc == "310P" or os.environ.get("INF_NAN_MODE_FORCE_DISABLE") == "1"

    def initialise(self):
        """See `_lazy_init` and `_after_fork` in torch_npu/npu/__init__.py."""
        if self.initialised_by not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize NPU in forked subprocess")
        self.initialised_by = os.getpid()

    def allocate(self, *args, **kwargs):
        self.initialise()
        self.calls["device allocation"] += 1
        return memory.allocate(*args, **kwargs)

    def submit(self, kind, work):
        self.calls[kind] += 1
        self._queue.append(work)

    def drain(self):
        with torch.inference_mode():
            while self._queue:
                self._queue.popleft()()

    def wait_for_event(self):
        self._queue.extend(self.second_stream)
        self.second_stream.clear()
        self.drain()

    def discard_queue(self):
        self._queue.clear()

    def read_stream_handle(self):
        self.calls["stream read"] += 1
        self.drain()
        return self.stream_handle

    def set_compile_mode(self, jit_compile=False):
        self.jit_compile = jit_compile

    def dispatch(self, operation, *args, **kwargs):
        """Runs every torch operation that has an argument on the device."""
        if (caller := _calling_module()).startswith("kvscrub."):
            self._check(caller, operation, args)
        if operation in self.missing_operations:
            raise RuntimeError(f"CANN has no operator for {operation}")
        if operation in _METADATA_OPERATIONS:
            return operation.redispatch(_CPU, *args, **kwargs)
        if operation is aten._copy_from.default:
            return self._copy(*args)
        if operation in (aten.zero_.default, aten.fill_.Scalar):
            target = self._prepare_write(args[0])
            self._compile(operation, args[0])
            # An operator works on a dense copy of any other tensor.
            self.calls["device allocation"] += not _is_dense(args[0])
            self.submit("tensor write", partial(operation, target, *args[1:]))
            if operation is aten.fill_.Scalar and self.saturates:
                self._queue.append(lambda: target.copy_(self._saturated(target)))
            return args[0]
        if operation is aten.lt.Scalar_out:
            self.drain()
            args = self._saturated(memory.on_host(args[0])), *args[1:]
        return self._run_at_once(operation, args, kwargs)

    def _check(self, caller, operation, args):
        if reason := why_untraced(caller, operation, args, self.jit_compile):
            raise Refused(reason)
        if self.soc == "310P" and operation not in _METADATA_OPERATIONS:
            for tensor in filter(_is_on_device, args):
                if tensor.dtype not in _DTYPES_OF_310P:
                    raise Refused(f"a 310P has no {tensor.dtype}")

    def _compile(self, operation, tensor):
        """With `jit_compile` on, an operator is built for each shape, dtype and format it meets."""
        if not self.jit_compile:
            return
        if self.capturing:
            raise Refused("an operator under capture, with jit_compile on")
        npu_format = memory.description_of(tensor).format
        variant = operation, tensor.shape, tensor.is_contiguous(), tensor.dtype, npu_format
        self.calls["compilation"] += variant not in self._compiled
        self._compiled.add(variant)

    def _prepare_write(self, tensor):
        if memory.description_of(tensor).format != memory.ND:
            if self.capturing:
                raise Refused("a write to a tiled storage under capture")
            if not _is_dense(tensor):
                self.calls["conversion"] += _CONVERSIONS_PER_PARTIAL_WRITE
        return memory.on_host(tensor)

    def _copy(self, source, target, non_blocking=False):
        if _is_on_device(source) != _is_on_device(target):
            self.calls["bus byte"] += target.nbytes
        if not _is_on_device(target):
            self.drain()
            self.calls["read"] += 1
            self.calls["conversion"] += memory.description_of(source).format != memory.ND
            return target.copy_(memory.on_host(source))
        held = memory.on_host(source) if _is_on_device(source) else source
        if not non_blocking and not _is_on_device(source):
            held = held.clone()
        written = self._prepare_write(target)
        is_tiled = memory.description_of(target).format != memory.ND
        if is_tiled and not _is_on_device(source):
            # `copy_h2d` ends in `format_cast_impl_out_npu`, which sets the target's offset to 0.
            written = written.as_strided(written.shape, written.stride(), 0)
        elif is_tiled and source.is_contiguous() and len(memory.description_of(source).shape) == 1:
            # `copy_d2d_dtype` gives such a source to `Identity`, which does not broadcast.
            written = written.as_strided([source.numel()], [1]).view(source.shape)
        # Only a copy between equal runs of plain memory is sure to need no operator.
        needs_operator = not target.is_contiguous() or is_tiled or source.shape != target.shape
        saturate = self._saturated if needs_operator else lambda values: values
        self.submit("copy", lambda: written.copy_(saturate(held)))
        return target

    def _saturated(self, values):
        """CANN does not say which operators keep a NaN's bits, so assume that none does."""
        has_nans = values.dtype in (torch.float16, torch.bfloat16, torch.float32)
        return values.nan_to_num() if self.saturates and has_nans else values

    def _run_at_once(self, operation, args, kwargs):
        """For arithmetic, and for what vllm-ascend and the tests do, which is not judged."""
        self.drain()
        self.calls["other"] += 1
        originals = {}

        def to_host(value):
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if not _is_on_device(value):
                return None if isinstance(value, torch.Generator) else value
            alias = memory.on_host(value)
            originals[id(alias)] = value, alias
            return alias

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            original, _ = originals.get(id(value), (None, None))
            if original is not None and original.shape == value.shape:
                return original
            placed = self.allocate(value.shape, dtype=value.dtype)
            memory.on_host(placed).copy_(value)
            return placed if original is None else original.set_(placed)

        return tree_map(to_device, operation(*tree_map(to_host, args), **tree_map(to_host, kwargs)))


_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _is_dense(tensor):
    """Whether it is one run of bytes. No part of a tiled storage counts as that."""
    description = memory.description_of(tensor)
    is_part_of_tiles = description.format != memory.ND and tensor.shape != description.shape
    return tensor.is_contiguous() and not is_part_of_tiles


def _calling_module():
    frame = sys._getframe()
    while frame.f_globals["__name__"].startswith(("torch.", __package__)):
        frame = frame.f_back
    return frame.f_globals["__name__"]
