"""The engine's side: it decides, for all workers at once, whether kvscrub takes over."""

import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kvscrub.adapters.errors import KVScrubError
from kvscrub.plugin.limits import scheduler_limits
from kvscrub.plugin.patching import MissingHookError, require, wrap
from kvscrub.plugin.scheduler import list_new_blocks
from kvscrub.plugin.settings import Mode, Settings
from kvscrub.plugin.status import WorkerStatus

# Under vLLM's logger, so that its handlers and levels apply.
logger = logging.getLogger("vllm.kvscrub")


class UnprotectedWorkerError(KVScrubError, RuntimeError):
    pass


def patch(module: ModuleType) -> None:
    """Hook two points inside `EngineCore.__init__`.

    That method itself cannot be wrapped: in an engine's own process it is what loads the plugin.
    """
    engine_class = require(module, "EngineCore")
    require(module, "SchedulerOutput.new_block_ids_to_zero")
    if not _methods_use(engine_class, "scheduler"):
        raise MissingHookError("EngineCore.scheduler")
    wrap(engine_class, "_initialize_kv_caches", _configure_workers_first)
    engine_class.scheduler = property(_get_scheduler, _set_scheduler)


def _methods_use(owner: type, attribute: str) -> bool:
    methods = [member for member in vars(owner).values() if hasattr(member, "__code__")]
    return any(attribute in method.__code__.co_names for method in methods)


def _configure_workers_first(
    initialize: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any
) -> Any:
    settings = engine._kvscrub_settings = Settings.from_environment()
    if settings.mode is not Mode.OFF:
        # Sent, not read there: Ray does not pass these variables on to its workers.
        try:
            engine.collective_rpc("kvscrub_configure", args=(settings,))
        except Exception as error:
            raise UnprotectedWorkerError(
                "kvscrub is not loaded in every worker. Install it on every node, and list it "
                "in VLLM_PLUGINS where that is set, or set KVSCRUB_MODE=off to run without it."
            ) from error
    return initialize(engine, *args, **kwargs)


def _get_scheduler(engine: Any) -> Any:
    return engine._kvscrub_scheduler


def _set_scheduler(engine: Any, scheduler: Any) -> None:
    engine._kvscrub_scheduler = scheduler
    if require(engine, "_kvscrub_settings").mode is not Mode.OFF:
        _take_over(engine, scheduler)


def _take_over(engine: Any, scheduler: Any) -> None:
    """Runs when the cache has its final size and no request has been scheduled."""
    workers: list[WorkerStatus] = engine.collective_rpc("kvscrub_status")
    limits = [limit for worker in workers for limit in worker["limits"]]
    if not limits and not any(worker["bytes_per_block"] for worker in workers):
        engine.collective_rpc("kvscrub_stand_by", args=([],))
        logger.info("kvscrub: this model has no cache, so there is nothing to clear.")
        return

    if limits := list(dict.fromkeys(limits)) or scheduler_limits(scheduler):
        engine.collective_rpc("kvscrub_stand_by", args=(limits,))
        logger.warning(
            "kvscrub is NOT protecting this engine, and leaves vLLM's own zeroing as it is: %s.",
            "; ".join(limits),
        )
        return

    num_blocks = require(scheduler, "kv_cache_manager.block_pool.num_gpu_blocks")
    workers = engine.collective_rpc("kvscrub_start", args=(num_blocks,))
    list_new_blocks(scheduler)
    largest = max(workers, key=lambda worker: worker["bytes_per_block"])
    logger.info(
        "kvscrub: back end %s, mode %s, %d bytes per block.",
        largest["backend"],
        largest["mode"],
        largest["bytes_per_block"],
    )
