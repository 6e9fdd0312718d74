"""Dropping a request's output, preempting it and ending it, from outside the scheduler's loop."""

import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import (
    ModelRunnerOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.patching import replaced


def drop_outputs(output: ModelRunnerOutput, request_ids: Collection[str]) -> None:
    """Make these requests' parts of a step's output look like those of unfinished prefills."""
    for index, request_id in enumerate(output.req_ids if request_ids else ()):
        if request_id not in request_ids:
            continue
        if output.sampled_token_ids:
            output.sampled_token_ids[index] = []
        if output.pooler_output:
            output.pooler_output[index] = None
        output.prompt_logprobs_dict.pop(request_id, None)
        (output.num_nans_in_logits or {}).pop(request_id, None)
        (probes.PROMPT_TOKEN_ID_LOGPROBS.read(output) or {}).pop(request_id, None)


def has_stopped(request: Request) -> bool:
    """Whether it has finished as it should. A pooling request does so without adding a token."""
    from vllm.v1.request import RequestStatus

    return bool(request.status == RequestStatus.FINISHED_STOPPED)


def was_cut_short(request: Request) -> bool:
    from vllm.v1.request import RequestStatus

    return request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


def may_resume_as_cached(scheduler: Scheduler) -> bool:
    """Whether a step can resume a request without listing it as new, as it does for V1."""
    return probes.LAST_STEPS_REQUESTS.exists_on(scheduler)


class Admission(NamedTuple):
    request: Request
    hit_tokens: int
    """The tokens that are cached or loaded."""
    block_ids: Sequence[list[int]]


def admissions_in(step: SchedulerOutput, scheduler: Scheduler) -> list[Admission]:
    """Return the requests that the step, which has just been scheduled, admits or resumes."""
    requests, cached = scheduler.requests, step.scheduled_cached_reqs
    admissions = [
        Admission(requests[new.req_id], new.num_computed_tokens, new.block_ids)
        for new in step.scheduled_new_reqs
    ]
    if resumed := probes.RESUMED_REQUESTS.read(cached):
        rows = zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
        admissions += [
            Admission(requests[name], hit, ids or ()) for name, hit, ids in rows if name in resumed
        ]
    return admissions


def without_prefix_hits(request: Request) -> AbstractContextManager[None]:
    if probes.PREFIX_HIT_LIMIT.exists_on(request):
        return replaced(request, probes.PREFIX_HIT_LIMIT.name, 0)
    require(request, probes.SKIP_PREFIX_CACHE.name)
    return replaced(request, probes.SKIP_PREFIX_CACHE.name, True)


class Preempter:
    """Preempts requests between steps. The caller must drop their outputs that are in flight."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.unannounced: set[str] = set()
        """Before 0.25, a step lists only the requests preempted while it was scheduled."""

    def preempt(self, requests: Sequence[Request]) -> None:
        """Preempt those of the requests that run. For all of them, stop expecting their outputs."""
        scheduler = self._scheduler
        running = set(scheduler.running).intersection(requests)
        scheduler.running[:] = [one for one in scheduler.running if one not in running]
        for request in requests:
            if request in running:
                require(scheduler, "_preempt_request")(request, time.monotonic())
                if not probes.PREEMPTED_BETWEEN_STEPS.exists_on(scheduler):
                    self.unannounced.add(request.request_id)
            request.num_output_placeholders = 0
            # This makes the scheduler ignore the drafts that follow a dropped token.
            request.is_prefill_chunk = True
            if probes.TOKENS_TO_DISCARD.exists_on(request):
                setattr(request, probes.TOKENS_TO_DISCARD.name, 0)
            # This makes it send the V1 runner the request's tokens again.
            (probes.LAST_STEPS_REQUESTS.read(scheduler) or set()).discard(request.request_id)

    def announce(self, step: SchedulerOutput) -> None:
        """Call this for each step, before a KV connector sees it."""
        if self.unannounced:
            step.preempted_req_ids = self.unannounced.union(step.preempted_req_ids or ())
            self.unannounced.clear()


def end_with_error(scheduler: Scheduler, requests: Collection[Request]) -> None:
    from vllm.v1.request import RequestStatus

    scheduler.finish_requests([one.request_id for one in requests], RequestStatus.FINISHED_ERROR)
