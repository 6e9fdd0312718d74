"""The plugin's settings, which come from the environment."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import inf
from typing import TypeVar

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.plugin.durations import parse_seconds

Choice = TypeVar("Choice", bound=Enum)

ADMIN_KEY = "KVSCRUB_ADMIN_KEY"
ON_NAN = "KVSCRUB_ON_NAN"
ON_UPDATE = "KVSCRUB_ON_UPDATE"
ORDERED_CONNECTORS = "KVSCRUB_ORDERED_CONNECTORS"
RETENTION = "KVSCRUB_RETENTION"
SCRUB_PERIOD = "KVSCRUB_SCRUB_PERIOD"
STRICT = "KVSCRUB_STRICT"
VERIFY = "KVSCRUB_VERIFY"
_BACKEND = "KVSCRUB_BACKEND"
_DRAFT_GROUPS = "KVSCRUB_DRAFT_GROUPS"
_MODE = "KVSCRUB_MODE"
_NAMES = (
    ADMIN_KEY,
    _BACKEND,
    _DRAFT_GROUPS,
    _MODE,
    ON_NAN,
    ON_UPDATE,
    ORDERED_CONNECTORS,
    RETENTION,
    SCRUB_PERIOD,
    STRICT,
    VERIFY,
)

_MOST_SECONDS = 365 * 24 * 3600
_ON, _OFF = ("on", "1", "true", "yes"), ("off", "0", "false", "no")
_PREFIX = re.compile(r"\s*KV[_-]?SCRUB[_-]?", re.IGNORECASE)
# Kubernetes gives every pod these for each service named kvscrub or kvscrub-something.
_KUBERNETES_SERVICE = re.compile(
    r"KVSCRUB(_\w+)?_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)"
)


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


class OnUpdate(Enum):
    INVALIDATE = "invalidate"
    KEEP = "keep"


@dataclass(frozen=True)
class Settings:
    mode: Mode
    backend: str | None = None
    vendor: Mapping[str, str] = field(default_factory=dict)
    """The value of each variable in `Integration.settings`, for all vendors."""
    draft_groups: DraftGroups = DraftGroups.AUTO
    ordered_connectors: tuple[str, ...] = ()
    """The dotted class names of the KV connectors that the operator vouches for."""
    on_nan: OnNan = OnNan.RECOVER
    is_on_nan_set: bool = False
    """Whether the user chose `on_nan`. If not, it turns itself off where it cannot work."""
    on_update: OnUpdate = OnUpdate.INVALIDATE
    """What becomes of cached blocks when the weights or an adapter change."""
    strict: bool = False
    retention_seconds: float | None = None
    verify: bool | None = None
    """None turns checksums on wherever they can work."""
    scrub_seconds: float | None = None
    """The time for one pass of the background check. It is infinite if that is off, and None if
    the check's share of the device's time decides."""

    @property
    def clears_freed_blocks(self) -> bool:
        return self.mode is Mode.FREE or self.retention_seconds is not None

    @classmethod
    def from_environment(cls) -> "Settings":
        mode, strict = read_mode_and_strict()
        if mode is Mode.OFF:
            return cls(mode, on_nan=OnNan.OFF, strict=strict, verify=False)
        # Import late, so that `off` works even where the back ends cannot be imported.
        from kvscrub.adapters.selection import backend_names

        return cls(
            mode,
            backend=_read(_BACKEND, backend_names()),
            vendor={name: _read(name, valid) or valid[0] for name, valid in _vendor_choices()},
            draft_groups=_read_choice(_DRAFT_GROUPS, DraftGroups.AUTO),
            ordered_connectors=_read_class_names(ORDERED_CONNECTORS),
            on_nan=_read_choice(ON_NAN, OnNan.RECOVER),
            is_on_nan_set=bool(os.environ.get(ON_NAN, "").strip()),
            on_update=_read_choice(ON_UPDATE, OnUpdate.INVALIDATE),
            strict=strict,
            retention_seconds=_read_seconds(RETENTION),
            verify=_read_switch(VERIFY),
            scrub_seconds=_read_seconds(SCRUB_PERIOD, can_be_off=True),
        )


def read_mode_and_strict() -> tuple[Mode, bool]:
    """The two settings that can be read while a vendor is broken."""
    return _read_choice(_MODE, Mode.ALLOCATE), bool(_read_switch(STRICT))


def read_admin_key() -> bytes:
    """Empty if it is not set. It stays out of `Settings`, which is sent to every worker."""
    return os.fsencode(os.environ.get(ADMIN_KEY, "").strip())


def names_for_engines(with_vendors: bool) -> set[str]:
    """Return the variables that an engine reads. The admin key is the API server's alone."""
    return set(_all_names() if with_vendors else _NAMES) - {ADMIN_KEY}


def describe_misspelt_names() -> list[str]:
    """Name each variable that only looks like a setting. Omit its value, which may be a key."""
    known = _all_names()
    by_suffix = {_PREFIX.sub("", name, count=1): name for name in known}
    descriptions = []
    for name in sorted(os.environ.keys() - known):
        if (prefix := _PREFIX.match(name)) and not _KUBERNETES_SERVICE.fullmatch(name):
            typed = name[prefix.end() :].upper()
            containing = [suffix for suffix in by_suffix if typed in suffix]
            (nearest,) = difflib.get_close_matches(typed, containing or by_suffix, 1, 0)
            descriptions.append(f"{name!r} is not a setting (the nearest is {by_suffix[nearest]})")
    return descriptions


def _all_names() -> list[str]:
    return [*_NAMES, *dict(_vendor_choices())]


def _vendor_choices() -> list[tuple[str, tuple[str, ...]]]:
    """Return each vendor's own variables, with their valid values."""
    from kvscrub.integration.selection import vendor_settings

    return list(vendor_settings(reserved=_NAMES).items())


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


def _read_switch(variable: str) -> bool | None:
    value = _read(variable, _ON + _OFF)
    return None if value is None else value in _ON


def _read_seconds(variable: str, can_be_off: bool = False) -> float | None:
    typed = os.environ.get(variable, "")
    if not typed.strip():
        return None
    if can_be_off and typed.strip().lower() in _OFF:
        return inf
    seconds = parse_seconds(typed)
    if seconds is None or not 0 < seconds <= _MOST_SECONDS:
        raise InvalidValueError(
            f"{variable}={typed!r} is not valid; use a time above zero and up to 365 days, such as "
            f"300, 90s, 5m, 1.5h or 7d, {'or off, ' if can_be_off else ''}or leave it unset"
        )
    return seconds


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
