"""What a vendor's folder tells the selection about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from kvscrub.adapters import non_finite
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.runner import Runner
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.zeroer import KVBlockZeroer


@dataclass(frozen=True)
class Backend:
    name: str
    obstacle: Callable[[torch.device], str | None]
    """Why the back end cannot serve a device, or None if it can."""
    load: Callable[[], Callable[[str, Layout], KVBlockZeroer]]
    """Imports the zeroer's class, and with it the vendor's libraries."""
    plan_stale_clear: Callable[[Layout], Callable[[StaleRows], None] | None] = lambda layout: None
    """For a back end that can read the mask on the device. What it returns holds no tensor."""
    find_non_finite: Callable[[ResolvedView, Sequence[int]], list[int]] = non_finite.find_non_finite
    """Those of the sorted ids in which a view of floats holds a NaN or an infinity."""


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str


@dataclass(frozen=True)
class TinyHybrid:
    """The model that `kvscrub check` makes when it is given none."""

    recurrent_layer: Literal["Mamba2", "GDN"] = "Mamba2"
    engine_defaults: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Vendor:
    """The `VENDOR` of a folder's `vendor` module, which imports no vendor library itself."""

    backends: tuple[Backend, ...]
    """One named `torch` replaces the common one on this vendor's devices."""
    choose: Callable[[torch.device], Choice]
    """The default for one of the vendor's devices. May raise `UnsupportedDeviceError`."""
    settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Environment variables of the plugin, each with its values, the default first."""
    load_runner: Callable[[], type[Runner]] | None = None
    """For a vendor that replaces vLLM's model runners with its own."""
    has_own_prefix_lookup: bool = False
    """Whether it replaces vLLM's search for prefix hits with one that treats Mamba groups well."""
    tiny_hybrid: Callable[[], TinyHybrid] = TinyHybrid
