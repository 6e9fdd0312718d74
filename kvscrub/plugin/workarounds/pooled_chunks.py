"""Stops a preempted pooling request from returning some of its tokens' rows twice.

A pooler such as `token_embed`'s collects the hidden states of each chunk of a prefill. The V1
runner keeps them when the request is preempted, as by a reset, and then computes them again.

This can go when 0.34, which has no V1 runner, is the oldest supported release.
"""

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import SchedulerOutput
from kvscrub.plugin.compat.runner import is_v2


def is_needed(runner: ModelRunner) -> bool:
    return not is_v2(runner) and bool(require(runner, "is_pooling_model"))


def drop_chunks_of_resumed(runner: ModelRunner, scheduler_output: SchedulerOutput) -> None:
    for request_id in require(scheduler_output.scheduled_cached_reqs, probes.RESUMED_REQUESTS.name):
        request = require(runner, "requests")[request_id]
        if (chunks := require(request, "pooling_states")) is not None:
            chunks.clean()
