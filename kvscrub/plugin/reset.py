"""Emptying a running engine's cache: the caller's side. `resetter` is the engine's."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from kvscrub.adapters.errors import InvalidTypeError
from kvscrub.plugin.client import (
    call_engine,
    call_engines,
    front_end_of,
    refuse_if,
    require_async,
    require_plugin,
)


def reset(llm: Any, *, abort: bool = False) -> None:
    """Drop the prefix hashes of a `vllm.LLM`, and zero its cache on every worker.

    Args:
        abort: Whether to abort the unfinished requests. If not, they are recomputed.

    Raises:
        KVScrubError: The reset would not be safe. No byte was cleared.
    """
    front_end_of(llm, "await kvscrub.reset_async(llm)")
    with empty_cache(llm, abort=abort):
        pass


async def reset_async(llm: Any, *, abort: bool = False) -> None:
    """`reset`, for an `AsyncLLM`."""
    require_async(llm, "kvscrub.reset(llm)")
    async with empty_cache_async(llm, abort=abort):
        pass


@contextmanager
def empty_cache(llm: Any, *, abort: bool = False) -> Iterator[None]:
    """`reset`, and keep the engine paused until the block ends, whether or not it raises."""
    front_end = front_end_of(llm, "async with kvscrub.empty_cache_async(llm)")
    hold = _new_hold(abort)
    refuse_if("reset", call_engine(front_end, "kvscrub_reset_obstacle", abort))
    try:
        call_engine(front_end, "kvscrub_hold", hold)
        refuse_if("reset", call_engine(front_end, "kvscrub_reset_obstacle", abort))
        if abort:
            # Through the front end, which would else wait for ever on an in-process engine.
            unfinished = list(front_end.output_processor.request_states)
            front_end.abort_request(unfinished, internal=True)
        refuse_if("reset", call_engine(front_end, "kvscrub_empty", abort))
        yield
    finally:
        call_engine(front_end, "kvscrub_release", hold)


@asynccontextmanager
async def empty_cache_async(llm: Any, *, abort: bool = False) -> AsyncIterator[None]:
    """`empty_cache`, for an `AsyncLLM`. Requests that arrive meanwhile wait."""
    require_async(llm, "with kvscrub.empty_cache(llm)")
    hold = _new_hold(abort)
    refuse_if("reset", *await call_engines(llm, "kvscrub_reset_obstacle", abort))
    # Shielded, here and below, so that a cancelled caller does not leave the engines paused.
    pausing = asyncio.ensure_future(call_engines(llm, "kvscrub_hold", hold))
    try:
        await asyncio.shield(pausing)
        # Again, now that nothing moves: no engine may clear unless all of them can.
        refuse_if("reset", *await call_engines(llm, "kvscrub_reset_obstacle", abort))
        refuse_if("reset", *await call_engines(llm, "kvscrub_empty", abort))
        yield
    finally:
        await asyncio.shield(_release_after(pausing, llm, hold))


def _new_hold(abort: object) -> str:
    if not isinstance(abort, bool):
        raise InvalidTypeError(f"abort must be True or False, not {abort!r}")
    require_plugin("reset")
    return uuid.uuid4().hex


async def _release_after(pausing: "asyncio.Future[Any]", llm: Any, hold: str) -> None:
    """Data-parallel engines refuse to resume while they are still agreeing to pause."""
    await asyncio.wait([pausing])
    await call_engines(llm, "kvscrub_release", hold)
