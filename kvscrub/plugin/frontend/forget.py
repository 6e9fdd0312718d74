"""`kvscrub.forget`: have every engine evict and clear the blocks of one `cache_salt`."""

import time
from collections.abc import Sequence
from datetime import datetime, timezone

from kvscrub.plugin.frontend.arguments import Salt, check_abort, checked_tenant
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
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.forget import (
    EngineReceipt,
    Receipt,
    Tenant,
    describe_unfinished,
    short_digest,
)
from kvscrub.plugin.messages.ranks import refusal_of_any_rank

_ACTION = "forget that salt"


def forget(llm: object, cache_salt: Salt, *, abort: bool = False) -> Receipt:
    """Evict and zero every block that a `vllm.LLM`'s requests with this `cache_salt` have left.

    Other requests keep their blocks and go on running.

    Args:
        abort: Whether to abort the unfinished requests with that salt. If not, they are an error.
            It also clears blocks whose lease has run out, which a late peer may still read.

    Returns:
        A dict with the `blocks` and `bytes` cleared, and in `not_reached` what may still have data.

    Raises:
        KVScrubError: Some block cannot be cleared now. The salt is not forgotten.
    """
    llm_engine = as_llm_engine(llm, "await kvscrub.forget_async(llm, cache_salt)")
    tenant, start = checked_tenant(cache_salt), time.monotonic()
    check_abort(abort)
    with logged("forget", salt_digest=short_digest(tenant), abort=abort) as line:
        require_plugin(_ACTION)
        answer = call_engine(llm_engine, engine_calls.check_can_forget, tenant)
        action = f"forget salt {short_digest(tenant)}{' with abort' if abort else ''}"
        refusal = answer if isinstance(answer, str) else None
        raise_if_refused(_ACTION, refusal_of_any_rank(llm_engine.vllm_config, action, refusal))
        unfinished = _unfinished_requests([answer], abort)
        abort_with_outputs(llm_engine, unfinished)
        receipt = _merge(
            tenant, start, [call_engine(llm_engine, engine_calls.forget, tenant, abort)]
        )
        receipt["aborted_requests"] += len(unfinished)
        line.update(receipt)
    return receipt


async def forget_async(llm: object, cache_salt: Salt, *, abort: bool = False) -> Receipt:
    """`forget`, for an `AsyncLLM`."""
    async_llm = as_async_llm(llm, "kvscrub.forget(llm, cache_salt)")
    tenant, start = checked_tenant(cache_salt), time.monotonic()
    check_abort(abort)
    with logged("forget", salt_digest=short_digest(tenant), abort=abort) as line:
        require_plugin(_ACTION)
        # Ask first, so that no data-parallel engine aborts or clears if another is sure to refuse.
        answers = await call_all_engines(async_llm, engine_calls.check_can_forget, tenant)
        unfinished = _unfinished_requests(answers, abort)
        series = unfinished_series(async_llm, tenant)
        num_between_requests = sum(not one.has_any_of(unfinished) for one in series)
        if series and not abort:
            raise_if_refused(_ACTION, describe_unfinished(len(series)))
        abort_series(series)
        receipts = await call_all_engines(async_llm, engine_calls.forget, tenant, abort)
        receipt = _merge(tenant, start, receipts)
        receipt["aborted_requests"] += num_between_requests
        line.update(receipt)
    return receipt


def _unfinished_requests(answers: Sequence[list[str] | str], abort: bool) -> list[str]:
    """Return their ids. Raise if an engine refuses, or if there are some and `abort` is False."""
    request_ids = [one for ids in unless_refused(_ACTION, answers) for one in ids]
    if request_ids and not abort:
        raise_if_refused(_ACTION, describe_unfinished(len(request_ids)))
    return request_ids


def _merge(tenant: Tenant, start: float, answers: Sequence[EngineReceipt | str]) -> Receipt:
    receipts = unless_refused(_ACTION, answers)
    return Receipt(
        salt_digest=short_digest(tenant),
        blocks=sum(one["blocks"] for one in receipts),
        bytes=sum(one["bytes"] for one in receipts),
        aborted_requests=sum(one["aborted_requests"] for one in receipts),
        not_reached=list(dict.fromkeys(place for one in receipts for place in one["not_reached"])),
        finished_at=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        seconds=round(time.monotonic() - start, 6),
    )
