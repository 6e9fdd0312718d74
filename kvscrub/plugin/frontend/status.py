"""`kvscrub.status`: what kvscrub does in each worker of a running engine."""

import asyncio

import torch

from kvscrub.integration.protocols import VllmConfig
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.client import (
    as_async_llm,
    as_llm_engine,
    call_engine,
    engines_by_rank,
    start_engine_call,
)
from kvscrub.plugin.frontend.polling import poller_of
from kvscrub.plugin.frontend.watch import SECONDS_PER_ROUND
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.ranks import is_launched_externally
from kvscrub.plugin.messages.status import WorkerStatus, status_when_off
from kvscrub.plugin.registration import is_registered


def status(llm: object) -> list[WorkerStatus]:
    """Return the status of each worker of a `vllm.LLM`."""
    llm_engine = as_llm_engine(llm, "await kvscrub.status_async(llm)")
    if not is_registered():
        return _all_off(llm_engine.vllm_config)
    return call_engine(llm_engine, engine_calls.status)


async def status_async(llm: object) -> list[WorkerStatus]:
    """Return the status of each worker of an `AsyncLLM`, in the order of its engines.

    The workers of an engine that has not answered for a minute are reported as not protected.
    """
    async_llm = as_async_llm(llm, "kvscrub.status(llm)")
    engines = engines_by_rank(async_llm)
    if not is_registered():
        return [worker for _ in engines for worker in _all_off(async_llm.vllm_config)]
    by_engine = await asyncio.gather(
        *(_status_of(async_llm, *engine) for engine in engines.items())
    )
    return [worker for workers in by_engine for worker in workers]


async def _status_of(llm: AsyncLLM, rank: int, engine: bytes) -> list[WorkerStatus]:
    """Wait for the engine's answer, but not once it is silent or has been scaled away."""
    poller = poller_of(llm)
    if workers := poller.workers_if_silent(rank):
        return workers
    answer = start_engine_call(llm, engine, engine_calls.status)
    try:
        while rank in engines_by_rank(llm):
            await asyncio.wait([answer], timeout=SECONDS_PER_ROUND)
            if answer.done():
                return answer.result()
            if workers := poller.workers_if_silent(rank):
                return workers
        return []
    finally:
        answer.cancel()


def _all_off(config: VllmConfig) -> list[WorkerStatus]:
    """Return the status `off` for each worker, or under `external_launcher` for this rank's.

    It does not ask the workers, since a call to a missing method can break an executor.
    """
    if is_launched_externally(config):
        return [status_when_off(torch.distributed.get_rank())]
    return [status_when_off(rank) for rank in range(config.parallel_config.world_size)]
