"""`kvscrub.reset` and `kvscrub.empty_cache`: pause the engines, reset them, and resume them."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from kvscrub.adapters.errors import InvalidTypeError
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.client import (
    as_async_llm,
    as_llm_engine,
    call_all_engines,
    call_engine,
    call_first_engine,
    raise_if_refused,
    require_plugin,
)
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.reset import ResetReport


def reset(llm: object, *, abort: bool = False) -> ResetReport:
    """Drop the prefix hashes of a `vllm.LLM`, and zero its cache on every worker.

    Args:
        abort: Whether to abort the unfinished requests. If not, they are recomputed.

    Returns:
        A dict whose `connectors_not_reset` names each KV connector that kept its own cache.

    Raises:
        KVScrubError: The reset would not be safe. No byte was cleared.
    """
    as_llm_engine(llm, "await kvscrub.reset_async(llm)")
    with empty_cache(llm, abort=abort) as report:
        return report


async def reset_async(llm: object, *, abort: bool = False) -> ResetReport:
    """`reset`, for an `AsyncLLM`."""
    as_async_llm(llm, "kvscrub.reset(llm)")
    async with empty_cache_async(llm, abort=abort) as report:
        return report


@contextmanager
def empty_cache(llm: object, *, abort: bool = False) -> Iterator[ResetReport]:
    """`reset`, and keep the engine paused until the `with` block ends, even if that raises."""
    llm_engine = as_llm_engine(llm, "async with kvscrub.empty_cache_async(llm)")
    _check_request(abort)
    caller_id = uuid.uuid4().hex
    raise_if_refused("reset", call_engine(llm_engine, engine_calls.check_can_reset, abort))
    try:
        call_engine(llm_engine, engine_calls.pause, caller_id)
        report = _merge_reports([call_engine(llm_engine, engine_calls.reset, abort)])
        if abort:
            # An in-process engine core reports no aborts, so the front end would wait for ever.
            unfinished = list(llm_engine.output_processor.request_states)
            llm_engine.abort_request(unfinished, internal=True)
        yield report
    finally:
        call_engine(llm_engine, engine_calls.resume, caller_id)


@asynccontextmanager
async def empty_cache_async(llm: object, *, abort: bool = False) -> AsyncIterator[ResetReport]:
    """`empty_cache`, for an `AsyncLLM`. Requests that arrive meanwhile wait."""
    async_llm = as_async_llm(llm, "with kvscrub.empty_cache(llm)")
    _check_request(abort)
    caller_id = uuid.uuid4().hex
    # Both halves are shielded, so that a cancelled caller does not leave the engines paused.
    resetting = asyncio.ensure_future(_pause_and_reset(async_llm, caller_id, abort))
    try:
        yield await asyncio.shield(resetting)
    finally:
        await asyncio.shield(_resume_after(resetting, async_llm, caller_id))


def _check_request(abort: object) -> None:
    if not isinstance(abort, bool):
        raise InvalidTypeError(f"abort must be True or False, not {abort!r}")
    require_plugin("reset")


async def _pause_and_reset(llm: AsyncLLM, caller_id: str, abort: bool) -> ResetReport:
    """Work in stages, so that no data-parallel engine pauses or clears unless all of them can."""
    async with _engine_lock(llm):
        raise_if_refused("reset", *await call_all_engines(llm, engine_calls.check_can_reset, abort))
        await call_all_engines(llm, engine_calls.pause, caller_id)
        refusals = await call_all_engines(llm, engine_calls.reset_prefix_cache, abort)
        raise_if_refused("reset", *refusals)
        return _merge_reports(await call_all_engines(llm, engine_calls.reset, abort))


def _merge_reports(answers: list[ResetReport | str]) -> ResetReport:
    """Raise if an engine refused. Warn of the connectors that kept their caches."""
    raise_if_refused("reset", *(answer for answer in answers if isinstance(answer, str)))
    reports = [answer for answer in answers if not isinstance(answer, str)]
    names = sorted({name for report in reports for name in report["connectors_not_reset"]})
    if names:
        logger.warning(
            "kvscrub reset vLLM's cache, but %s did not empty its own, and can go on serving KV "
            "from before the reset. If the weights changed, empty that store yourself.",
            " and ".join(names),
        )
    return ResetReport(connectors_not_reset=names)


async def _resume_after(
    resetting: "asyncio.Future[ResetReport]", llm: AsyncLLM, caller_id: str
) -> None:
    await asyncio.gather(resetting, return_exceptions=True)
    async with _engine_lock(llm):
        await call_all_engines(llm, engine_calls.resume, caller_id)


@asynccontextmanager
async def _engine_lock(llm: AsyncLLM) -> AsyncIterator[None]:
    """Hold a lock that all API servers share. Its queue lives in the first engine.

    Without it, two engines could see a pause and a resume in different orders, and then wait for
    each other for ever.
    """
    await call_first_engine(llm, engine_calls.acquire_lock)
    try:
        yield
    finally:
        await call_first_engine(llm, engine_calls.release_lock)
