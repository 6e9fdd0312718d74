"""Making kvscrub's calls to the engine cores behind an `LLM` or an `AsyncLLM`."""

import asyncio
import inspect
import uuid
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import ParamSpec, TypeVar, cast

from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import AsyncLLM, LLMEngine
from kvscrub.plugin.messages.rpc import EngineCall
from kvscrub.plugin.registration import NOT_LOADED, is_registered

P = ParamSpec("P")
R = TypeVar("R")
_Awaited = asyncio.Future[object]
_Calling = Coroutine[_Awaited, None, object]


def as_llm_engine(llm: object, async_usage: str) -> LLMEngine:
    """Return the `LLMEngine` of an `LLM`. For an `AsyncLLM`, raise and suggest `async_usage`."""
    if _is_async(llm):
        raise InvalidTypeError(f"for an AsyncLLM, use `{async_usage}`")
    return probes.LLM_ENGINE.read(llm) or cast(LLMEngine, llm)


def as_async_llm(llm: object, sync_usage: str) -> AsyncLLM:
    """Return an `AsyncLLM` as it is. For an `LLM`, raise and suggest `sync_usage`."""
    if not _is_async(llm):
        raise InvalidTypeError(f"for an LLM, use `{sync_usage}`")
    return cast(AsyncLLM, llm)


def require_plugin(action: str) -> None:
    raise_if_refused(action, None if is_registered() else NOT_LOADED)


def raise_if_refused(action: str, *reasons: str | None) -> None:
    """Raise for the first engine that answered with a reason to refuse."""
    if reason := next(filter(None, reasons), None):
        raise InvalidValueError(f"kvscrub cannot {action}: {reason}")


def unless_refused(action: str, answers: Sequence[R | str]) -> list[R]:
    """Return the engines' answers, or raise if one of them is a reason to refuse."""
    raise_if_refused(action, *(answer for answer in answers if isinstance(answer, str)))
    return [answer for answer in answers if not isinstance(answer, str)]


def call_engine(llm: LLMEngine, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call the engine core, whether it is in another process or in this one."""
    if call_utility := probes.CALL_UTILITY.read(llm.engine_core):
        return cast(R, call_utility(call.method, *args))
    return cast(R, require(llm.engine_core, f"engine_core.{call.method}")(*args))


def send_engine_call(
    llm: LLMEngine, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> Future[R]:
    """As `call_engine`, but do not wait for an engine core that is in another process."""
    from vllm.v1.engine import EngineCoreRequestType

    client, answer = llm.engine_core, Future[R]()
    if probes.CALL_UTILITY.exists_on(client):
        # This is vLLM's `call_utility`, without its wait for the result.
        call_id = uuid.uuid4().int >> 64
        require(client, "utility_results")[call_id] = answer
        require(client, "_send_input")(
            EngineCoreRequestType.UTILITY, (0, call_id, call.method, args)
        )
    else:
        answer.set_result(call_engine(llm, call, *args, **kwargs))
    return answer


async def call_all_engines(
    llm: AsyncLLM, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> list[R]:
    """Call all data-parallel engines at the same time, because they pause and resume together."""
    engines = llm.engine_core.core_engines
    return cast("list[R]", await _call_utility(llm, engines, call.method, *args))


async def call_first_engine(
    llm: AsyncLLM, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> R:
    (answer,) = await _call_utility(llm, llm.engine_core.core_engines[:1], call.method, *args)
    return cast(R, answer)


def engines_by_rank(llm: AsyncLLM) -> dict[int, bytes]:
    """During elastic scaling one of the two lists is longer, by engines that do not serve."""
    client = llm.engine_core
    return dict(zip(client.engine_ranks_managed, client.core_engines, strict=False))


def start_engine_call(
    llm: AsyncLLM, engine: bytes, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> "asyncio.Task[R]":
    """Send a call to one engine. The task that waits for the answer does not keep `llm` alive."""
    receiver = _receiver(llm)
    ((calling, awaited),) = _send(llm, [engine], call.method, *args)
    return cast("asyncio.Task[R]", asyncio.create_task(_answer(calling, awaited, receiver)))


def send_to_all_engines(
    llm: AsyncLLM, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> None:
    """Send a call before returning, so that nothing can cancel it. Its answers are dropped."""
    _send(llm, llm.engine_core.core_engines, call.method, *args)


async def _call_utility(
    llm: AsyncLLM, engines: Sequence[bytes], method: str, *args: object
) -> list[object]:
    receiver = _receiver(llm)
    sent = _send(llm, engines, method, *args)
    return await asyncio.gather(*(_answer(calling, awaited, receiver) for calling, awaited in sent))


def _receiver(llm: AsyncLLM) -> _Awaited:
    """Return vLLM's task that receives the engines' answers."""
    require(llm.engine_core, "_ensure_output_queue_task")()
    receiver: _Awaited = require(llm.engine_core, "resources.output_queue_task")
    _raise_if_ended(receiver)
    return receiver


def _send(
    llm: AsyncLLM, engines: Sequence[bytes], method: str, *args: object
) -> list[tuple[_Calling, _Awaited]]:
    """Run vLLM's coroutine for each engine until it first waits, when it has sent its message.

    Returns each coroutine with the future that it waits for, which `_answer` takes.
    If tasks sent them, a cancellation could leave one data-parallel engine waiting for another
    that never got the call. The client's public methods return only the first engine's answer.
    """
    calls = (llm.engine_core._call_utility_async(method, *args, engine=one) for one in engines)
    return [(calling, calling.send(None)) for calling in calls]


async def _answer(calling: _Calling, awaited: _Awaited, receiver: _Awaited) -> object:
    """Run the rest of a coroutine that `_send` has started."""
    while True:
        await asyncio.wait([awaited, receiver], return_when=asyncio.FIRST_COMPLETED)
        if not awaited.done():
            _raise_if_ended(receiver)
        try:
            awaited = calling.send(None)
        except StopIteration as returned:
            return returned.value


def _raise_if_ended(receiver: _Awaited) -> None:
    """vLLM's task that receives answers ends when an engine dies, or all tasks are cancelled.

    vLLM's own calls then wait for ever.
    """
    from vllm.v1.engine.exceptions import EngineDeadError

    if receiver.done():
        raise EngineDeadError


def _is_async(llm: object) -> bool:
    if isinstance(llm, type) or not probes.COLLECTIVE_RPC.exists_on(llm):
        raise InvalidTypeError(f"expected a vLLM LLM or AsyncLLM, not {type(llm).__name__}")
    return inspect.iscoroutinefunction(probes.COLLECTIVE_RPC.read(llm))
