"""What a vendor's folder tells the selection about itself."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvscrub.adapters.layout import Layout
from kvscrub.adapters.zeroer import KVBlockZeroer


@dataclass(frozen=True)
class Backend:
    name: str
    obstacle: Callable[[torch.device], str | None]
    """Why the back end cannot serve a device, or None if it can."""
    load: Callable[[], Callable[[str, Layout], KVBlockZeroer]]
    """Imports the zeroer's class, and with it the vendor's libraries."""


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str


@dataclass(frozen=True)
class Vendor:
    """The `VENDOR` of a folder's `vendor` module, which imports no vendor library itself."""

    backends: tuple[Backend, ...]
    choose: Callable[[torch.device], Choice]
    """The default for one of the vendor's devices. May raise `UnsupportedDeviceError`."""
