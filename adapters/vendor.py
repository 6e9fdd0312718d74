"""The record in which a vendor describes its devices and back ends. See `docs/vendors.md`."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch

from kvscrub.adapters import non_finite
from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError, describe
from kvscrub.adapters.layout import Layout
from kvscrub.adapters.logits import LogitsGuard
from kvscrub.adapters.stale_rows import StaleRows
from kvscrub.adapters.views import ResolvedView
from kvscrub.adapters.zeroer import KVBlockZeroer

COMMON_BACKEND = "torch"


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
    _: KW_ONLY
    own_tests: str | None = None
    """A module or package of tests, which the conformance suite adds where this back end serves."""
    reason_nans_never_arise: Callable[[], str | None] = lambda: None
    """Why the device's arithmetic gives no NaN, for commands that have no model runner to ask."""
    configure_as_in_server: Callable[[], None] = lambda: None
    """Sets the process-wide options of the vendor's library that vLLM's worker sets.

    Commands that start no worker call it, so that they run the same operators as a server.
    """

    def __post_init__(self) -> None:
        require_lower_case("a back end's name", self.name)


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """What a `kvscrub.vendors` entry point names.

    Every process loads every vendor's record, so its module must import no vendor library.
    """

    device_type: str
    """The `type` of the vendor's `torch.device`."""
    backends: tuple[Backend, ...]
    """One named `torch` replaces the common one on this vendor's devices."""
    choose: Callable[[torch.device], Choice]
    """The default for one of the vendor's devices. May raise `UnsupportedDeviceError`."""
    is_present: Callable[[], bool] | None = None
    """Whether this machine's devices of that type are the vendor's. It must initialise none."""
    overrides: tuple[str, ...] = ()
    """The names of the vendors whose `is_present` holds for this one's devices too."""
    integration: str | None = None
    """Where the vendor's `Integration` is, as `module:NAME`. Only the plugin imports it."""

    def __post_init__(self) -> None:
        # A type such as "CUDA" or "cuda:0" would match no device, which would go to another vendor.
        require_lower_case("device_type", self.device_type)
        backends = self.backends
        if not isinstance(backends, tuple) or not all(isinstance(b, Backend) for b in backends):
            raise InvalidTypeError(f"backends must be a tuple of Backend, not {describe(backends)}")
        if not isinstance(self.overrides, tuple):
            raise InvalidTypeError(f"overrides must be a tuple, not {describe(self.overrides)}")


def require_lower_case(what: str, name: object) -> None:
    """What users type is compared in lower case, with no spaces around it."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name):
        raise InvalidValueError(f"{what} must be one word in lower case, not {describe(name)}")
