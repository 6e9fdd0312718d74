"""Calling, from an `LLM` or an `AsyncLLM`, the methods that the plugin gives vLLM's engine."""

import asyncio
import inspect
from typing import Any

from kvscrub.adapters.errors import InvalidTypeError, InvalidValueError
from kvscrub.plugin import NOT_LOADED, is_registered


def front_end_of(llm: Any, async_form: str) -> Any:
    """The `LLMEngine` of an `LLM`. `async_form` is what to tell the owner of an `AsyncLLM`."""
    if _is_async(llm):
        raise InvalidTypeError(f"for an AsyncLLM, use `{async_form}`")
    return getattr(llm, "llm_engine", llm)


def require_async(llm: Any, sync_form: str) -> None:
    if not _is_async(llm):
        raise InvalidTypeError(f"for an LLM, use `{sync_form}`")


def require_plugin(action: str) -> None:
    refuse_if(action, None if is_registered() else NOT_LOADED)


def refuse_if(action: str, *obstacles: str | None) -> None:
    if obstacle := next(filter(None, obstacles), None):
        raise InvalidValueError(f"kvscrub cannot {action} the cache: {obstacle}")


def call_engine(front_end: Any, method: str, *args: Any) -> Any:
    client = front_end.engine_core
    if hasattr(client, "call_utility"):
        return client.call_utility(method, *args)
    return getattr(client.engine_core, method)(*args)


async def call_engines(llm: Any, method: str, *args: Any) -> list[Any]:
    """All data-parallel engines at once, since they pause and resume by consensus.

    The client's public calls return the first engine's answer only.
    """
    client = llm.engine_core
    return await asyncio.gather(
        *(client._call_utility_async(method, *args, engine=one) for one in client.core_engines)
    )


async def call_first_engine(llm: Any, method: str) -> Any:
    client = llm.engine_core
    return await client._call_utility_async(method, engine=client.core_engines[0])


def _is_async(llm: Any) -> bool:
    if isinstance(llm, type) or not hasattr(llm, "collective_rpc"):
        raise InvalidTypeError(f"expected a vLLM LLM or AsyncLLM, not {type(llm).__name__}")
    return inspect.iscoroutinefunction(llm.collective_rpc)
