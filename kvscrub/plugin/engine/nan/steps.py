"""Keeps from the scheduler the outputs with a NaN, and those that were computed after one."""

import math
from collections import deque
from collections.abc import Callable, Sized
from typing import TypeAlias

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import preemption
from kvscrub.plugin.compat.protocols import (
    EngineCoreOutputs,
    ModelRunnerOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.engine.nan.prefills import PrefillSearches
from kvscrub.plugin.patching import Attachment

HIT_TOKENS: Attachment[int] = Attachment("hit_tokens")
"""Kept on a request: the tokens that were cached or loaded when it was last admitted."""

OutputsByClient: TypeAlias = dict[int, EngineCoreOutputs]


class StepFilter:
    """Calls `after_step(requests_with_nan, steps, outputs)` after the scheduler's update.

    It does so for a step with a new NaN, and for every step while `open_events` is not empty.
    `steps` has that step, and those still in flight.

    In a step that only decodes it makes no Python call, since each one shows in a small model's
    speed. For the same reason the hooks do not go through `patching.wrap`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        searches: PrefillSearches,
        after_step: Callable[[list[Request], list[SchedulerOutput], OutputsByClient], None],
        open_events: Sized,
    ) -> None:
        self._searches = searches
        self._after_step = after_step
        self._open_events = open_events
        self._requests = scheduler.requests
        self._may_resume_as_cached = preemption.may_resume_as_cached(scheduler)
        self._in_flight: deque[SchedulerOutput] = deque()
        self._to_drop: dict[int, set[str]] = {}
        """By the `id` of a step in flight, the requests whose part of its output is dropped."""
        self._schedule: Callable[..., SchedulerOutput] = require(scheduler, "schedule")
        self._update: Callable[[SchedulerOutput, ModelRunnerOutput], OutputsByClient] = require(
            scheduler, "update_from_output"
        )
        vars(scheduler).update(
            schedule=self._schedule_and_note, update_from_output=self._update_without_nans
        )

    def drop_later_outputs(self, request: Request) -> int:
        """Have the request's outputs dropped when they arrive. Return how many more that drops."""
        count, request_id = 0, request.request_id
        for step in self._in_flight:
            if request_id in step.num_scheduled_tokens:
                to_drop = self._to_drop.setdefault(id(step), set())
                count += request_id not in to_drop
                to_drop.add(request_id)
        return count

    def _schedule_and_note(self, *args: object, **kwargs: object) -> SchedulerOutput:
        searches = self._searches
        if searches.by_step:
            searches.queue_planned()
        step = self._schedule(*args, **kwargs)
        self._in_flight.append(step)
        if step.scheduled_new_reqs or self._may_resume_as_cached:
            for request_id, hit_tokens in preemption.hits_in(step):
                HIT_TOKENS.set(self._requests[request_id], hit_tokens)
                searches.prefilling.add(request_id)
        if searches.prefilling:
            searches.plan(step)
        return step

    def _update_without_nans(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> OutputsByClient:
        step, output, with_nan = scheduler_output, model_runner_output, []
        searches = self._searches.by_step
        if self._in_flight and self._in_flight[0] is step:
            self._in_flight.popleft()
        else:
            self._skip_failed_steps(step)
        if searches or self._to_drop or output.num_nans_in_logits or output.pooler_output:
            with_nan = self._remove_nans(step, output)
        outputs = self._update(step, output)
        if with_nan or self._open_events:
            known = (self._requests[name] for name in with_nan if name in self._requests)
            unfinished = [request for request in known if not request.is_finished()]
            self._after_step(unfinished, [step, *self._in_flight], outputs)
        return outputs

    def _skip_failed_steps(self, step: SchedulerOutput) -> None:
        """With fault tolerance, steps can give no output, and an output can have no real step."""
        if any(one is step for one in self._in_flight):
            while (failed := self._in_flight.popleft()) is not step:
                self._to_drop.pop(id(failed), None)
                self._searches.by_step.pop(id(failed), None)

    def _remove_nans(self, step: SchedulerOutput, output: ModelRunnerOutput) -> list[str]:
        """Remove the tokens with or after a NaN. Return the requests whose NaN is new."""
        to_drop = self._to_drop.pop(id(step), set())
        flagged = (self._searches.finish(step) | _requests_with_nan(output)) - to_drop
        # In the output's order, which is the same on every rank.
        with_new_nan = [name for name in output.req_ids if name in flagged] if flagged else []
        for request_id in (*to_drop, *with_new_nan):
            preemption.drop_output(output, request_id)
            (output.num_nans_in_logits or {}).pop(request_id, None)
        return with_new_nan


def _requests_with_nan(output: ModelRunnerOutput) -> set[str]:
    """The workers have checked the logits. Pooled outputs are on the host, so check them here."""
    flagged = {name for name, count in (output.num_nans_in_logits or {}).items() if count}
    for request_id, pooled in zip(output.req_ids, output.pooler_output or (), strict=False):
        # The maximum of a tensor that has a NaN is NaN.
        if pooled is not None and pooled.numel() and not pooled.max().item() < math.inf:
            flagged.add(request_id)
    return flagged
