"""Undoes, in the V1 model runner, the steps whose outputs the engine has dropped.

V1 keeps a preempted request's state, and expects that all its outputs were delivered. V2 builds
that state anew when the request resumes, and its seeds depend only on a token's position.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import torch

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import SchedulerOutput


class _CachedRequestState(Protocol):
    generator: torch.Generator | None
    output_token_ids: list[int]


class V1Rewinder:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner: Any = runner
        self._requests: Mapping[str, _CachedRequestState] = require(runner, "requests")
        require(runner, "input_batch.generators")
        require(runner, "num_prompt_logprobs")
        most_steps_in_flight = runner.parallel_config.pipeline_parallel_size + 1
        self._generator_states: defaultdict[str, deque[torch.Tensor]] = defaultdict(
            partial(deque, maxlen=most_steps_in_flight)
        )
        """For each seeded request, its generator's state before each of its last steps."""
        self._steps_to_undo: dict[str, int] = {}

    def undo_on_resume(self, steps_by_request: Mapping[str, int]) -> None:
        """When a request resumes, restore its tokens and its seeded generator to so many steps ago.

        Not now, because the last of those steps may have yet to sample.
        """
        self._steps_to_undo.update(steps_by_request)

    def save_generators(self) -> None:
        batch = self._runner.input_batch
        for index, generator in batch.generators.items():
            self._generator_states[batch.req_ids[index]].append(generator.get_state())

    def rewind_resumed(self, scheduler_output: SchedulerOutput) -> None:
        for request_id in scheduler_output.finished_req_ids:
            self._generator_states.pop(request_id, None)
            self._steps_to_undo.pop(request_id, None)
        if self._steps_to_undo:
            cached = scheduler_output.scheduled_cached_reqs
            for request_id, num_tokens in zip(
                cached.req_ids, cached.num_output_tokens, strict=True
            ):
                steps = self._steps_to_undo.pop(request_id, 0)
                if steps and request_id in require(cached, probes.RESUMED_REQUESTS.name):
                    self._rewind(request_id, steps, num_tokens)

    def _rewind(self, request_id: str, steps: int, num_output_tokens: int) -> None:
        request = self._requests[request_id]
        del request.output_token_ids[num_output_tokens:]
        # Under Ray's compiled graphs, only the last pipeline stage samples and saves states.
        if request.generator is not None and request_id in self._generator_states:
            request.generator.set_state(self._generator_states.pop(request_id)[-steps])
        # The runner forgets that a request wants prompt log-probabilities once it has sent them.
        wanted: int | None = require(request, "sampling_params.prompt_logprobs")
        if wanted is not None and not num_output_tokens:
            vocabulary = self._runner.input_batch.vocab_size
            self._runner.num_prompt_logprobs[request_id] = vocabulary if wanted == -1 else wanted
