"""Drops the prefix hashes when the workers have slept without the engine's knowledge.

vLLM's own `sleep` drops them first. RL frameworks call the workers' `sleep` and `wake_up` directly.
"""

import weakref

from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_after_worker_calls, call_workers
from kvscrub.plugin.patching import call_before


def drop_hashes_after_sleep(engine: EngineCore) -> None:
    """Ask the workers wherever they can have woken since the last step. No step pays for it."""
    weak_engine: EngineCore = weakref.proxy(engine)

    def after_worker_call(is_own_call: bool) -> None:
        if not is_own_call:
            _drop_hashes_if_lost(weak_engine)

    def before_request(request: object) -> None:
        if not weak_engine.scheduler.has_unfinished_requests():
            _drop_hashes_if_lost(weak_engine)

    call_after_worker_calls(engine, after_worker_call)
    # The other two are for a caller that reaches the workers without going through the engine.
    call_before(engine, "resume_scheduler", lambda: _drop_hashes_if_lost(weak_engine))
    if engine.vllm_config.model_config.enable_sleep_mode:
        call_before(engine.scheduler, "add_request", before_request)


def _drop_hashes_if_lost(engine: EngineCore) -> None:
    """Running requests have lost their blocks too, so they are recomputed."""
    if not any(call_workers(engine.model_executor, worker_calls.take_lost_contents)):
        return
    pool = engine.scheduler.kv_cache_manager.block_pool
    cached = {block.block_id for block in pool.blocks if block.block_hash is not None}
    if not (cached or engine.scheduler.running):
        return
    logger.info("kvscrub resets the prefix cache, because the workers have slept.")
    try:
        engine.reset_prefix_cache(reset_running_requests=True, reset_connector=False)
    except RuntimeError:
        pool.evict_blocks(cached)
        logger.warning(
            "kvscrub dropped the prefix hashes, but a KV transfer or a request with streamed input "
            "still holds blocks whose contents were lost in sleep. Its answer will be wrong."
        )
