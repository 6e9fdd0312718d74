"""Asking a running engine what kvscrub does in it."""

import asyncio
import inspect
from typing import Any, TypedDict

from kvscrub.adapters.errors import InvalidTypeError
from kvscrub.plugin import is_registered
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


def status(llm: Any) -> list[WorkerStatus]:
    """The status of each worker of a `vllm.LLM`."""
    if _is_async(llm):
        raise InvalidTypeError("for an AsyncLLM, use `await kvscrub.status_async(llm)`")
    if not is_registered():
        return _all_off(getattr(llm, "llm_engine", llm).vllm_config)
    workers: list[WorkerStatus] = llm.collective_rpc("kvscrub_status")
    return workers


async def status_async(llm: Any) -> list[WorkerStatus]:
    """The status of each worker of an `AsyncLLM`, one data-parallel engine after the other."""
    if not _is_async(llm):
        raise InvalidTypeError("for an LLM, use `kvscrub.status(llm)`")
    client = llm.engine_core
    if not is_registered():
        return [worker for _ in client.core_engines for worker in _all_off(llm.vllm_config)]
    # The public collective_rpc returns the first engine's answers only.
    answers = await asyncio.gather(
        *(
            client._call_utility_async("collective_rpc", "kvscrub_status", engine=engine)
            for engine in client.core_engines
        )
    )
    return [worker for workers in answers for worker in workers]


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
    )


def _is_async(llm: Any) -> bool:
    if isinstance(llm, type) or not hasattr(llm, "collective_rpc"):
        raise InvalidTypeError(f"expected a vLLM LLM or AsyncLLM, not {type(llm).__name__}")
    return inspect.iscoroutinefunction(llm.collective_rpc)


def _all_off(vllm_config: Any) -> list[WorkerStatus]:
    """An untouched vLLM has no method to ask, and a failed RPC can put its workers out of step."""
    return [status_when_off(rank) for rank in range(vllm_config.parallel_config.world_size)]
