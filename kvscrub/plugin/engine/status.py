"""The engine's answers to `kvscrub.status`, and to the front end's polling for metrics."""

from concurrent.futures import Future
from time import monotonic
from typing import get_args

from kvscrub.plugin.compat.engine import can_queue_calls, has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.checksums.checker import Checker
from kvscrub.plugin.engine.checksums.scope import Verify
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.pause import Pauses
from kvscrub.plugin.engine.retention import ONLY_WHEN_CALLED
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.checksums import When
from kvscrub.plugin.messages.rpc import call_workers, start_call
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.settings import Mode, describe_period

_SECONDS_BETWEEN_IDLE_CALLS = 20
"""Only a call shows that an idle worker has frozen, and each one makes it spin for a second."""


class StatusReporter:
    def __init__(self, engine: EngineCore, ledger: Ledger, pauses: Pauses) -> None:
        self._engine, self._ledger, self._pauses = engine, ledger, pauses
        self._recent: list[WorkerStatus] = []
        self._pending: Future[list[WorkerStatus]] | None = None
        self._step_before_pending: object = None
        """The last step that was queued ahead of that call. Once it has ended, the answer is in."""
        self.is_stale = True
        """Whether the workers' status may have changed. If not, polling asks them only rarely."""
        self._last_asked = monotonic()
        self.checker: Checker | None = None
        self.about_checksums: str | None = None
        """What they cover, or why they are off."""
        self.num_unsalted_requests = 0

    def status(self) -> list[WorkerStatus]:
        workers = self._with_engine(call_workers(self._engine, worker_calls.status))
        for worker in workers:
            if worker["retention_seconds"] and not has_busy_loop(self._engine):
                worker["details"] = worker["details"] | {"retention": ONLY_WHEN_CALLED}
        return workers

    def recent_status(self) -> list[WorkerStatus]:
        """Return the workers' last answers, and ask again without waiting for a step in flight.

        The first call does wait, but a server makes it before it takes any request.
        """
        engine, in_flight = self._engine, self._engine.batch_queue or ()
        self._recent = self._recent or call_workers(engine.model_executor, worker_calls.status)
        if self._pending and not any(step is self._step_before_pending for step in in_flight):
            self._collect(self._pending)
        is_due = self.is_stale or self._is_idle_call_due()
        # Some executors refuse every call while they sleep.
        if is_due and not self._pending and not engine.model_executor.is_sleeping:
            self._last_asked = monotonic()
            self._pending = start_call(engine.model_executor, worker_calls.status)
            self._step_before_pending = in_flight[0] if in_flight else None
            self.is_stale = is_busy = bool(in_flight) or engine.scheduler.has_requests()
            if self._pending.done() or not is_busy:
                self._collect(self._pending)
        return self._with_engine(self._recent)

    def _is_idle_call_due(self) -> bool:
        # The owner of a paused engine's workers, or of another executor's, may be training in them.
        return (
            monotonic() - self._last_asked >= _SECONDS_BETWEEN_IDLE_CALLS
            and can_queue_calls(self._engine.model_executor)
            and not self._engine.is_scheduler_paused()
        )

    def _collect(self, pending: Future[list[WorkerStatus]]) -> None:
        self._pending = self._step_before_pending = None
        self._recent = pending.result()

    def _with_engine(self, workers: list[WorkerStatus]) -> list[WorkerStatus]:
        """Return copies, with what only the engine knows."""
        pauses, checker = self._pauses.describe(), self.checker
        copies: list[WorkerStatus] = [{**worker, "pauses": pauses} for worker in workers]
        count, oldest = self._ledger.count_and_oldest() if self._ledger.is_kept else (None, None)
        for worker in copies:
            worker["cached_blocks"], worker["oldest_cached_seconds"] = count, oldest
            if self._ledger.is_kept:
                worker["unsalted_requests"] = self.num_unsalted_requests
            settings = worker["settings"] = worker["settings"].copy()
            if settings["mode"] == Mode.FREE.value and not self._ledger.can_clear_early:
                settings["mode"] = Mode.ALLOCATE.value
            if self.about_checksums:
                worker["details"] = worker["details"] | {"checksums": self.about_checksums}
            if checker and checker.scope.verify is not Verify.OFF:
                worker["verify"] = settings["verify"] = checker.scope.verify.value
                settings["scrub_period"] = describe_period(checker.scope.scrub_seconds)
                worker["verified_blocks"] = {w: checker.num_verified[w] for w in get_args(When)}
                worker["corrupt_blocks"] = {w: checker.num_corrupt[w] for w in get_args(When)}
                worker["unverified_loads"] = checker.loads.num_unverified
        return copies
