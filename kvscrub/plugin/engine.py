"""The engine's side: it decides, for all workers at once, whether kvscrub takes over."""

import logging
from types import ModuleType
from typing import Any

from kvscrub.adapters.errors import KVScrubError
from kvscrub.integration.hooks import require
from kvscrub.plugin import auditor, pausing, resetter
from kvscrub.plugin.freeing import FreedBlocks, clear_when_idle
from kvscrub.plugin.limits import scheduler_limits
from kvscrub.plugin.patching import after_assignment
from kvscrub.plugin.releases.early_frees import prevent_early_frees
from kvscrub.plugin.releases.tested import warning_if_untested
from kvscrub.plugin.scheduler import list_freed_blocks, list_new_blocks
from kvscrub.plugin.settings import Mode, Settings
from kvscrub.plugin.status import WorkerStatus

# Under vLLM's logger, so that its handlers and levels apply.
logger = logging.getLogger("vllm.kvscrub")


class UnprotectedWorkerError(KVScrubError, RuntimeError):
    pass


def patch(module: ModuleType) -> None:
    """Hook two assignments in `EngineCore.__init__`.

    Wrapping methods would not do. In an engine's own process `__init__` is what loads the plugin,
    and Ray copies every method onto its actor's class before that.
    """
    engine_class = require(module, "EngineCore")
    require(module, "SchedulerOutput.new_block_ids_to_zero")
    after_assignment(engine_class, "model_executor", _configure_workers)
    after_assignment(engine_class, "scheduler", _take_over)
    for method in (
        pausing.kvscrub_take_turn,
        pausing.kvscrub_end_turn,
        pausing.kvscrub_hold,
        pausing.kvscrub_release,
        resetter.kvscrub_reset_obstacle,
        resetter.kvscrub_drop_hashes,
        resetter.kvscrub_empty,
        auditor.kvscrub_audit,
    ):
        setattr(engine_class, method.__name__, method)


def _configure_workers(engine: Any, executor: Any) -> None:
    """Runs when the workers have loaded the model and have no cache yet."""
    settings = engine._kvscrub_settings = Settings.from_environment()
    if settings.mode is Mode.OFF:
        return
    # Sent, not read there: Ray does not pass these variables on to its workers.
    try:
        executor.collective_rpc("kvscrub_configure", args=(settings,))
    except Exception as error:
        executor.shutdown()
        raise UnprotectedWorkerError(
            "kvscrub is not loaded in every worker. Install it on every node, and list it "
            "in VLLM_PLUGINS where that is set, or set KVSCRUB_MODE=off to run without it."
        ) from error


def _take_over(engine: Any, scheduler: Any) -> None:
    """Runs when the cache has its final size and no request has been scheduled."""
    engine._kvscrub_holds = pausing.Holds(scheduler)
    mode = require(engine, "_kvscrub_settings").mode
    if mode is Mode.OFF:
        return
    num_blocks = require(scheduler, "kv_cache_manager.block_pool.num_gpu_blocks")
    if not require(scheduler, "kv_cache_manager.coordinator.single_type_managers"):
        engine.collective_rpc("kvscrub_stand_by", args=([], num_blocks))
        logger.info("kvscrub: this model has no cache, so there is nothing to clear.")
        return

    workers: list[WorkerStatus] = engine.collective_rpc("kvscrub_status")
    if limits := _limits_of(workers) + scheduler_limits(scheduler):
        engine.collective_rpc("kvscrub_stand_by", args=(limits, num_blocks))
        logger.warning(
            "kvscrub is NOT protecting this engine, and leaves vLLM's own zeroing as it is: %s.",
            "; ".join(limits),
        )
        return

    workers = engine.collective_rpc("kvscrub_start", args=(num_blocks,))
    prevent_early_frees(scheduler)
    list_new_blocks(scheduler, with_groups=any(engine.collective_rpc("kvscrub_needs_groups")))
    if mode is Mode.FREE:
        freed = FreedBlocks(scheduler.kv_cache_manager.block_pool)
        list_freed_blocks(scheduler, freed)
        clear_when_idle(engine, freed)
    largest = max(workers, key=lambda worker: worker["bytes_per_block"])
    logger.info(
        "kvscrub: back end %s, mode %s, %d bytes per block.",
        largest["backend"],
        largest["mode"],
        largest["bytes_per_block"],
    )
    if untested := warning_if_untested():
        logger.warning(untested)
    if limits := _limits_of(workers):
        logger.warning("kvscrub protects this engine only in part: %s.", "; ".join(limits))


def _limits_of(workers: list[WorkerStatus]) -> list[str]:
    return list(dict.fromkeys(limit for worker in workers for limit in worker["limits"]))
