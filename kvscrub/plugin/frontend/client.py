"""Making kvscrub's calls to the engine cores behind an `LLM` or an `AsyncLLM`."""

import asyncio
import inspect
from typing import ParamSpec, TypeVar, cast

from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import AsyncLLM, LLMEngine
from kvscrub.plugin.messages.rpc import EngineCall, WorkerCall
from kvscrub.plugin.registration import NOT_LOADED, is_registered

P = ParamSpec("P")
R = TypeVar("R")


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
        raise InvalidValueError(f"kvscrub cannot {action} the cache: {reason}")


def call_engine(llm: LLMEngine, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call the engine core, whether it is in another process or in this one."""
    if call_utility := probes.CALL_UTILITY.read(llm.engine_core):
        return cast(R, call_utility(call.method, *args))
    return cast(R, require(llm.engine_core, f"engine_core.{call.method}")(*args))


async def call_all_engines(
    llm: AsyncLLM, call: EngineCall[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> list[R]:
    """Call all data-parallel engines at the same time, because they pause and resume together."""
    return cast("list[R]", await _call_utility_everywhere(llm, call.method, *args))


async def call_first_engine(llm: AsyncLLM, call: EngineCall[[], R]) -> R:
    client = llm.engine_core
    return cast(R, await client._call_utility_async(call.method, engine=client.core_engines[0]))


async def call_workers_of_all_engines(llm: AsyncLLM, call: WorkerCall[[], R]) -> list[list[R]]:
    return cast("list[list[R]]", await _call_utility_everywhere(llm, "collective_rpc", call.method))


async def _call_utility_everywhere(llm: AsyncLLM, method: str, *args: object) -> list[object]:
    """Use the client's private method, because its public ones return only the first answer."""
    client = llm.engine_core
    return await asyncio.gather(
        *(client._call_utility_async(method, *args, engine=one) for one in client.core_engines)
    )


def _is_async(llm: object) -> bool:
    if isinstance(llm, type) or not probes.COLLECTIVE_RPC.exists_on(llm):
        raise InvalidTypeError(f"expected a vLLM LLM or AsyncLLM, not {type(llm).__name__}")
    return inspect.iscoroutinefunction(probes.COLLECTIVE_RPC.read(llm))
