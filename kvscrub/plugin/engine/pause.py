"""Keeps an engine paused for callers that overlap, such as HTTP requests and a trainer.

API servers also share a lock while they pause or resume the engines. An idle engine core has no
timer, so callers ask for it again and again, and one that has asked for long enough expires it.
"""

import time
from concurrent.futures import Future

from kvscrub.plugin.compat.engine import PendingPause, has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.steps import Steps
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.pause import Pause, holder_of
from kvscrub.plugin.messages.rpc import call_workers


class Pauses:
    """Ctrl-C can stop an in-process engine at any line, so `resume` must work from each one."""

    def __init__(self, engine: EngineCore, steps: Steps) -> None:
        self._engine, self._steps = engine, steps
        self._callers: dict[str, float] = {}
        """The callers that need the engine to stay paused, and since when."""
        self._paused_by_kvscrub = False
        """Whether kvscrub was the last to pause the engine. Only then may it resume it."""
        self._is_pausing = False
        """Whether the scheduler's next change of state is kvscrub's own pause."""
        self._pending: PendingPause | None = None
        """kvscrub's last pause that had to wait for steps to end."""
        self._lock_holder: str | None = None
        self._has_lock_expired = False

    def pause(self, caller_id: str) -> Future[None] | None:
        """Pause the scheduler. A future, if there is one, completes when no step is in flight."""
        engine = self._engine
        self._callers[caller_id] = time.monotonic()
        paused: Future[None] | None = None
        # Do not pause twice: data-parallel engines run the model while they agree on a pause.
        if not engine.is_scheduler_paused():
            self._paused_by_kvscrub = self._is_pausing = True
            if paused := engine.pause_scheduler("keep", clear_cache=False):
                self._pending = PendingPause(engine, paused)
        # A step left in flight could write to the cache after the reset. Some releases would also
        # take the recomputed request's next tokens for that step's drafts, and drop them.
        if not has_busy_loop(engine):
            self._steps.run_while(lambda: engine.batch_queue)
        return paused

    def holds_pause(self, caller_id: str) -> bool:
        return caller_id in self._callers

    def resume(self, caller_id: str) -> Future[None] | None:
        """Resume if this is the last caller, kvscrub made the pause, and the cache has memory."""
        engine = self._engine
        if caller_id not in self._callers:
            return None
        self._is_pausing = False
        if self._pending and not self._pending.done.done():
            # Data-parallel engines refuse to resume until they have agreed on the pause.
            self._pending.call_when_done(engine, lambda: self.resume(caller_id))
            return self._pending.done
        if len(self._callers) == 1 and self._paused_by_kvscrub:
            is_awake = not engine.model_executor.is_sleeping
            if is_awake and all(call_workers(engine, worker_calls.is_cache_available)):
                engine.resume_scheduler()
            else:
                self._paused_by_kvscrub = False
                logger.warning(
                    "kvscrub leaves the engine paused: it is asleep, or has lent its cache."
                )
        self._callers.pop(caller_id, None)
        return None

    def note_new_state(self) -> None:
        """kvscrub or any other caller has paused or resumed the scheduler."""
        if not self._engine.is_scheduler_paused():
            self._callers.clear()
            if self._pending:
                self._pending.stop_waiting()
        self._paused_by_kvscrub, self._is_pausing = self._is_pausing, False

    def describe(self) -> list[Pause]:
        """Return the resets and `empty_cache` blocks that hold a pause, the oldest first."""
        now = time.monotonic()
        return [
            Pause(holder=holder_of(caller_id), seconds=now - since)
            for caller_id, since in self._callers.items()
        ]

    def acquire_lock(self, caller_id: str) -> str:
        if self._lock_holder is None:
            self._lock_holder, self._has_lock_expired = caller_id, False
        return self._lock_holder

    def expire_lock(self, caller_id: str) -> bool:
        self._has_lock_expired |= self._lock_holder == caller_id
        return self._lock_holder == caller_id

    def release_lock(self, caller_id: str) -> bool:
        if self._lock_holder != caller_id:
            return False
        self._lock_holder = None
        return not self._has_lock_expired
