"""Keeps the outputs with a NaN from the scheduler, and has their requests recomputed or ended."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import filterfalse

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat import preemption
from kvscrub.plugin.compat.engine import waiting_with_blocks
from kvscrub.plugin.compat.outputs import OutputsByClient, add, error_output
from kvscrub.plugin.compat.protocols import (
    EngineCore,
    ModelRunnerOutput,
    Request,
    SchedulerOutput,
)
from kvscrub.plugin.engine.checksums.checker import Findings
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.recovery.blocks import Scan, running_holders
from kvscrub.plugin.engine.recovery.prefills import blocks_written, prefills_with_nan
from kvscrub.plugin.engine.recovery.report import FailureStreak, Reporter, describe_origin
from kvscrub.plugin.engine.recovery.restarts import Restarter
from kvscrub.plugin.engine.steps import Step, Steps
from kvscrub.plugin.engine.transfers.loads import LAST_LOAD
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.messages.nan import NAN_ERROR, Outcome
from kvscrub.plugin.patching import Attachment
from kvscrub.plugin.settings import OnNan

STALLED_STEPS_BEFORE_HITS, STALLED_STEPS_BEFORE_ERROR = 100, 10_000
"""An empty step takes about a millisecond. Unlike a clock, the count is the same on every rank."""

_HIT_TOKENS: Attachment[int] = Attachment("hit_tokens")
"""Kept on a request: the tokens that were cached or loaded when it was last admitted."""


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
    first_bad_end: int | None = None
    """Where its first non-finite block ended, in the last search."""
    suspects: Scan | None = None
    """Set while it is recomputed with no hit. If that gives no NaN, its old blocks caused it."""
    num_stalled_steps: int = 0
    until_closed: ExitStack = field(default_factory=ExitStack)


class NanRecovery:
    def __init__(
        self,
        engine: EngineCore,
        on_nan: OnNan,
        ledger: Ledger,
        steps: Steps,
        transfers: TransferRules,
        restarter: Restarter,
    ) -> None:
        self._engine, self._scheduler, self._on_nan = engine, engine.scheduler, on_nan
        self._ledger, self._steps, self._transfers = ledger, steps, transfers
        self._restarter = restarter
        self.open_events: dict[str, _Event] = {}
        self._reporter, self._failures = Reporter(), FailureStreak()

    def note_admitted(self, step: Step) -> None:
        for request, hit_tokens, _ in step.admissions:
            _HIT_TOKENS.set(request, hit_tokens)

    def remove_nans(
        self, step: Step, output: ModelRunnerOutput, found: Sequence[Findings]
    ) -> list[str]:
        """Remove the tokens with a NaN, and return their requests."""
        with_nan, damaged = [], [one for one in found if one.damage]
        if damaged or output.num_nans_in_logits or output.pooler_output:
            hidden = (prefills_with_nan(self._engine, findings) for findings in damaged)
            flagged = _requests_with_nan(output).union(*hidden) - step.dropped
            preemption.drop_outputs(output, flagged)
            # In the output's order, which is the same on every rank.
            with_nan = [name for name in output.req_ids if name in flagged]
        if self._failures.length and _has_answers(output):
            self._failures.length = 0
        return with_nan

    def restart_or_end(
        self, with_nan: list[str], step: Step, found: Sequence[Findings], outputs: OutputsByClient
    ) -> None:
        """Call this after the scheduler's update, if there is a new NaN or an open event."""
        self._close_ended_events()
        self._unblock_stalled(step, outputs)
        known = filter(None, map(self._scheduler.requests.get, with_nan))
        unfinished = [request for request in known if not request.is_finished()]
        # Attention may have hidden the NaN of a request that its client has aborted since. Then the
        # blocks that it computed are finite and wrong, and no later hit would find them.
        if aborted := set(with_nan).difference(request.request_id for request in unfinished):
            self._ledger.erase(blocks_written(self._engine, step, found, aborted), "nan")
        if unfinished:
            steps = [one.output for one in (step, *self._steps.in_flight)]
            self._handle_nans(unfinished, steps, outputs)
        self._reporter.send_counts(self._engine)

    def _handle_nans(
        self, with_nan: list[Request], steps: list[SchedulerOutput], outputs: OutputsByClient
    ) -> None:
        """Restart or end these requests, then restart the others that hold their bad blocks."""
        failures = {one: outcome for one in with_nan if (outcome := self._reason_to_end(one))}
        steps_to_undo = Counter(request.request_id for request in with_nan)
        scan = Scan(self._engine, with_nan, steps)
        bad_ids = self._evict_and_preempt(with_nan, scan, steps_to_undo, are_holders=False)

        self._end_with_error(failures, outputs)
        if failures:
            self._failures.extend(len(failures))
        scan.remember_hashes()
        for request in filterfalse(failures.__contains__, with_nan):
            if request.num_computed_tokens:
                # It waits for streamed input or a load, and cannot be preempted. It keeps its
                # blocks, so it will have a NaN again when it runs.
                del self.open_events[request.request_id]
            else:
                self._plan_recomputation(self.open_events[request.request_id], scan)

        # A holder has computed bad blocks of its own, which yet other requests can hold.
        while holders := running_holders(self._scheduler, bad_ids):
            scan = Scan(self._engine, holders, steps)
            bad_ids |= self._evict_and_preempt(holders, scan, steps_to_undo, are_holders=True)
        self._restarter.undo_steps(steps_to_undo)

    def _evict_and_preempt(
        self,
        requests: Sequence[Request],
        scan: Scan,
        steps_to_undo: Counter[str],
        are_holders: bool,
    ) -> set[int]:
        """Erase each request's blocks from its first bad one on, and drop its later outputs.

        Return the blocks whose other holders must restart too. Those are the non-finite ones, and
        those that were computed from them, because attention can turn a NaN into a number.
        `are_holders` says that these requests hold such a block, and had no NaN themselves.
        """
        to_erase, bad_ids = set(scan.non_finite), set(scan.non_finite)
        for request in requests:
            block, hit_tokens = scan.first_bad_block(request), _HIT_TOKENS.get(request)
            if (event := self.open_events.get(request.request_id)) is None:
                load = LAST_LOAD.get_or(request, None)
                loaded_tokens = hit_tokens - load.start if load else 0
                origin = describe_origin(scan, block, hit_tokens, loaded_tokens)
                event = _Event(request, origin, request.num_tokens, hit_tokens)
                self.open_events[request.request_id] = event
            event.first_bad_end = block.end if block else None
            if block or are_holders:
                computed_from = max(block.start if block else 0, hit_tokens)
                bad_ids.update(scan.blocks_after(request, computed_from, only_own=True))
            if block:
                from_token = block.start
            elif scan.is_complete or self._on_nan is OnNan.RECOVER:
                # The shared blocks are finite, or the recomputation will show whether they are not.
                from_token = event.hit_tokens
            else:
                from_token = 0
            to_erase.update(scan.blocks_after(request, from_token, only_own=scan.is_complete))
            # In one prefill, a NaN can spread back through masked attention to the tokens before
            # it. That says nothing of the copies that the connector has.
            if not event.suspects:
                self._transfers.refuse_loads(request, from_token)

        request_ids = [request.request_id for request in requests]
        for step in self._steps.in_flight:
            steps_to_undo.update(step.drop_outputs(request_ids))
        to_erase.discard(NULL_BLOCK)
        self._ledger.erase(to_erase, "nan")
        self._restarter.preempt(requests)
        # vLLM hashes the last recurrent state of a decode only when it frees the request's blocks.
        self._ledger.erase(to_erase, "nan")
        return bad_ids - {NULL_BLOCK}

    def _plan_recomputation(self, event: _Event, scan: Scan) -> None:
        """Let the request hit the prefix cache again only if a block from there explains its NaN.

        Otherwise a huge finite value in such a block could be the cause, which no search finds.
        """
        request, bad_end = event.request, event.first_bad_end
        self._restarter.count_recomputation(request)
        event.num_nans += 1
        if event.num_nans > 1 or bad_end is None or bad_end > _HIT_TOKENS.get(request):
            event.suspects = scan
            event.until_closed.enter_context(preemption.without_prefix_hits(request))

    def _reason_to_end(self, request: Request) -> Outcome | None:
        """Return the outcome with which a request that has just had a NaN ends, if it does."""
        if self._on_nan is OnNan.ABORT:
            return Outcome.ABORTED
        event = self.open_events.get(request.request_id)
        computed_all_itself = not _HIT_TOKENS.get(request)
        came_back = event is not None and (event.suspects is not None or computed_all_itself)
        # Some pooling tasks cannot be repeated, and those never read the prefix cache.
        cannot_repeat = request.pooling_params is not None and computed_all_itself
        if came_back or cannot_repeat or self._restarter.is_spent(request):
            return Outcome.FAILED
        return None

    def _unblock_stalled(self, step: Step, outputs: OutputsByClient) -> None:
        """Keep a recomputation that does not fit in the pool from blocking all later requests.

        vLLM admits requests in order, and never takes blocks from one that waits, such as an idle
        session of streamed input. So first let the recomputation share those blocks, then end it.
        """
        scheduler, failures = self._scheduler, {}
        is_stalled = (
            not (step.output.total_num_scheduled_tokens or scheduler.running)
            and not self._engine.is_scheduler_paused()
            and any(waiting_with_blocks(scheduler))
        )
        for event in self.open_events.values():
            event.num_stalled_steps = event.num_stalled_steps + 1 if is_stalled else 0
            if event.num_stalled_steps == STALLED_STEPS_BEFORE_HITS:
                event.until_closed.close()
            elif event.num_stalled_steps == STALLED_STEPS_BEFORE_ERROR:
                failures[event.request] = Outcome.FAILED
        self._end_with_error(failures, outputs)

    def _end_with_error(self, failures: dict[Request, Outcome], outputs: OutputsByClient) -> None:
        if not failures:
            return
        for request in failures:
            self._transfers.refuse_stores(request.request_id)
        self._restarter.end_with_error(failures)
        add(outputs, [error_output(request, NAN_ERROR) for request in failures])
        for request, outcome in failures.items():
            self._close_event(self.open_events[request.request_id], outcome)

    def _close_ended_events(self) -> None:
        for event in list(self.open_events.values()):
            request = event.request
            if request.num_tokens > event.num_tokens or preemption.has_stopped(request):
                if event.suspects:
                    # The recomputation has cached sound copies, and may have reused these blocks.
                    held = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
                    still_cached = event.suspects.still_cached(request)
                    self._ledger.erase(still_cached.difference(*held), "nan")
                self._close_event(event, Outcome.RECOVERED)
            elif request.is_finished():
                was_corrupt = request.request_id in self._restarter.failed
                self._close_event(event, Outcome.FAILED if was_corrupt else Outcome.CANCELLED)

    def _close_event(self, event: _Event, outcome: Outcome) -> None:
        del self.open_events[event.request.request_id]
        event.until_closed.close()
        self._reporter.report(event.request.request_id, event.origin, outcome)


def _has_answers(output: ModelRunnerOutput) -> bool:
    pooled = output.pooler_output or ()
    return any(output.sampled_token_ids or ()) or any(one is not None for one in pooled)


def _requests_with_nan(output: ModelRunnerOutput) -> set[str]:
    """The workers have checked the logits. Pooled outputs are on the host, so check them here."""
    flagged = {name for name, count in (output.num_nans_in_logits or {}).items() if count}
    for request_id, pooled in zip(output.req_ids, output.pooler_output or (), strict=False):
        # The maximum of a tensor that has a NaN is NaN.
        if pooled is not None and pooled.numel() and not pooled.max().item() < math.inf:
            flagged.add(request_id)
    return flagged
