# mypy: disable-error-code="empty-body"
"""The calls that the front end makes to an engine core.

A call that can be refused returns the reason as a string. It does not raise, because an exception
loses its type on the way to the caller.
"""

from kvscrub.plugin.messages.audit import Audit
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
def acquire_lock() -> None:
    """Wait for the lock that API servers share while they pause or resume the engines."""


@EngineCall
def release_lock() -> None:
    """Pass the lock to the next caller that waits for it."""


@EngineCall
def pause(caller_id: str, /) -> None:
    """Pause the scheduler for this caller, and answer once the steps in flight have ended."""


@EngineCall
def resume(caller_id: str, /) -> None:
    """End this caller's pause. The scheduler resumes when no other caller needs it paused."""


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
def audit() -> list[Audit] | str:
    """Return an audit for each worker, or why the cache cannot be read."""
