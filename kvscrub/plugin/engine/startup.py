"""The engine decides at start-up, for all of its workers at once, whether kvscrub is enabled."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from types import ModuleType

from kvscrub.integration.attributes import require
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat.protocols import EngineCore, Executor, Scheduler
from kvscrub.plugin.engine import support
from kvscrub.plugin.engine.between_steps import BetweenSteps
from kvscrub.plugin.engine.checksums.checker import Checker
from kvscrub.plugin.engine.checksums.scope import settle_scope
from kvscrub.plugin.engine.heartbeat import HeartbeatResponder
from kvscrub.plugin.engine.patches import PATCHES, engine_patches
from kvscrub.plugin.engine.pause import Pauses
from kvscrub.plugin.engine.relay import Relay
from kvscrub.plugin.engine.scrubber import Scrubber
from kvscrub.plugin.engine.steps import Steps
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import engine_calls, worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.messages.strict import StrictModeError
from kvscrub.plugin.patching import Attachment, Patches, after_assignment
from kvscrub.plugin.registration import NOT_LOADED
from kvscrub.plugin.settings import Mode, OnNan, Settings, describe_misspelt_names
from kvscrub.plugin.workarounds.freed_entries import FreedEntries, groups_with_windows

SCRUBBER: Attachment[Scrubber] = Attachment("scrubber")
_SETTINGS: Attachment[Settings] = Attachment("settings")


def patch_engine(module: ModuleType) -> None:
    engine_class: type[EngineCore] = require(module, "EngineCore")
    require(module, "SchedulerOutput.new_block_ids_to_zero")
    # Hook assignments, because it is too late to wrap methods. In an engine's own process the
    # constructor is what loads the plugin, and Ray has copied the methods to its actor by then.
    after_assignment(engine_class, "model_executor", configure_workers)
    after_assignment(engine_class, "scheduler", install_features)


def configure_workers(engine: EngineCore, executor: Executor) -> None:
    """Send the settings to the workers, because Ray does not copy our environment to them.

    This runs when the workers have loaded the model, before they allocate the cache.
    """
    settings = Settings.from_environment()
    _SETTINGS.set(engine, settings)
    if settings.mode is Mode.OFF:
        return
    for misspelt in describe_misspelt_names():
        logger.warning("kvscrub: %s.", misspelt)
    version, device_type = metadata.version("kvscrub"), engine.vllm_config.device_config.device_type
    with _shutting_down_on_error(executor):
        try:
            call_workers(executor, worker_calls.configure, settings, version)
        except Exception as error:
            raise support.UnprotectedWorkerError(
                f"kvscrub is not loaded in every worker, or not in version {version}. Install that "
                "version on every node, and list it in VLLM_PLUGINS where that is set, or set "
                "KVSCRUB_MODE=off to run without it."
            ) from error
        support.require_one_vendor(executor, device_type)
        integration_for(device_type).check_release()


def install_features(engine: EngineCore, scheduler: Scheduler) -> None:
    """This runs when the cache has its final size, before the first request is scheduled."""
    # A plugin can replace the scheduler after the constructor has ended.
    PATCHES.get_or(engine, Patches()).uninstall()
    settings = _SETTINGS.get(engine)
    if settings.mode is Mode.OFF:
        _add_handlers_while_off(engine)
        return
    with _shutting_down_on_error(engine.model_executor):
        if require(scheduler, "kv_cache_manager.coordinator.single_type_managers"):
            scrubber = _start_with_cache(engine, settings)
        else:
            scrubber = _start_without_cache(engine, settings)
        SCRUBBER.set(engine, scrubber)
        PATCHES.set(engine, Patches(engine_patches(scrubber)))
        PATCHES.get(engine).install()
    _add_handlers(engine, scrubber)


def _start_with_cache(engine: EngineCore, settings: Settings) -> Scrubber:
    """Enable kvscrub on every worker, or on none if any worker or the scheduler has a limit."""
    plan = ConnectorPlan(engine.scheduler.get_kv_connector(), engine.vllm_config, settings)
    scrubber = Scrubber(engine, settings, plan)
    num_blocks = scrubber.ledger.pool.num_gpu_blocks
    limits = support.worker_limits(engine) + support.scheduler_limits(engine)
    allows_reset = not limits and plan.allows_reset
    limits += plan.reasons_to_disable()
    support.require_settings_can_work(engine, settings, limits, plan)
    if limits:
        call_workers(engine, worker_calls.disable, limits, num_blocks, allows_reset)
        _settle_nan_handling(scrubber, limits)
        _settle_checksums(scrubber, limits)
        logger.warning(
            "kvscrub is NOT protecting this engine, and leaves vLLM's own zeroing as it is: %s. "
            "NaN recovery is off too, and so are checksums. After an update of the weights, new "
            "requests can hit the old blocks.",
            "; ".join(limits),
        )
        return scrubber

    call_workers(engine, worker_calls.enable, num_blocks, plan.status(engine))
    support.require_self_test_passes(engine)
    _start_zeroing_gaps(scrubber)
    about_nans = _settle_nan_handling(scrubber, limits)
    checker = _settle_checksums(scrubber, limits)
    workers = call_workers(engine, worker_calls.status)
    if settings.strict and (limits := support.distinct_limits(workers)):
        raise StrictModeError(limits)
    with_groups = any(call_workers(engine, worker_calls.needs_groups))
    scrubber.enable(with_groups, _freed_entries(engine), checker)
    _log_enabled(workers, f"{about_nans} Checksums are {scrubber.status.about_checksums}.")
    return scrubber


def _start_without_cache(engine: EngineCore, settings: Settings) -> Scrubber:
    """There is nothing to clear or to transfer, but a NaN is still handled."""
    settings = replace(settings, strict=False, retention_seconds=None)
    plan = ConnectorPlan(None, engine.vllm_config, settings)
    limits = support.worker_limits(engine)
    support.require_settings_can_work(engine, settings, limits, plan)
    scrubber = Scrubber(engine, settings, plan)
    call_workers(engine, worker_calls.disable, [], scrubber.ledger.pool.num_gpu_blocks, True)
    about_nans = _settle_nan_handling(scrubber, limits)
    logger.info("kvscrub: this model has no cache, so there is nothing to clear. %s", about_nans)
    scrubber.enable(with_groups=False, freed_entries=None, checker=None)
    return scrubber


def _settle_nan_handling(scrubber: Scrubber, limits: list[str]) -> str:
    """Turn `on_nan` off if it cannot work. Return a sentence for the start-up line."""
    settings, plan = scrubber.settings, scrubber.transfers.plan
    if reason := support.settle_nan_handling(scrubber.engine, settings, limits, plan):
        scrubber.settings = replace(settings, on_nan=OnNan.OFF)
        return f"NaN recovery is off, because {reason}."
    if settings.on_nan is OnNan.ABORT:
        return "A request that meets a NaN ends with an error."
    return "NaN recovery is on."


def _settle_checksums(scrubber: Scrubber, limits: list[str]) -> Checker | None:
    """Return None if no block is ever read, for a checksum or for NaN."""
    engine, settings, plan = scrubber.engine, scrubber.settings, scrubber.transfers.plan
    scope, workers, scrubber.status.about_checksums = settle_scope(engine, settings, limits, plan)
    if not (scope.groups or scope.searched_groups):
        return None
    return Checker(engine, scope, workers, scrubber.ledger, scrubber.steps, plan)


def _start_zeroing_gaps(scrubber: Scrubber) -> None:
    """`SimpleCPUOffloadConnector` needs none of this, because it always writes a whole slot."""
    engine, plan = scrubber.engine, scrubber.transfers.plan
    for pool in scrubber.offload.pools:
        if pool.connector in plan.like_offloading:
            member = plan.members.index(pool.connector)
            by_worker = call_workers(engine, worker_calls.start_zeroing_gaps, member)
            pool.may_keep_bytes_in_gaps = not all(by_worker)


def _freed_entries(engine: EngineCore) -> FreedEntries | None:
    if windows := groups_with_windows(engine.scheduler):
        by_worker = call_workers(engine, worker_calls.accept_freed_entries, windows)
        if unmasked := {group for groups in by_worker for group in groups}:
            return FreedEntries(engine.scheduler, unmasked)
    return None


def _add_handlers(engine: EngineCore, scrubber: Scrubber) -> None:
    verifier = scrubber.verifier
    engine_calls.status.add_handler(engine, scrubber.status.status)
    engine_calls.recent_status.add_handler(engine, scrubber.status.recent_status)
    engine_calls.heartbeat.add_handler(engine, scrubber.responder.heartbeat)
    engine_calls.check_can_reset.add_handler(engine, scrubber.resetter.check_can_reset)
    engine_calls.reset_prefix_cache.add_handler(engine, scrubber.resetter.reset_prefix_cache)
    engine_calls.reset.add_handler(engine, scrubber.resetter.reset)
    engine_calls.check_can_forget.add_handler(engine, scrubber.forgetter.check_can_forget)
    engine_calls.forget.add_handler(engine, scrubber.forgetter.forget)
    engine_calls.drop_tenant_data.add_handler(engine, scrubber.tenant_data.drop)
    engine_calls.drop_received_media.add_handler(engine, scrubber.tenant_data.drop_received_media)
    relay = Relay()
    engine_calls.announce_erasure.add_handler(engine, relay.announce)
    engine_calls.next_erasure.add_handler(engine, relay.next_erasure)
    engine_calls.audit.add_handler(engine, BetweenSteps(scrubber).audit)
    engine_calls.check_request.add_handler(
        engine, verifier.check_request if verifier else _is_sound
    )
    _add_pause_handlers(engine, scrubber.pauses)


def _add_handlers_while_off(engine: EngineCore) -> None:
    """An earlier engine in this process has loaded the plugin. This one may have any scheduler."""
    status = partial(call_workers, engine, worker_calls.status)
    engine_calls.status.add_handler(engine, status)
    engine_calls.recent_status.add_handler(engine, cache(status))
    engine_calls.heartbeat.add_handler(engine, HeartbeatResponder(engine).heartbeat)
    engine_calls.check_can_reset.add_handler(engine, lambda abort: NOT_LOADED)
    engine_calls.check_can_forget.add_handler(engine, lambda tenant: NOT_LOADED)
    engine_calls.audit.add_handler(engine, lambda tenant: NOT_LOADED)
    engine_calls.check_request.add_handler(engine, _is_sound)
    _add_pause_handlers(engine, Pauses(engine, Steps(engine)))


def _is_sound(request_id: str) -> bool:
    """With no checksums, nothing speaks against a request."""
    return True


def _add_pause_handlers(engine: EngineCore, pauses: Pauses) -> None:
    engine_calls.acquire_lock.add_handler(engine, pauses.acquire_lock)
    engine_calls.expire_lock.add_handler(engine, pauses.expire_lock)
    engine_calls.release_lock.add_handler(engine, pauses.release_lock)
    engine_calls.pause.add_handler(engine, pauses.pause)
    engine_calls.holds_pause.add_handler(engine, pauses.holds_pause)
    engine_calls.resume.add_handler(engine, pauses.resume)


def _log_enabled(workers: list[WorkerStatus], about_checks: str) -> None:
    largest = max(workers, key=lambda worker: worker["bytes_per_block"])
    logger.info(
        "kvscrub: back end %s, mode %s, %d bytes per block. %s",
        largest["backend"],
        largest["mode"],
        largest["bytes_per_block"],
        about_checks,
    )
    for untested in dict.fromkeys(line for worker in workers for line in worker["untested"]):
        logger.warning(untested)
    if waiting := largest["details"].get("free_mode"):
        logger.warning("kvscrub: in free mode, %s.", waiting)
    if limits := support.distinct_limits(workers):
        logger.warning("kvscrub protects this engine only in part: %s.", "; ".join(limits))


@contextmanager
def _shutting_down_on_error(executor: Executor) -> Iterator[None]:
    """vLLM would leave the workers running if the engine's constructor raises."""
    try:
        yield
    except Exception:
        executor.shutdown()
        raise
