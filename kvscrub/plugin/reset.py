"""Emptying a running engine's cache: the caller's side of `pausing` and `resetter`."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from kvscrub.adapters.errors import InvalidTypeError
from kvscrub.plugin.client import (
    call_engine,
    call_engines,
    call_first_engine,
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
        refuse_if("reset", call_engine(front_end, "kvscrub_empty", abort))
        if abort:
            # Else the front end would wait for ever on an engine in its own process.
            unfinished = list(front_end.output_processor.request_states)
            front_end.abort_request(unfinished, internal=True)
        yield
    finally:
        call_engine(front_end, "kvscrub_release", hold)


@asynccontextmanager
async def empty_cache_async(llm: Any, *, abort: bool = False) -> AsyncIterator[None]:
    """`empty_cache`, for an `AsyncLLM`. Requests that arrive meanwhile wait."""
    require_async(llm, "with kvscrub.empty_cache(llm)")
    hold = _new_hold(abort)
    # Shielded, here and below, so that a cancelled caller does not leave the engines paused.
    emptying = asyncio.ensure_future(_hold_and_empty(llm, hold, abort))
    try:
        await asyncio.shield(emptying)
        yield
    finally:
        await asyncio.shield(_release_after(emptying, llm, hold))


def _new_hold(abort: object) -> str:
    if not isinstance(abort, bool):
        raise InvalidTypeError(f"abort must be True or False, not {abort!r}")
    require_plugin("reset")
    return uuid.uuid4().hex


async def _hold_and_empty(llm: Any, hold: str, abort: bool) -> None:
    """In stages, so that no data-parallel engine pauses or clears unless all of them can."""
    async with _turn(llm):
        refuse_if("reset", *await call_engines(llm, "kvscrub_reset_obstacle", abort))
        await call_engines(llm, "kvscrub_hold", hold)
        refuse_if("reset", *await call_engines(llm, "kvscrub_drop_hashes", abort))
        refuse_if("reset", *await call_engines(llm, "kvscrub_empty", abort))


async def _release_after(emptying: "asyncio.Future[None]", llm: Any, hold: str) -> None:
    await asyncio.gather(emptying, return_exceptions=True)
    async with _turn(llm):
        await call_engines(llm, "kvscrub_release", hold)


@asynccontextmanager
async def _turn(llm: Any) -> AsyncIterator[None]:
    await call_first_engine(llm, "kvscrub_take_turn")
    try:
        yield
    finally:
        await call_first_engine(llm, "kvscrub_end_turn")
