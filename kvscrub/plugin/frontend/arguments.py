"""Checks of the arguments that several calls take. No error repeats a value: it may be a salt."""

from enum import Enum
from typing import TypeAlias
from uuid import UUID

from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError
from kvscrub.plugin.messages.forget import Tenant, tenant_of

Salt: TypeAlias = str | bytes | bytearray | int | UUID | Enum
MOST_REASON_CHARACTERS = 256


def check_abort(abort: object) -> None:
    if not isinstance(abort, bool):
        raise InvalidTypeError(f"abort must be True or False, not {type(abort).__name__}")


def check_reason(reason: object) -> None:
    if not isinstance(reason, str | None):
        raise InvalidTypeError(f"reason must be a string, not {type(reason).__name__}")
    if reason and len(reason) > MOST_REASON_CHARACTERS:
        raise InvalidValueError(f"reason must have at most {MOST_REASON_CHARACTERS} characters")


def checked_tenant(cache_salt: object) -> Tenant:
    # Any other value, such as a list of salts, would get a receipt for a tenant that nobody is.
    if not isinstance(cache_salt, Salt) or isinstance(cache_salt, bool):
        raise InvalidTypeError(
            "cache_salt must be a string, bytes, an integer, a UUID or an enum's member, not "
            f"{type(cache_salt).__name__}. If a request had such a salt, pass str(cache_salt)."
        )
    if not cache_salt:
        raise InvalidValueError("cache_salt must not be empty or 0, which vLLM takes for no salt")
    return tenant_of(cache_salt)
