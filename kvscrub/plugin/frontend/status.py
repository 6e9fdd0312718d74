"""`kvscrub.status`: what kvscrub does in each worker of a running engine."""

from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.client import as_async_llm, as_llm_engine, call_workers_of_all_engines
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.messages.status import WorkerStatus, status_when_off
from kvscrub.plugin.registration import is_registered


def status(llm: object) -> list[WorkerStatus]:
    """Return the status of each worker of a `vllm.LLM`."""
    llm_engine = as_llm_engine(llm, "await kvscrub.status_async(llm)")
    if not is_registered():
        return _all_off(llm_engine.vllm_config)
    return call_workers(llm_engine, worker_calls.status)


async def status_async(llm: object) -> list[WorkerStatus]:
    """Return the status of each worker of an `AsyncLLM`, in the order of its engines."""
    by_engine = await status_by_engine(as_async_llm(llm, "kvscrub.status(llm)"))
    return [worker for workers in by_engine for worker in workers]


async def status_by_engine(llm: AsyncLLM) -> list[list[WorkerStatus]]:
    if not is_registered():
        return [_all_off(llm.vllm_config) for _ in llm.engine_core.core_engines]
    return await call_workers_of_all_engines(llm, worker_calls.status)


def _all_off(config: VllmConfig) -> list[WorkerStatus]:
    """Answer without asking the workers, since a call to a missing method can break an executor."""
    return [status_when_off(rank) for rank in range(config.parallel_config.world_size)]
