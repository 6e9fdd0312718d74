"""Looking into a running engine's cache: the caller's side. `auditor` is the engine's."""

from collections.abc import Sequence
from typing import Any, TypedDict

from kvscrub.plugin.client import (
    call_engine,
    call_engines,
    front_end_of,
    refuse_if,
    require_async,
    require_plugin,
)


class Finding(TypedDict):
    """Blocks of one worker that have the same requests, and were found in the same layers."""

    engine: int
    """The data-parallel index."""
    rank: int
    layers: list[str]
    """In the model's order."""
    blocks: list[int]
    requests: list[str]
    """Empty for a free block, and for one that only the prefix cache keeps."""


class Audit(TypedDict):
    free_with_data: list[Finding]
    non_finite: list[Finding]
    unread_layers: list[str]
    """Layers whose cache is no plain float type, and so was not searched for non-finite values."""


def audit(llm: Any) -> Audit:
    """The free blocks of a `vllm.LLM` that hold data, and its live ones with a NaN or an infinity.

    It changes nothing. The engine takes no step meanwhile.
    """
    front_end = front_end_of(llm, "await kvscrub.audit_async(llm)")
    require_plugin("audit")
    return _combine([call_engine(front_end, "kvscrub_audit")], front_end)


async def audit_async(llm: Any) -> Audit:
    """`audit`, for an `AsyncLLM`."""
    require_async(llm, "kvscrub.audit(llm)")
    require_plugin("audit")
    return _combine(await call_engines(llm, "kvscrub_audit"), llm)


def _combine(answers: Sequence[list[Audit] | str], front_end: Any) -> Audit:
    """Each engine answers with its workers' audits, or with an obstacle."""
    refuse_if("audit", *(answer for answer in answers if isinstance(answer, str)))
    audits = [audit for answer in answers if not isinstance(answer, str) for audit in answer]
    non_finite = [finding for audit in audits for finding in audit["non_finite"]]
    # vLLM adds a random suffix to the id that the caller gave.
    states = front_end.output_processor.request_states
    for finding in non_finite:
        names = (states[i].external_req_id if i in states else i for i in finding["requests"])
        finding["requests"] = list(dict.fromkeys(names))
    return Audit(
        free_with_data=[finding for audit in audits for finding in audit["free_with_data"]],
        non_finite=non_finite,
        unread_layers=list(dict.fromkeys(name for a in audits for name in a["unread_layers"])),
    )
