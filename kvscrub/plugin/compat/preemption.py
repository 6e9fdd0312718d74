"""Dropping a request's output, preempting it and ending it, from outside the scheduler's loop."""

import time
from contextlib import AbstractContextManager

import torch

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.engine import call_before_connector_metadata
from kvscrub.plugin.compat.protocols import (
    EngineCoreOutputs,
    ModelRunnerOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.patching import call_after, replaced


def drop_output(output: ModelRunnerOutput, request_id: str) -> None:
    """Make a request's part of a step's output look like that of an unfinished prefill."""
    index = output.req_ids.index(request_id)
    if output.sampled_token_ids:
        output.sampled_token_ids[index] = []
    if output.pooler_output:
        output.pooler_output[index] = None
    output.prompt_logprobs_dict.pop(request_id, None)
    (probes.PROMPT_TOKEN_ID_LOGPROBS.read(output) or {}).pop(request_id, None)


def has_stopped(request: Request) -> bool:
    """Whether it has finished as it should. A pooling request does so without adding a token."""
    from vllm.v1.request import RequestStatus

    return bool(request.status == RequestStatus.FINISHED_STOPPED)


def may_resume_as_cached(scheduler: Scheduler) -> bool:
    """Whether a step can resume a request without listing it as new, as it does for V1."""
    return probes.LAST_STEPS_REQUESTS.exists_on(scheduler)


def hits_in(step: SchedulerOutput) -> list[tuple[str, int]]:
    """For each request that the step admits or resumes, give its cached or loaded tokens."""
    hits = [(new.req_id, new.num_computed_tokens) for new in step.scheduled_new_reqs]
    cached = step.scheduled_cached_reqs
    for request_id in probes.RESUMED_REQUESTS.read(cached) or ():
        hits.append((request_id, cached.num_computed_tokens[cached.req_ids.index(request_id)]))
    return hits


def without_prefix_hits(request: Request) -> AbstractContextManager[None]:
    if probes.PREFIX_HIT_LIMIT.exists_on(request):
        return replaced(request, probes.PREFIX_HIT_LIMIT.name, 0)
    require(request, probes.SKIP_PREFIX_CACHE.name)
    return replaced(request, probes.SKIP_PREFIX_CACHE.name, True)


class Preempter:
    """Preempts requests between steps. The caller must drop their outputs that are in flight."""

    def __init__(self, scheduler: Scheduler) -> None:
        require(scheduler, "_preempt_request")
        self._unannounced: set[str] = set()
        # Before 0.25, a step lists only the requests that were preempted while it was scheduled.
        self._must_announce = not probes.PREEMPTED_BETWEEN_STEPS.exists_on(scheduler)
        if self._must_announce and (connector := scheduler.get_kv_connector()) is not None:
            call_before_connector_metadata(connector, self._announce)
        elif self._must_announce:
            call_after(scheduler, "schedule", self._announce)

    def preempt(self, scheduler: Scheduler, request: Request) -> None:
        """Preempt the request if it is running. In any case, stop expecting its outputs."""
        if request in scheduler.running:
            scheduler.running.remove(request)
            require(scheduler, "_preempt_request")(request, time.monotonic())
            if self._must_announce:
                self._unannounced.add(request.request_id)
        request.num_output_placeholders = 0
        # This makes the scheduler ignore the drafts that follow a dropped token.
        request.is_prefill_chunk = True
        if probes.TOKENS_TO_DISCARD.exists_on(request):
            setattr(request, probes.TOKENS_TO_DISCARD.name, 0)
        # This makes it send the V1 runner the request's tokens again.
        (probes.LAST_STEPS_REQUESTS.read(scheduler) or set()).discard(request.request_id)

    def _announce(self, scheduler_output: SchedulerOutput) -> None:
        if self._unannounced:
            scheduler_output.preempted_req_ids = self._unannounced.union(
                scheduler_output.preempted_req_ids or ()
            )
            self._unannounced.clear()


def finish_with_error(
    scheduler: Scheduler, request: Request, reason: str, outputs: dict[int, EngineCoreOutputs]
) -> None:
    """End the request, and add its last output to `outputs`, which has a step's for each client."""
    from vllm.v1 import engine
    from vllm.v1.request import RequestStatus

    scheduler.finish_requests([request.request_id], RequestStatus.FINISHED_ERROR)
    last_output = engine.EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        # Without one, the front end takes a pooling request for a generating one, and stops.
        pooling_output=None if request.pooling_params is None else torch.empty(0, device="cpu"),
        finish_reason=engine.FinishReason.ERROR,
        stop_reason=reason,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
    of_client = outputs.setdefault(request.client_index, engine.EngineCoreOutputs())
    of_client.outputs.append(last_output)
    if (packed := probes.PACKED_LOGPROBS.read(of_client)) is not None:
        # The front end looks up each output's first row by its index. This output has no rows.
        packed.cu_num_generated_tokens.append(len(packed.logprobs))
