"""Recomputes a request whose output was NaN, or ends it with an error."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import cast

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import preemption
from kvscrub.plugin.compat.protocols import (
    EngineCore,
    EngineCoreOutputs,
    ModelRunnerOutput,
    Request,
    SchedulerOutput,
)
from kvscrub.plugin.engine.connector.plan import ConnectorPlan
from kvscrub.plugin.engine.free_mode import FreedBlockClearer
from kvscrub.plugin.engine.nan.blocks import (
    CachedBlocks,
    RequestScan,
    running_holders,
    scan_requests,
)
from kvscrub.plugin.engine.nan.connector import LOADED_TOKENS, ConnectorFilter
from kvscrub.plugin.engine.nan.report import Reporter, describe_origin
from kvscrub.plugin.engine.nan.steps import StepsInFlight
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.nan import NAN_ERROR, Outcome
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import Attachment
from kvscrub.plugin.settings import OnNan

MOST_RECOMPUTATIONS = 16
"""For one request's own NaNs. Without a limit, it could be recomputed for every token."""

_HIT_TOKENS: Attachment[int] = Attachment("hit_tokens")
"""Kept on a request: the tokens that were cached or loaded when it was last admitted."""
_RECOMPUTATIONS: Attachment[int] = Attachment("recomputations")

_Outputs = dict[int, EngineCoreOutputs]
_Update = Callable[[SchedulerOutput, ModelRunnerOutput], _Outputs]


@dataclass
class _Event:
    """Lasts from a request's NaN until its next token, or its end."""

    request: Request
    origin: str
    num_tokens: int
    """The request's length at the NaN."""
    hit_tokens: int
    """How many of its tokens it had not computed itself then."""
    num_nans: int = 0
    """It stays 0 for a request that only held another one's bad block."""
    suspects: CachedBlocks | None = None
    """Finite blocks that may have caused the NaN. They did if the recomputation has none."""
    until_closed: ExitStack = field(default_factory=ExitStack)

    @property
    def skips_prefix_cache(self) -> bool:
        return self.suspects is not None


