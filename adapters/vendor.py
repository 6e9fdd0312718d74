"""What a vendor's folder tells the selection about its back ends."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvscrub.adapters import non_finite
from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.logits import LogitsGuard
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.zeroer import KVBlockZeroer


@dataclass(frozen=True)
class Backend:
    name: str
    unavailable_reason: Callable[[torch.device], str | None]
    """Why the back end cannot serve a device, or None if it can."""
    load: Callable[[], Callable[[str, Layout], KVBlockZeroer]]
    """Imports the zeroer's class, and with it the vendor's libraries."""
    plan_stale_clear: Callable[[Layout], Callable[[StaleRows], None] | None] = lambda layout: None
    """For a back end that can read the mask on the device. The result must hold no tensor."""
    find_non_finite: Callable[[ResolvedView, IdArray], IdArray] = non_finite.find_non_finite
    """Returns those of the sorted ids in which a view of floats holds a NaN or an infinity."""
    load_logits_guard: Callable[[], type[LogitsGuard]] = lambda: LogitsGuard


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str


@dataclass(frozen=True)
class Vendor:
    """The `VENDOR` of a folder's `vendor` module, which imports no vendor library itself."""

    backends: tuple[Backend, ...]
    """One named `torch` replaces the common one on this vendor's devices."""
    choose: Callable[[torch.device], Choice]
    """The default for one of the vendor's devices. May raise `UnsupportedDeviceError`."""
