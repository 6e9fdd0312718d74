"""`kvscrub.audit`: ask each engine for its workers' audits, and merge them."""

from collections.abc import Sequence

from kvscrub.plugin.compat.protocols import OutputProcessor
from kvscrub.plugin.frontend.client import (
    as_async_llm,
    as_llm_engine,
    call_all_engines,
    call_engine,
    raise_if_refused,
    require_plugin,
)
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.audit import Audit


def audit(llm: object) -> Audit:
    """Find the free blocks of a `vllm.LLM` that hold data, and the live ones with a NaN or an Inf.

    It changes nothing. The engine takes no step meanwhile.
    """
    llm_engine = as_llm_engine(llm, "await kvscrub.audit_async(llm)")
    require_plugin("audit")
    return _merge([call_engine(llm_engine, engine_calls.audit)], llm_engine.output_processor)


async def audit_async(llm: object) -> Audit:
    """`audit`, for an `AsyncLLM`."""
    async_llm = as_async_llm(llm, "kvscrub.audit(llm)")
    require_plugin("audit")
    return _merge(await call_all_engines(async_llm, engine_calls.audit), async_llm.output_processor)


def _merge(answers: Sequence[list[Audit] | str], output_processor: OutputProcessor) -> Audit:
    """Join all workers' audits, with request ids as the caller gave them. Raises on a refusal."""
    raise_if_refused("audit", *(answer for answer in answers if isinstance(answer, str)))
    audits = [audit for answer in answers if not isinstance(answer, str) for audit in answer]
    non_finite = [finding for audit in audits for finding in audit["non_finite"]]
    # Inside the engine, a request's id has a random suffix.
    states = output_processor.request_states
    for finding in non_finite:
        names = (states[i].external_req_id if i in states else i for i in finding["requests"])
        finding["requests"] = list(dict.fromkeys(names))
    return Audit(
        free_with_data=[finding for audit in audits for finding in audit["free_with_data"]],
        non_finite=non_finite,
        null_block=[finding for audit in audits for finding in audit["null_block"]],
        unread_layers=list(dict.fromkeys(name for a in audits for name in a["unread_layers"])),
    )
