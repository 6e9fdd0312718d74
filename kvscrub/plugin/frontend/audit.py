"""`kvscrub.audit`: ask each engine for its audit, and merge them."""

from collections.abc import Sequence

from kvscrub.plugin.compat.protocols import OutputProcessor
from kvscrub.plugin.frontend.arguments import Salt, checked_tenant
from kvscrub.plugin.frontend.client import (
    as_async_llm,
    as_llm_engine,
    call_all_engines,
    call_engine,
    require_plugin,
    unless_refused,
)
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.audit import Audit

_ACTION = "audit the cache"


def audit(llm: object, *, cache_salt: Salt | None = None) -> Audit:
    """Find the free blocks of a `vllm.LLM` that hold data, and the live ones that are damaged.

    A block is damaged if it does not match its checksum, or holds a NaN or an infinity.
    Only the first kind is then repaired. The engine takes no step during the audit.

    Args:
        cache_salt: Report only the blocks that a request with this salt was the last to receive.
    """
    llm_engine = as_llm_engine(llm, "await kvscrub.audit_async(llm)")
    tenant = None if cache_salt is None else checked_tenant(cache_salt)
    require_plugin(_ACTION)
    answer = call_engine(llm_engine, engine_calls.audit, tenant)
    return _merge([answer], llm_engine.output_processor)


async def audit_async(llm: object, *, cache_salt: Salt | None = None) -> Audit:
    """`audit`, for an `AsyncLLM`."""
    async_llm = as_async_llm(llm, "kvscrub.audit(llm)")
    tenant = None if cache_salt is None else checked_tenant(cache_salt)
    require_plugin(_ACTION)
    answers = await call_all_engines(async_llm, engine_calls.audit, tenant)
    return _merge(answers, async_llm.output_processor)


def _merge(answers: Sequence[Audit | str], output_processor: OutputProcessor) -> Audit:
    """Join all engines' audits, with request ids as the caller gave them. Raises on a refusal."""
    audits = unless_refused(_ACTION, answers)
    non_finite = [finding for audit in audits for finding in audit["non_finite"]]
    corrupt = [finding for audit in audits for finding in audit["corrupt"]]
    # Inside the engine, a request's id has a random suffix.
    states = output_processor.request_states
    for finding in non_finite + corrupt:
        names = (states[i].external_req_id if i in states else i for i in finding["requests"])
        finding["requests"] = list(dict.fromkeys(names))
    ages = [age for audit in audits if (age := audit["oldest_cached_seconds"]) is not None]
    return Audit(
        free_with_data=[finding for audit in audits for finding in audit["free_with_data"]],
        non_finite=non_finite,
        corrupt=corrupt,
        verified_blocks=sum(audit["verified_blocks"] for audit in audits),
        null_block=[finding for audit in audits for finding in audit["null_block"]],
        unread_layers=list(dict.fromkeys(name for a in audits for name in a["unread_layers"])),
        cached_blocks=sum(audit["cached_blocks"] for audit in audits),
        oldest_cached_seconds=max(ages, default=None),
        held_blocks=sum(audit["held_blocks"] for audit in audits),
    )
