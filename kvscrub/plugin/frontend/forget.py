"""`kvscrub.forget`: have every engine evict and clear the blocks of one `cache_salt`."""

import socket
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import metadata

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.frontend.arguments import Salt, check_abort, check_reason, checked_tenant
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
from kvscrub.plugin.frontend.tenant_data import drop_tenant_data, drop_tenant_data_async
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.forget import (
    EngineReceipt,
    Receipt,
    Tenant,
    TenantDataReceipt,
    describe_unfinished,
    short_digest,
    timestamp,
)
from kvscrub.plugin.messages.ranks import refusal_of_any_rank

_ACTION = "forget that salt"


def forget(
    llm: object, cache_salt: Salt, *, abort: bool = False, reason: str | None = None
) -> Receipt:
    """Evict and zero every block that a `vllm.LLM`'s requests with this `cache_salt` have left.

    The tenant's images and token ids go too. Other requests keep their blocks and go on running.

    Args:
        abort: Whether to abort the unfinished requests with that salt. If not, they are an error.
            It also clears blocks whose lease has run out, which a late peer may still read.
        reason: A text for the receipt and the log, such as a ticket's number.

    Returns:
        A dict with the `blocks` and `bytes` cleared, and in `not_reached` what may still have data.

    Raises:
        KVScrubError: Some block cannot be cleared now. The salt is not forgotten.
    """
    llm_engine = as_llm_engine(llm, "await kvscrub.forget_async(llm, cache_salt)")
    tenant, start = checked_tenant(cache_salt), time.monotonic()
    check_abort(abort)
    check_reason(reason)
    with _logged(llm_engine.vllm_config, tenant, abort, reason) as line:
        require_plugin(_ACTION)
        answer = call_engine(llm_engine, engine_calls.check_can_forget, tenant)
        action = f"forget salt {short_digest(tenant)}{' with abort' if abort else ''}"
        refusal = answer if isinstance(answer, str) else None
        raise_if_refused(_ACTION, refusal_of_any_rank(llm_engine.vllm_config, action, refusal))
        unfinished = _unfinished_requests([answer], abort)
        abort_with_outputs(llm_engine, unfinished)
        cleared = [call_engine(llm_engine, engine_calls.forget, tenant, abort)]
        receipts = unless_refused(_ACTION, cleared)
        dropped = drop_tenant_data(llm_engine, tenant)
        receipt = _merge(llm_engine.vllm_config, tenant, reason, start, receipts, dropped)
        receipt["aborted_requests"] += len(unfinished)
        line.update(receipt)
    return receipt


async def forget_async(
    llm: object, cache_salt: Salt, *, abort: bool = False, reason: str | None = None
) -> Receipt:
    """`forget`, for an `AsyncLLM`."""
    async_llm = as_async_llm(llm, "kvscrub.forget(llm, cache_salt)")
    tenant, start = checked_tenant(cache_salt), time.monotonic()
    check_abort(abort)
    check_reason(reason)
    with _logged(async_llm.vllm_config, tenant, abort, reason) as line:
        require_plugin(_ACTION)
        # Ask first, so that no data-parallel engine aborts or clears if another is sure to refuse.
        answers = await call_all_engines(async_llm, engine_calls.check_can_forget, tenant)
        unfinished = _unfinished_requests(answers, abort)
        series = unfinished_series(async_llm, tenant)
        num_between_requests = sum(not one.has_any_of(unfinished) for one in series)
        if series and not abort:
            raise_if_refused(_ACTION, describe_unfinished(len(series)))
        abort_series(series)
        cleared = await call_all_engines(async_llm, engine_calls.forget, tenant, abort)
        receipts = unless_refused(_ACTION, cleared)
        dropped = await drop_tenant_data_async(async_llm, tenant)
        receipt = _merge(async_llm.vllm_config, tenant, reason, start, receipts, dropped)
        receipt["aborted_requests"] += num_between_requests
        line.update(receipt)
    return receipt


def _unfinished_requests(answers: Sequence[list[str] | str], abort: bool) -> list[str]:
    """Return their ids. Raise if an engine refuses, or if there are some and `abort` is False."""
    request_ids = [one for ids in unless_refused(_ACTION, answers) for one in ids]
    if request_ids and not abort:
        raise_if_refused(_ACTION, describe_unfinished(len(request_ids)))
    return request_ids


def _logged(
    config: VllmConfig, tenant: Tenant, abort: bool, reason: str | None
) -> AbstractContextManager[dict[str, object]]:
    """In the line of a call that has failed, `reason` says why, so the caller's has its own key."""
    return logged(
        "forget",
        salt_digest=short_digest(tenant),
        abort=abort,
        caller_reason=reason,
        host=socket.gethostname(),
        model=_model_name(config),
    )


def _merge(
    config: VllmConfig,
    tenant: Tenant,
    reason: str | None,
    start: float,
    receipts: Sequence[EngineReceipt],
    dropped: Sequence[TenantDataReceipt],
) -> Receipt:
    # Files can be from before the engines started.
    has_erased = any(one["blocks"] or one["files"] for one in receipts)
    seen = {one["salt_seen"] for one in dropped}
    places = [one["not_reached"] for one in receipts] + [one["not_reached"] for one in dropped]
    return Receipt(
        salt_digest=short_digest(tenant),
        salt_seen=True if has_erased or True in seen else None if None in seen else False,
        reason=reason,
        blocks=sum(one["blocks"] for one in receipts),
        bytes=sum(one["bytes"] for one in receipts),
        offloaded_blocks=sum(one["offloaded_blocks"] for one in receipts),
        files=sum(one["files"] for one in receipts),
        aborted_requests=sum(one["aborted_requests"] for one in receipts),
        not_reached=list(dict.fromkeys(place for some in places for place in some)),
        host=socket.gethostname(),
        engines=[one["identity"] for one in dropped],
        model=_model_name(config),
        version=_version_of("kvscrub"),
        vllm_version=_version_of("vllm"),
        finished_at=timestamp(),
        seconds=round(time.monotonic() - start, 6),
    )


def _model_name(config: VllmConfig) -> str:
    return str(require(config, "model_config.served_model_name"))


_version_of = cache(metadata.version)
