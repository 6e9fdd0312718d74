"""The plugin's settings, which come from the environment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from kvscrub.adapters.errors import InvalidValueError

Choice = TypeVar("Choice", bound=Enum)

ORDERED_CONNECTORS = "KVSCRUB_ORDERED_CONNECTORS"


class Mode(Enum):
    ALLOCATE = "allocate"
    FREE = "free"
    OFF = "off"


class DraftGroups(Enum):
    AUTO = "auto"
    ON = "on"
    OFF = "off"


class OnNan(Enum):
    OFF = "off"
    RECOVER = "recover"
    ABORT = "abort"


@dataclass(frozen=True)
class Settings:
    mode: Mode
    backend: str | None = None
    vendor: Mapping[str, str] = field(default_factory=dict)
    """The value of each variable in `Integration.settings`, for all vendors."""
    draft_groups: DraftGroups = DraftGroups.AUTO
    ordered_connectors: tuple[str, ...] = ()
    """The dotted class names of the KV connectors that the operator vouches for."""
    on_nan: OnNan = OnNan.OFF

    @classmethod
    def from_environment(cls) -> "Settings":
        mode = _read_choice("KVSCRUB_MODE", Mode.ALLOCATE)
        if mode is Mode.OFF:
            return cls(mode)
        # Import late, so that `off` works even where the back ends cannot be imported.
        from kvscrub.adapters.selection import backend_names
        from kvscrub.integration.selection import all_integrations

        vendor_settings = {
            variable: _read(variable, valid) or valid[0]
            for vendor in all_integrations()
            for variable, valid in vendor.settings.items()
        }
        backend = _read("KVSCRUB_BACKEND", backend_names())
        draft_groups = _read_choice("KVSCRUB_DRAFT_GROUPS", DraftGroups.AUTO)
        ordered_connectors = _read_class_names(ORDERED_CONNECTORS)
        on_nan = _read_choice("KVSCRUB_ON_NAN", OnNan.OFF)
        return cls(mode, backend, vendor_settings, draft_groups, ordered_connectors, on_nan)


def _read_class_names(variable: str) -> tuple[str, ...]:
    typed = os.environ.get(variable, "")
    names = tuple(filter(None, map(str.strip, typed.split(","))))
    for name in names:
        if "." not in name or not all(map(str.isidentifier, name.split("."))):
            raise InvalidValueError(
                f"{variable} has {name!r}, which is not valid; use dotted class names with commas "
                "between them, such as my_package.connector.MyConnector, or leave it unset"
            )
    return names


def _read_choice(variable: str, default: Choice) -> Choice:
    choices = type(default)
    return choices(_read(variable, [choice.value for choice in choices]) or default)


def _read(variable: str, valid: Sequence[str]) -> str | None:
    typed = os.environ.get(variable, "")
    value = typed.strip().lower()
    if value and value not in valid:
        raise InvalidValueError(
            f"{variable}={typed!r} is not valid; use one of {', '.join(valid)}, or leave it unset"
        )
    return value or None
