"""Real tensors of device type `npu`, whose bytes lie in host memory."""

import ctypes
import math
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch

ND, FRACTAL_NZ = 2, 29
UNINITIALISED = 0xFF

_MAX_FILLED_BYTES = 1 << 28
_DLPACK_EXTENSION_DEVICE = 12
_FRACTAL_ROWS, _FRACTAL_ROW_BYTES = 16, 32
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_host_storages = weakref.WeakValueDictionary()
_open_pools = []


@dataclass(frozen=True)
class Description:
    """As in torch_npu, it belongs to the storage, and so to every view of it."""

    format: int
    shape: tuple
    dtype: torch.dtype

    @property
    def is_in_logical_order(self):
        """The model keeps all bytes in logical order. Only for these does the device agree."""
        return self.format == ND or (
            self.shape[-1] == _tile_columns(self.dtype) and self.shape[-2] % _FRACTAL_ROWS == 0
        )


def allocate(shape, strides=None, dtype=None, npu_format=ND, is_torchs=True):
    dtype = dtype or torch.get_default_dtype()
    strides = strides or torch.empty(shape, device="meta").stride()
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    size = elements * dtype.itemsize if math.prod(shape) else 0
    if npu_format == FRACTAL_NZ:
        rows = _round_up(shape[-2], _FRACTAL_ROWS)
        columns = _round_up(shape[-1], _tile_columns(dtype))
        size = math.prod(shape[:-2]) * rows * columns * dtype.itemsize
    with torch.inference_mode(False):
        host = torch.empty(size or 16, dtype=torch.uint8, device="cpu")
    # Pages that are never touched take no memory.
    host[:_MAX_FILLED_BYTES] = UNINITIALISED
    storage = host.untyped_storage()
    storage.description = Description(npu_format, tuple(shape), dtype)
    _host_storages[storage.data_ptr()] = storage
    if is_torchs and _open_pools:
        _open_pools[-1].append(host)

    # DLPack is the one way from Python to put another device's label on host memory.
    capsule = torch.utils.dlpack.to_dlpack(host)
    device_type_at = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int.from_address(device_type_at).value = _DLPACK_EXTENSION_DEVICE
    return torch.from_dlpack(capsule).view(dtype).as_strided(shape, strides).data


@contextmanager
def sleep_pool():
    """Yields a function that loses the contents of all that torch allocates in the block."""
    pool = []

    def sleep_and_wake():
        for host in pool:
            host.fill_(UNINITIALISED)

    _open_pools.append(pool)
    try:
        yield sleep_and_wake
    finally:
        _open_pools.pop()


def on_host(tensor):
    """The same bytes as a CPU tensor. Reading them does not wait for queued writes."""
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(_host_storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())


def description_of(tensor):
    return _host_storage(tensor).description


def elements_in_storage(tensor):
    """In the dtype that the storage was allocated with, and with the tiles' padding."""
    return _host_storage(tensor).nbytes() // description_of(tensor).dtype.itemsize


def storage_around(address):
    for start, storage in _host_storages.items():
        if start <= address < start + storage.nbytes():
            return storage
    return None


def _host_storage(tensor):
    return _host_storages[tensor.untyped_storage().data_ptr()]


def _tile_columns(dtype):
    """As in `InferShapeNDToNZ`, a wider dtype has as many columns as float16."""
    return _FRACTAL_ROW_BYTES // min(dtype.itemsize, 2)


def _round_up(value, multiple):
    return -(-value // multiple) * multiple
