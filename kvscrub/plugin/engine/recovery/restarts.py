"""Preempts the requests that have computed from bad blocks, or ends them with an error."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from kvscrub.plugin.compat.preemption import Preempter, end_with_error
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.checksums.checker import Checker
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import Attachment

MOST_RECOMPUTATIONS = 16
"""For one request's own faults. Without a limit, it could be recomputed for every token."""
_MOST_FAILED = 16_384

_RECOMPUTATIONS: Attachment[int] = Attachment("recomputations")


class Restarter:
    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self.preempter = Preempter(engine.scheduler)
        self.checker: Checker | None = None
        self.failed: dict[str, None] = {}
        """The last requests that ended with an error. A front end that has found a stop string
        ignores that output, and asks."""

    def preempt(self, requests: Sequence[Request]) -> None:
        """The caller must drop their outputs that are in flight."""
        if self.checker:
            self.checker.note_restart(requests)
        self.preempter.preempt(requests)

    def end_with_error(self, requests: Collection[Request]) -> None:
        """The caller must send their last outputs."""
        end_with_error(self._engine.scheduler, requests)
        failed = self.failed
        failed |= dict.fromkeys(request.request_id for request in requests)
        for oldest in list(islice(failed, max(len(failed) - _MOST_FAILED, 0))):
            del failed[oldest]

    def undo_steps(self, steps_by_request: Mapping[str, int]) -> None:
        """Tell the workers how many of each request's last outputs were dropped."""
        call_workers(self._engine, worker_calls.undo_steps, dict(steps_by_request))

    def count_recomputation(self, request: Request) -> None:
        _RECOMPUTATIONS.set(request, _RECOMPUTATIONS.get_or(request, 0) + 1)

    def is_spent(self, request: Request) -> bool:
        """Whether the request has been recomputed as often as it may be."""
        return _RECOMPUTATIONS.get_or(request, 0) >= MOST_RECOMPUTATIONS
