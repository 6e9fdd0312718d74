"""The plugin's settings, which come from the environment."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from kvscrub.adapters.errors import InvalidValueError


class Mode(Enum):
    ALLOCATE = "allocate"
    OFF = "off"


@dataclass(frozen=True)
class Settings:
    mode: Mode
    backend: str | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        mode = Mode(_read("KVSCRUB_MODE", [mode.value for mode in Mode]) or Mode.ALLOCATE)
        if mode is Mode.OFF:
            return cls(mode)
        # Here, so that `off` works even where the back ends cannot be imported.
        from kvscrub.adapters.selection import backend_names

        return cls(mode, _read("KVSCRUB_BACKEND", backend_names()))


def _read(variable: str, valid: Sequence[str]) -> str | None:
    typed = os.environ.get(variable, "")
    value = typed.strip().lower()
    if value and value not in valid:
        raise InvalidValueError(
            f"{variable}={typed!r} is not valid; use one of {', '.join(valid)}, or leave it unset"
        )
    return value or None
