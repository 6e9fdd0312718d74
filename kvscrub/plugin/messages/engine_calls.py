# mypy: disable-error-code="empty-body"
"""The calls that the front end makes to an engine core.

A call that can be refused returns the reason as a string. It does not raise, because an exception
loses its type on the way to the caller.
"""

from kvscrub.plugin.messages.audit import Audit
from kvscrub.plugin.messages.forget import EngineReceipt, Tenant, TenantDataReceipt
from kvscrub.plugin.messages.heartbeat import Heartbeat
from kvscrub.plugin.messages.reset import ResetReport
from kvscrub.plugin.messages.rpc import EngineCall
from kvscrub.plugin.messages.status import WorkerStatus


@EngineCall
def status() -> list[WorkerStatus]:
    """Return each worker's status, after the steps in flight."""


@EngineCall
def recent_status() -> list[WorkerStatus]:
    """Return each worker's last known status, without waiting for a step."""


@EngineCall
def heartbeat() -> Heartbeat:
    """Say what keeps the engine busy. The engine's input thread answers this call."""


@EngineCall
def acquire_lock(caller_id: str, /) -> str:
    """Take the lock that API servers share, if it is free. Return the caller that now has it."""


@EngineCall
def expire_lock(caller_id: str, /) -> bool:
    """Mark the lock as expired, if that caller still has it. Return whether it has."""


@EngineCall
def release_lock(caller_id: str, /) -> bool:
    """Free the lock if this caller has it. Return whether it had it, and it had not expired."""


@EngineCall
def pause(caller_id: str, /) -> None:
    """Pause the scheduler for this caller, and answer once the steps in flight have ended."""


@EngineCall
def holds_pause(caller_id: str, /) -> bool:
    """Return whether the scheduler has stayed paused since this caller paused it."""


@EngineCall
def resume(caller_id: str, /) -> None:
    """End this caller's pause, if any. The scheduler resumes when no other caller has one."""


@EngineCall
def check_can_reset(abort: bool, /) -> str | None:
    """Return why a reset would be refused now, or None. Changes nothing."""


@EngineCall
def reset_prefix_cache(abort: bool, /) -> str | None:
    """Preempt every request and drop every prefix hash, or return why that is refused."""


@EngineCall
def reset(abort: bool, /) -> ResetReport | str:
    """Do as `reset_prefix_cache`, then zero every worker's cache, or return why that is refused."""


@EngineCall
def check_can_forget(tenant: Tenant, /) -> list[str] | str:
    """Return the tenant's unfinished requests, or why it cannot be forgotten. Changes nothing."""


@EngineCall
def forget(tenant: Tenant, abort: bool, /) -> EngineReceipt | str:
    """Evict the tenant's blocks and zero them on every worker, or return why that is refused."""


@EngineCall
def drop_tenant_data(tenant: Tenant | None, /) -> TenantDataReceipt | str:
    """Drop the tenant's encoder outputs and token ids, or return why that is refused."""


@EngineCall
def drop_received_media(keys: list[str] | None, keep: list[str], /) -> None:
    """Drop these items, or all, from the engine's half of the processor's cache, except `keep`.

    The engine's input thread answers this call.
    """


@EngineCall
def announce_erasure(tenant: Tenant | None, servers: list[int], /) -> bool:
    """Answer when these API servers have dropped the tenant's data, or False if one is stuck."""


@EngineCall
def next_erasure(server: int, has_done_last: bool, /) -> Tenant | None:
    """Answer when this API server is to drop a tenant's data, or with None, everybody's."""


@EngineCall
def check_request(request_id: str, /) -> bool:
    """Compare an unfinished request's blocks with their checksums. Return False if they fail.

    The request has then ended with an error. This is for a finish that only the front end sees.
    """


@EngineCall
def audit(tenant: Tenant | None, /) -> Audit | str:
    """Return the audit of every block or of one tenant's, or why the cache cannot be read."""
