"""Stops a preempted pooling request from returning some of its tokens' rows twice.

A pooler such as `token_embed`'s collects the hidden states of each chunk of a prefill. The V1
runner keeps them when the request is preempted, as by a reset, and then computes them again.

This can go when 0.34, which has no V1 runner, is the oldest supported release.
"""

from collections.abc import Mapping

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import SchedulerOutput
from kvscrub.plugin.compat.runner import is_v2, request_update_method
from kvscrub.plugin.patching import call_before


def drop_chunks_on_resume(runner: ModelRunner) -> None:
    if is_v2(runner) or not require(runner, "is_pooling_model"):
        return
    requests: Mapping[str, object] = require(runner, "requests")

    def drop_chunks(scheduler_output: SchedulerOutput) -> None:
        cached = scheduler_output.scheduled_cached_reqs
        for request_id in require(cached, probes.RESUMED_REQUESTS.name):
            if (chunks := require(requests[request_id], "pooling_states")) is not None:
                chunks.clean()

    call_before(runner, request_update_method(runner), drop_chunks)
