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
from kvscrub.plugin.durations import format_seconds, parse_seconds
from kvscrub.plugin.environment import clean_value, read_variable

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
# An image's own label, and the obvious name to give to `kvscrub forget --salt-env`.
_NOT_FOR_SERVERS = {"KVSCRUB_VERSION", "KVSCRUB_SALT"}

_MOST_SECONDS = 365 * 24 * 3600
# YAML reads a bare `on` or `off` as a boolean, which Helm then writes as `true` or `false`.
_ON, _OFF = ("on", "1", "true", "yes"), ("off", "0", "false", "no")
_AUTO, _NONE = "auto", "none"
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
    def when_off(cls) -> "Settings":
        return cls(
            Mode.OFF,
            draft_groups=DraftGroups.OFF,
            on_nan=OnNan.OFF,
            on_update=OnUpdate.KEEP,
            verify=False,
            scrub_seconds=inf,
        )

    @classmethod
    def from_environment(cls) -> "Settings":
        mode, strict = read_mode_and_strict()
        # It overrides strict mode too, so that a rollback is a change of one variable.
        if mode is Mode.OFF:
            return cls.when_off()
        # Import late, so that `off` works even where the back ends cannot be imported.
        from kvscrub.adapters.selection import backend_names

        on_nan = _read_unless_auto(ON_NAN, [choice.value for choice in OnNan])
        verify = _read_unless_auto(VERIFY, ("on", "off"))
        retention = _read_seconds(RETENTION)
        return cls(
            mode,
            backend=_read_unless_auto(_BACKEND, backend_names()),
            vendor={name: _read(name, valid) or valid[0] for name, valid in _vendor_choices()},
            draft_groups=_read_choice(_DRAFT_GROUPS, DraftGroups.AUTO),
            ordered_connectors=_read_class_names(ORDERED_CONNECTORS),
            on_nan=OnNan(on_nan) if on_nan else OnNan.RECOVER,
            is_on_nan_set=on_nan is not None,
            on_update=_read_choice(ON_UPDATE, OnUpdate.INVALIDATE),
            strict=strict,
            retention_seconds=None if retention == inf else retention,
            verify=None if verify is None else verify == "on",
            scrub_seconds=None if _is_auto(SCRUB_PERIOD) else _read_seconds(SCRUB_PERIOD),
        )

    def describe(self, *, backend: str | None, on_nan: OnNan, verify: str) -> dict[str, str]:
        """Return every setting as text, by its variable's name in lower case without the prefix.

        The arguments are those that depend on the device and the engine.
        """
        values = {
            _MODE: self.mode.value,
            STRICT: "on" if self.strict else "off",
            _BACKEND: backend or _NONE,
            ON_NAN: on_nan.value,
            VERIFY: verify,
            SCRUB_PERIOD: describe_period(inf if verify == "off" else self.scrub_seconds),
            ON_UPDATE: self.on_update.value,
            RETENTION: describe_period(self.retention_seconds or inf),
            ORDERED_CONNECTORS: ",".join(self.ordered_connectors) or _NONE,
            _DRAFT_GROUPS: self.draft_groups.value,
            **self.vendor,
        }
        return {name.removeprefix("KVSCRUB_").lower(): value for name, value in values.items()}


def describe_period(seconds: float | None) -> str:
    if seconds is None:
        return _AUTO
    return "off" if seconds == inf else format_seconds(seconds)


def read_mode_and_strict() -> tuple[Mode, bool]:
    """The two settings that can be read while a vendor is broken."""
    return _read_choice(_MODE, Mode.ALLOCATE), _read(STRICT, ("on", "off")) == "on"


def is_switched_off() -> bool:
    """Whether the operator has turned kvscrub off, as opposed to its being missing or disabled."""
    return _read_choice(_MODE, Mode.ALLOCATE) is Mode.OFF


def read_admin_key() -> bytes:
    """Empty if it is not set. It stays out of `Settings`, which is sent to every worker."""
    return clean_admin_key(os.environ.get(ADMIN_KEY, ""))


def clean_admin_key(typed: str) -> bytes:
    """The server and its clients all call this, because only some readers of a file drop quotes.

    A word such as `null` or `false` means that there is no key. It must not open the routes.
    """
    key = clean_value(typed)
    return b"" if key.lower() in (*_OFF, _NONE) else os.fsencode(key)


def names_for_engines(with_vendors: bool) -> set[str]:
    """Return the variables that an engine reads. The admin key is the API server's alone."""
    return set(_all_names() if with_vendors else _NAMES) - {ADMIN_KEY}


def describe_misspelt_names() -> list[str]:
    """Name each variable that only looks like a setting. Omit its value, which may be a key."""
    known = _all_names()
    by_suffix = {_PREFIX.sub("", name, count=1): name for name in known}
    descriptions = []
    for name in sorted(os.environ.keys() - known - _NOT_FOR_SERVERS):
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
    value = read_variable(variable)
    if value.lower() in (*_OFF, _NONE):
        return ()
    # Helm writes a list as `[a.B c.D]`, or with `toJson` as `["a.B","c.D"]`.
    names = tuple(re.findall(r"""[^\s,"']+""", value.removeprefix("[").removesuffix("]")))
    for name in names:
        if "." not in name or not all(map(str.isidentifier, name.split("."))):
            raise InvalidValueError(
                f"{variable} has {name!r}, which is not valid; use dotted class names with commas "
                "between them, such as my_package.connector.MyConnector, or leave it unset"
            )
    return names


def _read_seconds(variable: str) -> float | None:
    """Return None if the variable is not set, and infinity if it is off."""
    if not (value := read_variable(variable).lower()):
        return None
    seconds = parse_seconds(value)
    if seconds == 0 or value in (*_OFF, _NONE):
        return inf
    if seconds is None or seconds > _MOST_SECONDS:
        raise _invalid(
            variable, "a time of up to 365 days, such as 300, 90s, 5m, 1.5h or 7d, or off"
        )
    return seconds


def _read_choice(variable: str, default: Choice) -> Choice:
    choices = type(default)
    return choices(_read(variable, [choice.value for choice in choices]) or default)


def _is_auto(variable: str) -> bool:
    return read_variable(variable).lower() == _AUTO


def _read_unless_auto(variable: str, valid: Sequence[str]) -> str | None:
    return None if _is_auto(variable) else _read(variable, [*valid, _AUTO])


def _read(variable: str, valid: Sequence[str]) -> str | None:
    if not (value := read_variable(variable).lower()):
        return None
    synonyms = next((words for words in (_ON, _OFF) if value in words), ())
    for word in (value, *synonyms):
        if word in valid:
            return word
    raise _invalid(variable, f"one of {', '.join(valid)}")


def _invalid(variable: str, advice: str) -> InvalidValueError:
    return InvalidValueError(
        f"{variable}={os.environ[variable]!r} is not valid; use {advice}, or leave it unset"
    )
