"""Asking a running engine what kvscrub does in it."""

from typing import Any, TypedDict

from kvscrub.integration.zeroer import Cleared
from kvscrub.plugin import is_registered
from kvscrub.plugin.client import call_engines, front_end_of, require_async
from kvscrub.plugin.settings import Mode


class WorkerStatus(TypedDict):
    rank: int
    mode: str
    protected: bool
    """Whether every block is zero when a request receives it."""
    limits: list[str]
    """Why kvscrub holds back, altogether or in part."""
    backend: str | None
    details: dict[str, str]
    """The vendor's choices that are in force, and the graph guard if it is."""
    bytes_per_block: int
    blocks_cleared: int
    bytes_cleared: int
    cleared_by_cause: dict[str, Cleared]


def status(llm: Any) -> list[WorkerStatus]:
    """The status of each worker of a `vllm.LLM`."""
    front_end = front_end_of(llm, "await kvscrub.status_async(llm)")
    if not is_registered():
        return _all_off(front_end.vllm_config)
    workers: list[WorkerStatus] = llm.collective_rpc("kvscrub_status")
    return workers


async def status_async(llm: Any) -> list[WorkerStatus]:
    """The status of each worker of an `AsyncLLM`, one data-parallel engine after the other."""
    require_async(llm, "kvscrub.status(llm)")
    return [worker for workers in await status_by_engine(llm) for worker in workers]


async def status_by_engine(llm: Any) -> list[list[WorkerStatus]]:
    if not is_registered():
        return [_all_off(llm.vllm_config) for _ in llm.engine_core.core_engines]
    return await call_engines(llm, "collective_rpc", "kvscrub_status")


def nothing_cleared() -> dict[str, Cleared]:
    return {cause: Cleared(blocks=0, bytes=0) for cause in ("allocate", "free", "reset")}


def status_when_off(rank: int) -> WorkerStatus:
    return WorkerStatus(
        rank=rank,
        mode=Mode.OFF.value,
        protected=False,
        limits=[],
        backend=None,
        details={},
        bytes_per_block=0,
        blocks_cleared=0,
        bytes_cleared=0,
        cleared_by_cause=nothing_cleared(),
    )


def _all_off(vllm_config: Any) -> list[WorkerStatus]:
    """An untouched vLLM has no method to ask, and a failed RPC can put its workers out of step."""
    return [status_when_off(rank) for rank in range(vllm_config.parallel_config.world_size)]
