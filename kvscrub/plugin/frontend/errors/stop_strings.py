"""Has a request's blocks checked before a stop string is reported as its end.

Only the front end sees text, so vLLM reports such an end by itself and then aborts the request in
the engine. Here the request's last output and its abort both wait for the engine's answer. The
outputs of other requests do not.
"""

import asyncio
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import NamedTuple, Protocol

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import AsyncLLM, LLMEngine
from kvscrub.plugin.frontend.client import call_all_engines, call_engine, send_engine_call
from kvscrub.plugin.frontend.errors.aborted import keep_for_next_step
from kvscrub.plugin.frontend.errors.clients import Completion
from kvscrub.plugin.frontend.polling import poller_of
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR
from kvscrub.plugin.patching import Attachment, when_imported, wrap_method


class _Output(Protocol):
    request_id: str
    finished: bool
    outputs: Sequence[Completion]


class _Queue(Protocol):
    output: _Output | Exception | None

    def put(self, output: _Output | Exception) -> None: ...
    def get_nowait(self) -> _Output | None: ...


class _Parent(Protocol):
    output_aggregator: Sequence[Completion]
    """Empty unless the caller gets all its completions in one output."""


class _State(Protocol):
    request_id: str
    external_req_id: str
    request_index: int
    parent_req: _Parent | None
    queue: _Queue


class _Processed(Protocol):
    request_outputs: list[_Output]
    reqs_to_abort: list[str]


class _Checks(ABC):
    """The checks of one `LLMEngine` or `AsyncLLM`."""

    def __init__(self) -> None:
        self.ended: dict[str, _State] = {}
        """The requests that have ended in the outputs that vLLM is processing."""

    @abstractmethod
    def hold_outputs(self, processed: _Processed) -> None:
        """Is called after vLLM has processed a step's outputs, and before a caller sees any."""

    def _to_abort(self, processed: _Processed) -> list[_State]:
        """Return the requests that have ended here, while their engine still runs them."""
        ended, self.ended = self.ended, {}
        return [ended[one] for one in processed.reqs_to_abort if one in ended]


class _Check(NamedTuple):
    state: _State
    completion: Completion
    is_sound: Future[bool]


class _SyncChecks(_Checks):
    """Gives a held output to a later step. It waits only if no other request would cause one."""

    def __init__(self, engine: LLMEngine) -> None:
        super().__init__()
        self._engine: LLMEngine = weakref.proxy(engine)
        self._open: list[_Check] = []
        self._held: list[_Output] = []

    @functools.cached_property
    def _checks_finishes(self) -> bool:
        return call_engine(self._engine, engine_calls.recent_status)[0]["verify"] == "on"

    def hold_outputs(self, processed: _Processed) -> None:
        for state in self._to_abort(processed):
            completion = _stopped_completion(state, processed.request_outputs)
            if completion and self._checks_finishes:
                processed.reqs_to_abort.remove(state.request_id)
                answer = send_engine_call(
                    self._engine, engine_calls.check_request, state.request_id
                )
                self._open.append(_Check(state, completion, answer))
        if self._open:
            self._held += processed.request_outputs
            processed.request_outputs = self._release()

    def release_after_abort(self, engine: LLMEngine) -> None:
        if self._open and (outputs := self._release()):
            keep_for_next_step(engine, outputs)

    def _release(self) -> list[_Output]:
        is_last = not self._engine.output_processor.request_states
        for check in [one for one in self._open if is_last or one.is_sound.done()]:
            if not check.is_sound.result():
                _fail(check.completion)
            require(self._engine.engine_core, "abort_requests")([check.state.request_id])
            self._open = [one for one in self._open if one is not check]
        waiting = {check.state.external_req_id for check in self._open}
        outputs = self._held
        self._held = [output for output in outputs if output.request_id in waiting]
        return [output for output in outputs if output.request_id not in waiting]


class _Gate:
    """Keeps what is put in a caller's queue until each of its completions has been checked."""

    def __init__(self, queue: _Queue) -> None:
        unread = queue.get_nowait()
        self.outputs: list[_Output | Exception] = [unread] if unread else []
        self.num_open = 0
        vars(queue)["put"] = self.outputs.append

    def open_unless_checking(self, queue: _Queue) -> bool:
        if not self.num_open:
            del vars(queue)["put"]
            for output in self.outputs:
                queue.put(output)
        return not self.num_open