class NanRecovery:
    """Hooks the scheduler, which keeps it alive. With no `clearer`, only reuse clears a block."""

    def __init__(
        self,
        engine: EngineCore,
        on_nan: OnNan,
        plan: ConnectorPlan | None,
        clearer: FreedBlockClearer | None,
    ) -> None:
        scheduler = engine.scheduler
        self._get_engine = weakref.ref(engine)
        self._requests = scheduler.requests
        self._manager = scheduler.kv_cache_manager
        self._on_nan = on_nan
        self._clearer = clearer
        self._events: dict[str, _Event] = {}
        self._in_flight = StepsInFlight()
        self._preempter = preemption.Preempter(scheduler)
        self._connector = ConnectorFilter(scheduler, plan) if plan else None
        self._reporter = Reporter()
        # In a step with no NaN, each Python call costs a small model 0.05% of its speed. So these
        # do not go through `patching.wrap`, and call nothing of kvscrub's in such a step.
        self._schedule: Callable[..., SchedulerOutput] = require(scheduler, "schedule")
        self._update: _Update = require(scheduler, "update_from_output")
        self._resumes_as_cached = preemption.may_resume_as_cached(scheduler)
        vars(scheduler).update(
            schedule=self._schedule_and_note, update_from_output=self._update_without_nans
        )

    @property
    def _engine(self) -> EngineCore:
        return cast(EngineCore, self._get_engine())

    def _schedule_and_note(self, *args: object, **kwargs: object) -> SchedulerOutput:
        step = self._schedule(*args, **kwargs)
        self._in_flight.steps.append(step)
        if step.scheduled_new_reqs or self._resumes_as_cached:
            for request_id, hit_tokens in preemption.hits_in(step):
                _HIT_TOKENS.set(self._requests[request_id], hit_tokens)
        return step

    def _update_without_nans(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> _Outputs:
        step, output, in_flight = scheduler_output, model_runner_output, self._in_flight
        while (oldest := in_flight.steps.popleft()) is not step:
            # With fault tolerance, the engine goes on after a step that gave no output.
            in_flight.to_drop.pop(id(oldest), None)
        request_ids = None
        if in_flight.to_drop or output.num_nans_in_logits or output.pooler_output:
            request_ids = in_flight.remove_nans(step, output)
        outputs = self._update(step, output)
        if request_ids or self._events:
            self._close_ended_events()
            known = (self._requests[name] for name in request_ids or () if name in self._requests)
            if with_nan := [request for request in known if not request.is_finished()]:
                self._handle_nans(with_nan, outputs)
            self._reporter.send_counts(self._engine)
        return outputs

    def _handle_nans(self, with_nan: list[Request], outputs: _Outputs) -> None:
        """Restart or end these requests, then restart the others that hold their NaN blocks."""
        steps_to_undo: dict[str, int] = {}
        scans = scan_requests(self._engine, with_nan)
        for request, scan in zip(with_nan, scans, strict=True):
            steps_to_undo[request.request_id] = 1 + self._in_flight.drop_later_outputs(request)
            self._restart_or_end(request, scan, outputs)
        # A holder has computed NaN blocks of its own, which yet other requests can hold.
        while holders := running_holders(self._engine.scheduler, scans):
            scans = scan_requests(self._engine, holders)
            for request, scan in zip(holders, scans, strict=True):
                steps_to_undo[request.request_id] = self._in_flight.drop_later_outputs(request)
                self._evict_and_preempt(self._event_of(request, scan), scan)
        call_workers(self._engine, worker_calls.undo_steps, steps_to_undo)

    def _restart_or_end(self, request: Request, scan: RequestScan, outputs: _Outputs) -> None:
        """Evict the bad blocks of a request that had a NaN, and end it or have it recomputed."""
        scheduler, failure = self._engine.scheduler, self._reason_to_end(request)
        event = self._event_of(request, scan)
        self._evict_and_preempt(event, scan)
        if failure:
            if self._connector:
                self._connector.refuse_stores(request)
            preemption.finish_with_error(scheduler, request, NAN_ERROR, outputs)
            self._close_event(event, failure)
        elif request.num_computed_tokens:
            # It waits for streamed input or a load, and cannot be preempted. It keeps its blocks,
            # so it will have a NaN again when it runs.
            del self._events[request.request_id]
        else:
            self._plan_recomputation(event, scan)

    def _plan_recomputation(self, event: _Event, scan: RequestScan) -> None:
        """Let the request hit the prefix cache again only if a block from there explains its NaN.

        Otherwise a huge finite value in such a block could be the cause, which no search finds.
        """
        request, block = event.request, scan.first_bad_block
        _RECOMPUTATIONS.set(request, _RECOMPUTATIONS.get_or(request, 0) + 1)
        event.num_nans += 1
        if event.num_nans > 1 or block is None or block.end > _HIT_TOKENS.get(request):
            event.suspects = CachedBlocks(self._manager, [one.block_id for one in scan.blocks])
            event.until_closed.enter_context(preemption.without_prefix_hits(request))

    def _reason_to_end(self, request: Request) -> Outcome | None:
        """Return the outcome with which a request that has just had a NaN ends, if it does."""
        if self._on_nan is OnNan.ABORT:
            return Outcome.ABORTED
        event = self._events.get(request.request_id)
        computed_all_itself = not _HIT_TOKENS.get(request)
        came_back = event is not None and (event.skips_prefix_cache or computed_all_itself)
        # Some pooling tasks cannot be repeated, and those never read the prefix cache.
        cannot_repeat = request.pooling_params is not None and computed_all_itself
        if came_back or cannot_repeat or _RECOMPUTATIONS.get_or(request, 0) >= MOST_RECOMPUTATIONS:
            return Outcome.FAILED
        return None

    def _evict_and_preempt(self, event: _Event, scan: RequestScan) -> None:
        """Evict the request's blocks from its first bad one on."""
        if block := scan.first_bad_block:
            from_token = block.start
        elif scan.is_complete or self._on_nan is OnNan.RECOVER:
            # The shared blocks are finite, or the recomputation will show whether they are not.
            from_token = event.hit_tokens
        else:
            from_token = 0
        self._evict(scan.bad_block_ids(from_token))
        # In one prefill, a NaN can spread back through masked attention to the tokens before it.
        # That says nothing of the copies that the connector has.
        if self._connector and not event.skips_prefix_cache:
            self._connector.refuse_loads(event.request, from_token)
        self._preempter.preempt(self._engine.scheduler, event.request)

    def _evict(self, block_ids: set[int]) -> None:
        if block_ids and self._clearer:
            self._clearer.clear_after_nan(self._engine, block_ids)
        self._manager.block_pool.evict_blocks(block_ids)

    def _event_of(self, request: Request, scan: RequestScan) -> _Event:
        """Return the request's open event, or open one."""
        if request.request_id not in self._events:
            hit_tokens = _HIT_TOKENS.get(request)
            origin = describe_origin(scan, hit_tokens, LOADED_TOKENS.get_or(request, 0))
            self._events[request.request_id] = _Event(
                request, origin, request.num_tokens, hit_tokens
            )
        return self._events[request.request_id]

    def _close_ended_events(self) -> None:
        for event in list(self._events.values()):
            request = event.request
            if request.num_tokens > event.num_tokens or preemption.has_stopped(request):
                if event.suspects:
                    # The recomputation has cached sound copies, and may have reused these blocks.
                    held = self._manager.get_block_ids(request.request_id)
                    self._evict(event.suspects.still_cached().difference(*held))
                self._close_event(event, Outcome.RECOVERED)
            elif request.is_finished():
                self._close_event(event, Outcome.CANCELLED)

    def _close_event(self, event: _Event, outcome: Outcome) -> None:
        del self._events[event.request.request_id]
        event.until_closed.close()
        self._reporter.report(event.request.request_id, event.origin, outcome)
