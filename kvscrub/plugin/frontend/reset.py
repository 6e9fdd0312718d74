"""`kvscrub.reset` and `kvscrub.empty_cache`: pause the engines, reset them, and resume them."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.plugin.compat.protocols import AsyncLLM, LLMEngine
from kvscrub.plugin.frontend.arguments import check_abort
from kvscrub.plugin.frontend.client import (
    as_async_llm,
    as_llm_engine,
    call_all_engines,
    call_engine,
    raise_if_refused,
    require_plugin,
    unless_refused,
)
from kvscrub.plugin.frontend.errors.aborted import abort_with_outputs
from kvscrub.plugin.frontend.errors.series import abort_series, unfinished_series
from kvscrub.plugin.frontend.evidence import logged
from kvscrub.plugin.frontend.pause import AsyncCaller
from kvscrub.plugin.frontend.tenant_data import (
    drop_tenant_data,
    drop_tenant_data_async,
    warn_of_data_left,
)
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.pause import new_caller_id
from kvscrub.plugin.messages.ranks import refusal_of_any_rank
from kvscrub.plugin.messages.reset import ResetReport

_ACTION = "reset the cache"
_RESUMED_BEFORE_BLOCK = (
    "kvscrub cannot keep the cache empty: another caller resumed the engine meanwhile. The `with` "
    "block has not run; try again."
)
_RESUMED_INSIDE_BLOCK = (
    "kvscrub could not keep the cache empty: something resumed the engine inside the `with` block, "
    "such as resume_generation, wake_up or POST /resume. Requests may have run on a model that was "
    "only partly changed. Discard their answers, and reset again to drop the blocks that they left."
)


def reset(llm: object, *, abort: bool = False) -> ResetReport:
    """Drop the prefix hashes of a `vllm.LLM`, and zero its cache on every worker.

    Args:
        abort: Whether to abort the unfinished requests. If not, they are recomputed.

    Returns:
        A dict whose `connectors_not_reset` names each KV connector that kept its own cache.

    Raises:
        KVScrubError: The reset would not be safe. No byte was cleared.
    """
    llm_engine = as_llm_engine(llm, "await kvscrub.reset_async(llm)")
    # Not a `with` statement, which Ctrl-C can leave without running its exit.
    (report,) = _reset_then_resume(llm_engine, abort, has_block=False)
    return report


async def reset_async(llm: object, *, abort: bool = False) -> ResetReport:
    """`reset`, for an `AsyncLLM`."""
    async_llm = as_async_llm(llm, "kvscrub.reset(llm)")
    _check_request(abort)
    async with AsyncCaller(async_llm) as caller:
        return await _pause_and_reset_async(async_llm, caller, abort)


@contextmanager
def empty_cache(llm: object, *, abort: bool = False) -> Iterator[ResetReport]:
    """`reset`, and keep the engine paused until the `with` block ends, even if that raises.

    Raises:
        KVScrubError: Also when the block ends, if something resumed the engine inside it and the
            block itself raised nothing.
    """
    llm_engine = as_llm_engine(llm, "async with kvscrub.empty_cache_async(llm)")
    yield from _reset_then_resume(llm_engine, abort, has_block=True)


@asynccontextmanager
async def empty_cache_async(llm: object, *, abort: bool = False) -> AsyncIterator[ResetReport]:
    """`empty_cache`, for an `AsyncLLM`. Requests that arrive meanwhile wait."""
    async_llm = as_async_llm(llm, "with kvscrub.empty_cache(llm)")
    _check_request(abort)
    async with AsyncCaller(async_llm) as caller:
        report = await _pause_and_reset_async(async_llm, caller, abort)
        if not (await caller.release_lock() and await caller.holds_pause()):
            raise InvalidValueError(_RESUMED_BEFORE_BLOCK)
        yield report
        if not await caller.holds_pause():
            raise InvalidValueError(_RESUMED_INSIDE_BLOCK)


def _check_request(abort: object) -> None:
    check_abort(abort)
    require_plugin(_ACTION)


def _reset_then_resume(llm: LLMEngine, abort: bool, has_block: bool) -> Iterator[ResetReport]:
    """Yield once, while the engine is paused."""
    _check_request(abort)
    caller_id = new_caller_id()
    try:
        with logged("reset", abort=abort) as line:
            report = _pause_and_reset(llm, caller_id, abort)
            line.update(report)
        if has_block and not call_engine(llm, engine_calls.holds_pause, caller_id):
            raise InvalidValueError(_RESUMED_BEFORE_BLOCK)
        yield report
        if has_block and not call_engine(llm, engine_calls.holds_pause, caller_id):
            raise InvalidValueError(_RESUMED_INSIDE_BLOCK)
        # Not in a `finally`, so that it is made again if Ctrl-C interrupts it.
        call_engine(llm, engine_calls.resume, caller_id)
    except BaseException:
        # Ctrl-C in a terminal also ends the engine's process, and that must not hide the cause.
        with suppress(Exception):
            try:
                call_engine(llm, engine_calls.resume, caller_id)
            except KeyboardInterrupt:
                call_engine(llm, engine_calls.resume, caller_id)
                raise
        raise


def _pause_and_reset(llm: LLMEngine, caller_id: str, abort: bool) -> ResetReport:
    refusal = call_engine(llm, engine_calls.check_can_reset, abort)
    action = f"{_ACTION} with abort" if abort else _ACTION
    raise_if_refused(_ACTION, refusal_of_any_rank(llm.vllm_config, action, refusal))
    call_engine(llm, engine_calls.pause, caller_id)
    # An in-process engine core reports no aborts, so the front end would wait for ever.
    aborted = list(llm.output_processor.request_states) if abort else []
    try:
        report = _merge_reports([call_engine(llm, engine_calls.reset, abort)])
        abort_with_outputs(llm, aborted)
    except KeyboardInterrupt:
        abort_with_outputs(llm, aborted)
        raise
    warn_of_data_left(drop_tenant_data(llm, None))
    return report


async def _pause_and_reset_async(llm: AsyncLLM, caller: AsyncCaller, abort: bool) -> ResetReport:
    """Work in stages, so that no data-parallel engine pauses or clears unless all of them can."""
    with logged("reset", abort=abort) as line:
        await caller.acquire_lock()
        raise_if_refused(_ACTION, *await call_all_engines(llm, engine_calls.check_can_reset, abort))
        await caller.pause()
        refusals = await call_all_engines(llm, engine_calls.reset_prefix_cache, abort)
        raise_if_refused(_ACTION, *refusals)
        series = unfinished_series(llm) if abort else []
        report = _merge_reports(await call_all_engines(llm, engine_calls.reset, abort))
        abort_series(series)
        warn_of_data_left(await drop_tenant_data_async(llm, None))
        line.update(report)
    return report


def _merge_reports(answers: list[ResetReport | str]) -> ResetReport:
    """Raise if an engine refused. Warn of the connectors that kept their caches."""
    reports = unless_refused(_ACTION, answers)
    names = sorted({name for report in reports for name in report["connectors_not_reset"]})
    if names:
        logger.warning(
            "kvscrub reset vLLM's cache, but %s did not empty its own, and can go on serving KV "
            "from before the reset. If the weights changed, empty that store yourself.",
            " and ".join(names),
        )
    return ResetReport(connectors_not_reset=names)
