"""The choice of back end: a function of the device and one optional name."""

from importlib import import_module

import torch

from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError
from kvscrub.adapters.layout import plan_layout
from kvscrub.adapters.torch_backend import TorchZeroer
from kvscrub.adapters.vendor import Backend, Choice, Vendor
from kvscrub.adapters.views import Caches
from kvscrub.adapters.zeroer import KVBlockZeroer

_VENDOR_MODULES_BY_DEVICE_TYPE = {
    "cuda": "kvscrub.cuda.vendor",
    "npu": "kvscrub.ascend.vendor",
}
_TORCH = Backend("torch", obstacle=lambda device: None, load=lambda: TorchZeroer)


def create_zeroer(caches: Caches, num_blocks: int, backend: str | None = None) -> KVBlockZeroer:
    """Build the zeroer for a set of caches.

    Args:
        caches: A tensor, a `CacheView`, or any nesting of lists, tuples and dicts of them, all
            on one device. `None` and empty tensors are skipped. Views may be strided, padded,
            unaligned or overlaid, as long as different ids share no byte.
        num_blocks: How many block ids there are.
        backend: A back end's name, or None to select by the tensors' device.

    Raises:
        KVScrubError: An argument is invalid, or the back end cannot serve the device.
    """
    layout = plan_layout(caches, num_blocks)
    if not layout.views:
        return TorchZeroer(_TORCH.name if backend is None else _find(backend).name, layout)
    chosen = _find(select_backend(layout.device, backend).backend)
    return chosen.load()(chosen.name, layout)


def select_backend(device: torch.device, name: str | None = None) -> Choice:
    """Choose a back end that can serve `device`, or raise. It never falls back."""
    if name is not None:
        choice = Choice(_find(name).name, "it was asked for by name")
    elif device.type in _VENDOR_MODULES_BY_DEVICE_TYPE:
        choice = _vendor(device.type).choose(device)
    else:
        choice = Choice(_TORCH.name, f"a {device.type} device takes plain tensor writes")
    if obstacle := _find(choice.backend).obstacle(device):
        raise InvalidValueError(f"the {choice.backend} back end cannot serve {device}: {obstacle}")
    return choice


def backend_names() -> list[str]:
    return [backend.name for backend in _backends()]


def _vendor(device_type: str) -> Vendor:
    vendor: Vendor = import_module(_VENDOR_MODULES_BY_DEVICE_TYPE[device_type]).VENDOR
    return vendor


def _backends() -> list[Backend]:
    vendors = map(_vendor, _VENDOR_MODULES_BY_DEVICE_TYPE)
    return [*(backend for vendor in vendors for backend in vendor.backends), _TORCH]


def _find(name: str) -> Backend:
    if not isinstance(name, str):
        raise InvalidTypeError(f"backend must be a name or None, not {name!r}")
    for backend in _backends():
        if backend.name == name.strip().lower():
            return backend
    raise InvalidValueError(
        f"there is no back end named {name!r}; choose from {', '.join(backend_names())}"
    )
