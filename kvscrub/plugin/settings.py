"""The plugin's settings, which come from the environment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from kvscrub.adapters.errors import InvalidValueError


class Mode(Enum):
    ALLOCATE = "allocate"
    OFF = "off"


@dataclass(frozen=True)
class Settings:
    mode: Mode
    backend: str | None = None
    vendor: Mapping[str, str] = field(default_factory=dict)
    """The value of each variable that a vendor's folder declares."""

    @classmethod
    def from_environment(cls) -> "Settings":
        mode = Mode(_read("KVSCRUB_MODE", [mode.value for mode in Mode]) or Mode.ALLOCATE)
        if mode is Mode.OFF:
            return cls(mode)
        # Here, so that `off` works even where the back ends cannot be imported.
        from kvscrub.adapters.selection import backend_names, vendors

        vendor_settings = {
            variable: _read(variable, valid) or valid[0]
            for vendor in vendors()
            for variable, valid in vendor.settings.items()
        }
        return cls(mode, _read("KVSCRUB_BACKEND", backend_names()), vendor_settings)


def _read(variable: str, valid: Sequence[str]) -> str | None:
    typed = os.environ.get(variable, "")
    value = typed.strip().lower()
    if value and value not in valid:
        raise InvalidValueError(
            f"{variable}={typed!r} is not valid; use one of {', '.join(valid)}, or leave it unset"
        )
    return value or None