class _AsyncChecks(_Checks):
    def __init__(self, llm: AsyncLLM) -> None:
        super().__init__()
        self._get_llm = weakref.ref(llm)
        self._gates: dict[_Queue, _Gate] = {}
        # The event loop holds only weak references to its tasks.
        self._tasks: set[asyncio.Task[None]] = set()

    def hold_outputs(self, processed: _Processed) -> None:
        for state in self._to_abort(processed):
            llm, queue = self._get_llm(), state.queue
            gate = self._gates.get(queue)
            completion = _stopped_completion(state, gate.outputs if gate else [queue.output])
            has_failed = isinstance(queue.output, Exception)
            if llm and completion and not has_failed and poller_of(llm).may_check_finishes:
                processed.reqs_to_abort.remove(state.request_id)
                gate = self._gates[queue] = gate or _Gate(queue)
                gate.num_open += 1
                task = asyncio.create_task(self._check(llm, state, completion, gate))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _check(
        self, llm: AsyncLLM, state: _State, completion: Completion, gate: _Gate
    ) -> None:
        try:
            # A data-parallel engine that does not have the request finds nothing wrong.
            if not all(await call_all_engines(llm, engine_calls.check_request, state.request_id)):
                _fail(completion)
        except Exception as error:
            gate.outputs.append(error)
        gate.num_open -= 1
        if gate.open_unless_checking(state.queue):
            del self._gates[state.queue]
        await require(llm.engine_core, "abort_requests_async")([state.request_id])


def _stopped_completion(
    state: _State, outputs: Sequence[_Output | Exception | None]
) -> Completion | None:
    """Return the request's last completion, if that has met a stop string."""
    completions = [
        completion
        for output in outputs
        if output
        and not isinstance(output, Exception)
        and output.request_id == state.external_req_id
        for completion in output.outputs
    ]
    completions += state.parent_req.output_aggregator if state.parent_req else []
    stopped = (one for one in completions if one and one.finish_reason == "stop")
    return next((one for one in stopped if one.index == state.request_index), None)


def _fail(completion: Completion) -> None:
    completion.finish_reason, completion.stop_reason = "error", CORRUPTION_ERROR


_CHECKS: Attachment[_Checks | None] = Attachment("stop_string_checks")
"""Kept on the output processor."""


def check_before_stop_strings() -> None:
    when_imported("vllm.v1.engine.output_processor", _patch_output_processor)
    when_imported("vllm.v1.engine.llm_engine", _patch_llm_engine)
    when_imported("vllm.v1.engine.async_llm", _patch_async_llm)


def _patch_output_processor(module: ModuleType) -> None:
    process_outputs: Callable[..., _Processed] = require(module, "OutputProcessor.process_outputs")

    def finish(
        original: Callable[[object, _State], None], processor: object, state: _State
    ) -> None:
        original(processor, state)
        if checks := _CHECKS.get_or(processor, None):
            checks.ended[state.request_id] = state

    def process_and_hold(processor: object, *args: object, **kwargs: object) -> _Processed:
        processed = process_outputs(processor, *args, **kwargs)
        if checks := _CHECKS.get_or(processor, None):
            checks.hold_outputs(processed)
        return processed

    wrap_method(module.OutputProcessor, "_finish_request", finish)
    # Not `wrap_method`, which would add two calls to every step.
    module.OutputProcessor.process_outputs = process_and_hold


def _patch_llm_engine(module: ModuleType) -> None:
    def construct(
        original: Callable[..., None], engine: LLMEngine, *args: object, **kw: object
    ) -> None:
        original(engine, *args, **kw)
        _CHECKS.set(engine.output_processor, _SyncChecks(engine))

    def abort(
        original: Callable[..., None], engine: LLMEngine, *args: object, **kw: object
    ) -> None:
        original(engine, *args, **kw)
        if isinstance(checks := _CHECKS.get_or(engine.output_processor, None), _SyncChecks):
            checks.release_after_abort(engine)

    wrap_method(module.LLMEngine, "__init__", construct)
    wrap_method(module.LLMEngine, "abort_request", abort)


def _patch_async_llm(module: ModuleType) -> None:
    def construct(
        original: Callable[..., None], llm: AsyncLLM, *args: object, **kw: object
    ) -> None:
        original(llm, *args, **kw)
        _CHECKS.set(llm.output_processor, _AsyncChecks(llm))

    wrap_method(module.AsyncLLM, "__init__", construct)
