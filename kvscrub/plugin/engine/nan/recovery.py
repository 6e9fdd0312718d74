"""Recomputes a request whose output was NaN, or ends it with an error."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import cast

from kvscrub.plugin.compat import preemption
from kvscrub.plugin.compat.protocols import (
    EngineCore,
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
from kvscrub.plugin.engine.nan.prefills import PrefillSearches
from kvscrub.plugin.engine.nan.report import Reporter, describe_origin
from kvscrub.plugin.engine.nan.steps import HIT_TOKENS, OutputsByClient, StepFilter
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.nan import NAN_ERROR, Outcome
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import Attachment
from kvscrub.plugin.settings import OnNan

MOST_RECOMPUTATIONS = 16
"""For one request's own NaNs. Without a limit, it could be recomputed for every token."""

_RECOMPUTATIONS: Attachment[int] = Attachment("recomputations")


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
        self._manager = scheduler.kv_cache_manager
        self._on_nan = on_nan
        self._clearer = clearer
        self._events: dict[str, _Event] = {}
        self._preempter = preemption.Preempter(scheduler)
        self._connector = ConnectorFilter(scheduler, plan) if plan else None
        self._reporter = Reporter()
        self._steps = StepFilter(
            scheduler, PrefillSearches(engine, plan), self._after_step, self._events
        )

    @property
    def _engine(self) -> EngineCore:
        return cast(EngineCore, self._get_engine())

    def _after_step(
        self, with_nan: list[Request], steps: list[SchedulerOutput], outputs: OutputsByClient
    ) -> None:
        self._close_ended_events()
        if with_nan:
            self._handle_nans(with_nan, steps, outputs)
        self._reporter.send_counts(self._engine)

    def _handle_nans(
        self, with_nan: list[Request], steps: list[SchedulerOutput], outputs: OutputsByClient
    ) -> None:
        """Restart or end these requests, then restart the others that hold their bad blocks."""
        steps_to_undo: dict[str, int] = {}
        bad_ids: set[int] = set()
        scans = scan_requests(self._engine, with_nan, steps)
        for request, scan in zip(with_nan, scans, strict=True):
            steps_to_undo[request.request_id] = 1 + self._steps.drop_later_outputs(request)
            if scan.non_finite:
                bad_ids |= scan.ids_whose_holders_must_restart(HIT_TOKENS.get(request))
            self._restart_or_end(request, scan, outputs)
        # A holder has computed bad blocks of its own, which yet other requests can hold.
        while holders := running_holders(self._engine.scheduler, bad_ids):
            scans = scan_requests(self._engine, holders, steps)
            for request, scan in zip(holders, scans, strict=True):
                steps_to_undo[request.request_id] = self._steps.drop_later_outputs(request)
                bad_ids |= scan.ids_whose_holders_must_restart(HIT_TOKENS.get(request))
                self._evict_and_preempt(self._event_of(request, scan), scan)
        call_workers(self._engine, worker_calls.undo_steps, steps_to_undo)

    def _restart_or_end(
        self, request: Request, scan: RequestScan, outputs: OutputsByClient
    ) -> None:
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
        if event.num_nans > 1 or block is None or block.end > HIT_TOKENS.get(request):
            event.suspects = CachedBlocks(self._manager, [one.block_id for one in scan.blocks])
            event.until_closed.enter_context(preemption.without_prefix_hits(request))

    def _reason_to_end(self, request: Request) -> Outcome | None:
        """Return the outcome with which a request that has just had a NaN ends, if it does."""
        if self._on_nan is OnNan.ABORT:
            return Outcome.ABORTED
        event = self._events.get(request.request_id)
        computed_all_itself = not HIT_TOKENS.get(request)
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
        bad_ids = scan.bad_block_ids(from_token)
        self._evict(bad_ids)
        # In one prefill, a NaN can spread back through masked attention to the tokens before it.
        # That says nothing of the copies that the connector has.
        if self._connector and not event.skips_prefix_cache:
            self._connector.refuse_loads(event.request, from_token)
        self._preempter.preempt(self._engine.scheduler, event.request)
        # vLLM hashes the last recurrent state of a decode only when it frees the request's blocks.
        self._manager.block_pool.evict_blocks(bad_ids)

    def _evict(self, block_ids: set[int]) -> None:
        if block_ids and self._clearer:
            self._clearer.clear_once_free(self._engine, block_ids, "nan")
        self._manager.block_pool.evict_blocks(block_ids)

    def _event_of(self, request: Request, scan: RequestScan) -> _Event:
        """Return the request's open event, or open one."""
        if request.request_id not in self._events:
            hit_tokens = HIT_TOKENS.get(request)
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
