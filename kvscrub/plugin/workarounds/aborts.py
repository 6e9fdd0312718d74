"""Makes the front end finish every kind of request that its engine aborts, as a reset's does.

- Before 0.33, it takes the abort of a session of streamed input for the end of one answer. The
  caller then waits for ever, or its next input starts a session without the earlier ones.
- It goes on reading a session's input until the caller has read the abort. That input starts a
  session that nothing ends, and its output can replace the finish reason.
- It fails an assertion on the abort of a pooling request, which ends all its other requests.

This can go when the oldest supported release has none of these. 0.35 has the last two.
"""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Protocol

import torch

from kvscrub.integration.attributes import require

ABORT_ERROR = "kvscrub: the request was aborted before it had finished"
"""The `stop_reason` of an aborted pooling request, whose output has no finish reason."""


class _EngineCoreOutput(Protocol):
    request_id: str
    finish_reason: int | None
    stop_reason: int | str | None
    pooling_output: torch.Tensor | None


class _RequestOutputCollector(Protocol):
    def close(self) -> None: ...


class _RequestState(Protocol):
    detokenizer: object | None
    """None for a pooling request."""
    queue: _RequestOutputCollector | None
    streaming_input: bool


class _OutputProcessor(Protocol):
    request_states: Mapping[str, _RequestState]


class _OutputProcessorOutput(Protocol):
    reqs_to_abort: list[str]


def patch_output_processor(module: ModuleType) -> None:
    abort: int = require(module, "FinishReason.ABORT")
    require(module, "RequestOutputCollector.close")
    process_outputs: Callable[..., _OutputProcessorOutput] = require(
        module, "OutputProcessor.process_outputs"
    )

    def finish_aborted_requests(
        processor: _OutputProcessor,
        engine_core_outputs: Sequence[_EngineCoreOutput],
        *args: object,
        **kwargs: object,
    ) -> _OutputProcessorOutput:
        sessions = []
        for output in engine_core_outputs:
            if output.finish_reason != abort or output.request_id not in processor.request_states:
                continue
            state = processor.request_states[output.request_id]
            if state.streaming_input:
                _end_input(state)
                sessions.append(output.request_id)
            elif state.detokenizer is None and output.pooling_output is None:
                output.pooling_output = torch.empty(0, device="cpu")
                output.stop_reason = ABORT_ERROR
        processed = process_outputs(processor, engine_core_outputs, *args, **kwargs)
        # An input that was already on its way starts the session again in the engine.
        processed.reqs_to_abort.extend(sessions)
        return processed

    # Not `patching.wrap`, which would add two calls to every step.
    module.OutputProcessor.process_outputs = finish_aborted_requests


def _end_input(session: _RequestState) -> None:
    session.streaming_input = False
    if session.queue is not None:
        session.queue.close()
