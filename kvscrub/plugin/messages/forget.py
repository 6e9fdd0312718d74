"""What stands for a `cache_salt` between processes, and the receipt for forgetting one."""

import hashlib
from datetime import datetime, timezone
from enum import Enum
from typing import NewType, TypedDict

Tenant = NewType("Tenant", int)
"""64 bits of a salt's SHA-256. It is sent and kept in the salt's place, so no call can log that."""

NO_TENANT = Tenant(0)


def tenant_of(cache_salt: object) -> Tenant:
    """A salt is the same tenant as its text, because vLLM does not check its type.

    An in-process engine gets the caller's own object. One in another process gets the text of a
    UUID, and the value of an enum's member.
    """
    salt = cache_salt.value if isinstance(cache_salt, Enum) else cache_salt
    if not isinstance(salt, bytes | bytearray):
        salt = (salt if isinstance(salt, str) else str(salt)).encode(errors="surrogatepass")
    digest = hashlib.sha256(salt).digest()
    return Tenant(int.from_bytes(digest[:8], "big") or 1)


def short_digest(tenant: Tenant) -> str:
    """Return the first 8 hexadecimal digits of the salt's SHA-256."""
    return f"{tenant:016x}"[:8]


class EngineReceipt(TypedDict):
    blocks: int
    bytes: int
    """Over all workers, each of which has its own share of a block."""
    offloaded_blocks: int
    """The copies that were erased in a connector's pool in host memory."""
    files: int
    aborted_requests: int
    not_reached: list[str]
    """Each place where the tenant's data may remain, besides those that kvscrub never clears."""


class EngineIdentity(TypedDict):
    engine: int
    """Its data-parallel rank."""
    host: str
    pid: int
    started_at: str
    """The engine knows of no salt from before this time."""


class TenantDataReceipt(TypedDict):
    """An engine's answer when it has dropped what it kept outside the KV cache."""

    identity: EngineIdentity
    salt_seen: bool | None
    media_keys: list[str]
    """The tenant's entries in the engine's half of the multimodal processor's cache."""
    not_reached: list[str]


class Receipt(EngineReceipt):
    """The result of `kvscrub.forget`. Programs read it, so add keys and change none."""

    salt_digest: str
    salt_seen: bool | None
    """Whether a request with this salt has reached an engine. None if it no longer knows."""
    reason: str | None
    host: str
    engines: list[EngineIdentity]
    model: str
    version: str
    vllm_version: str
    finished_at: str
    seconds: float


def timestamp() -> str:
    """Return the time in UTC, in ISO 8601."""
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def describe_unfinished(count: int) -> str:
    requests = (
        "1 request with that salt is" if count == 1 else f"{count} requests with that salt are"
    )
    return f"{requests} unfinished; wait for the end, or ask to abort"
