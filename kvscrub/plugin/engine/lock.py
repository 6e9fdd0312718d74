"""The lock that API servers share while they pause or resume the engines.

An idle engine core has no timer. So callers ask again and again, and one that has asked for long
enough declares the lock expired.
"""

from dataclasses import dataclass

from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.patching import Attachment


@dataclass
class _Lock:
    caller_id: str
    has_expired: bool = False


_LOCK: Attachment[_Lock | None] = Attachment("lock")


def acquire_lock(engine: EngineCore, caller_id: str) -> str:
    lock = _LOCK.get_or(engine, None) or _Lock(caller_id)
    _LOCK.set(engine, lock)
    return lock.caller_id


def expire_lock(engine: EngineCore, caller_id: str) -> bool:
    if lock := _lock_of(engine, caller_id):
        lock.has_expired = True
    return lock is not None


def release_lock(engine: EngineCore, caller_id: str) -> bool:
    if lock := _lock_of(engine, caller_id):
        _LOCK.set(engine, None)
    return lock is not None and not lock.has_expired


def _lock_of(engine: EngineCore, caller_id: str) -> _Lock | None:
    lock = _LOCK.get_or(engine, None)
    return lock if lock and lock.caller_id == caller_id else None
