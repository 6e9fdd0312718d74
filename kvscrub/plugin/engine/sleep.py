"""Drops the prefix hashes when the workers have slept without the engine's knowledge.

vLLM's own `sleep` drops them first. RL frameworks call the workers' `sleep` and `wake_up` directly.
"""

import weakref
from collections.abc import Callable
from itertools import product

from kvscrub.integration.connectors import Stores
from kvscrub.plugin.compat.connector_internals import stop_offloading
from kvscrub.plugin.compat.engine import abort_requests, has_busy_loop, wrap_collective_rpc
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.connector.plan import PLAN
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers, is_kvscrub_call
from kvscrub.plugin.patching import call_before


def watch_for_worker_sleep(engine: EngineCore) -> None:
    """Hook the moments at which the workers can have slept and woken, none of which is a step."""
    weak_engine: EngineCore = weakref.proxy(engine)

    def call_then_check(
        collective_rpc: Callable[..., object], /, method: object, *args: object, **kwargs: object
    ) -> object:
        answers = collective_rpc(method, *args, **kwargs)
        if not is_kvscrub_call(method):
            _reset_if_workers_slept(weak_engine)
        return answers

    def check_if_idle(request: object) -> None:
        if not weak_engine.scheduler.has_unfinished_requests():
            _reset_if_workers_slept(weak_engine)

    wrap_collective_rpc(engine, call_then_check)
    # A caller that owns the workers can call them directly, while the engine is paused or idle.
    call_before(engine, "resume_scheduler", lambda: _reset_if_workers_slept(weak_engine))
    if engine.vllm_config.model_config.enable_sleep_mode:
        call_before(engine.scheduler, "add_request", check_if_idle)


def _reset_if_workers_slept(engine: EngineCore) -> None:
    """Drop the prefix hashes, and preempt the running requests, which have lost their blocks."""
    executor, manager = engine.model_executor, engine.scheduler.kv_cache_manager
    # Some executors refuse every call while they sleep. Their wake ends in a resume.
    if executor.is_sleeping or not any(call_workers(executor, worker_calls.has_newly_woken)):
        return
    cached = {block.block_id for block in manager.block_pool.blocks if block.block_hash is not None}
    if not (cached or _requests_with_blocks(engine)):
        return
    logger.info("kvscrub resets the prefix cache, because the workers have slept.")
    # An `OffloadingConnector` can store a request's blocks when the request is preempted.
    offloading = PLAN.get(engine).with_stores(Stores.LIKE_OFFLOADING) if PLAN.is_set(engine) else []
    for member, request_id in product(offloading, _requests_with_blocks(engine)):
        stop_offloading(member, request_id)
    try:
        engine.reset_prefix_cache(reset_running_requests=True, reset_connector=False)
    except RuntimeError:
        manager.block_pool.evict_blocks(cached)
        holders = _requests_with_blocks(engine)
        logger.warning(
            "kvscrub: %d requests lost their blocks in sleep, and cannot be recomputed because "
            "they wait for a KV transfer or for streamed input.",
            len(holders),
        )
        # An in-process engine reports no aborts, so its caller would wait for ever.
        if has_busy_loop(engine):
            abort_requests(engine, holders)


def _requests_with_blocks(engine: EngineCore) -> list[str]:
    get_block_ids = engine.scheduler.kv_cache_manager.get_block_ids
    return [name for name in engine.scheduler.requests if any(get_block_ids(name))]
