"""A worker's start-up: `configure`, vLLM allocates the cache, then `enable` or `disable`."""

from contextlib import suppress
from importlib import metadata

from kvscrub.adapters.discovery import vendor_for
from kvscrub.adapters.errors import InvalidValueError
from kvscrub.integration.attributes import MissingHookError
from kvscrub.plugin.compat.bindings import Bindings
from kvscrub.plugin.compat.block_tables import groups_with_masked_tables, require_row_lengths
from kvscrub.plugin.compat.protocols import LoRARequest, WorkerWrapperBase
from kvscrub.plugin.compat.runner import install_zeroer, limit_for_unknown_runner
from kvscrub.plugin.compat.slot_layout import SlotLayout
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.messages.connector import ConnectorStatus
from kvscrub.plugin.messages.weights import OnWrite, WeightsDigest, WriteFlag
from kvscrub.plugin.settings import ON_NAN, OnNan, Settings
from kvscrub.plugin.workarounds import graph_guard, pooled_chunks
from kvscrub.plugin.worker import patches
from kvscrub.plugin.worker.cache import clear_null_block
from kvscrub.plugin.worker.connector import TransferOrder
from kvscrub.plugin.worker.offload import member_at
from kvscrub.plugin.worker.slot_gaps import GapZeroer
from kvscrub.plugin.worker.state import STATE, WorkerState
from kvscrub.plugin.worker.weights import WeightWatcher
from kvscrub.plugin.worker.zeroer import build_zeroer


def configure(wrapper: WorkerWrapperBase, settings: Settings, kvscrub_version: str) -> None:
    """Store the engine's settings, and hook the allocation of the cache and the shutdown."""
    if (own_version := metadata.version("kvscrub")) != kvscrub_version:
        raise InvalidValueError(
            f"this worker has kvscrub {own_version}, and its engine has {kvscrub_version}"
        )
    state = WorkerState(settings)
    if settings.on_nan is OnNan.OFF:
        state.nans_unhandled_because = f"{ON_NAN} is off"
    STATE.set(wrapper, state)
    patches.install(wrapper)


def vendor(wrapper: WorkerWrapperBase, device_type: str) -> str | None:
    found = vendor_for(device_type)
    return found.name if found else None


def enable(
    wrapper: WorkerWrapperBase, num_blocks: int, connector_status: ConnectorStatus | None
) -> None:
    """Install the prepared zeroer in the runner, and the graph guard if the runner needs it."""
    state, runner = STATE.get(wrapper), wrapper.worker.model_runner
    zeroer = state.zeroer
    if zeroer is None:
        raise MissingHookError("call of WorkerWrapperBase.initialize_from_config")
    if zeroer.num_blocks != num_blocks:
        # An extensible cache has memory behind fewer blocks than it reserved addresses for.
        zeroer = build_zeroer(state, runner, num_blocks)
    state.connector = connector_status
    if connector_status is not None and (connector := worker_connector()) is not None:
        state.transfer_order = TransferOrder(connector, runner.device)
        details = connector_status.details | state.transfer_order.details
        state.connector = connector_status._replace(details=details)
    state.zeroer_attributes = install_zeroer(runner, zeroer)
    if graph_guard.is_needed(runner):
        state.graph_guard = graph_guard.GraphGuard(runner)
    state.is_enabled = True
    _start(wrapper, num_blocks)
    if state.settings.clears_freed_blocks:
        # vLLM's warm-up has written to blocks that no request will ever free.
        zeroer.clear_all()
    clear_null_block(wrapper)


def disable(
    wrapper: WorkerWrapperBase, limits: list[str], num_blocks: int, allows_reset: bool
) -> None:
    """Drop the prepared zeroer, and leave the runner's own zeroing as it is."""
    state = STATE.get(wrapper)
    state.close_zeroer()
    state.limits, state.allows_reset = limits, allows_reset
    _start(wrapper, num_blocks)


def stop_handling_nans(wrapper: WorkerWrapperBase, reason: str) -> None:
    state = STATE.get(wrapper)
    state.stop_checking_for_nans(reason)
    # A corrupt block is repaired by the same preemption as a NaN.
    if state.settings.verify is False or not state.is_enabled:
        state.rewinder = None


def needs_groups(wrapper: WorkerWrapperBase) -> bool:
    zeroer = STATE.get(wrapper).zeroer
    return zeroer is not None and zeroer.needs_groups


def accept_freed_entries(wrapper: WorkerWrapperBase, groups: list[int]) -> list[int]:
    runner = wrapper.worker.model_runner
    unmasked = sorted(set(groups).difference(groups_with_masked_tables(runner)))
    for group in unmasked:
        require_row_lengths(runner, group)
    STATE.get(wrapper).rewrites_block_tables = bool(unmasked)
    patches.install(wrapper)
    return unmasked


def start_zeroing_gaps(wrapper: WorkerWrapperBase, member: int) -> bool:
    try:
        layout = SlotLayout(member_at(member))
    except MissingHookError:
        return False
    zeroers = STATE.get(wrapper).gap_zeroers
    if layout.can_have_gaps and member not in zeroers:
        zeroers[member] = GapZeroer(layout)
        patches.install(wrapper)
    return True


def watch_weights(wrapper: WorkerWrapperBase, on_write: OnWrite | str) -> None:
    state = STATE.get(wrapper)
    # An engine whose scheduler is replaced starts kvscrub again, and the patches stay in place.
    state.weights = state.weights or WeightWatcher(wrapper.worker)
    state.weights.assume_checkpoint()
    if isinstance(on_write, str):
        # A worker on another host, or of another user, cannot open the file.
        with suppress(FileNotFoundError, PermissionError):
            state.weights.on_write = WriteFlag(on_write).note_write
    else:
        state.weights.on_write = on_write
    patches.install(wrapper)


def digest_weights(wrapper: WorkerWrapperBase) -> WeightsDigest | None:
    watcher = STATE.get(wrapper).weights
    return watcher.digest() if watcher else None


def digest_adapter(wrapper: WorkerWrapperBase, adapter: LoRARequest) -> str | None:
    watcher = STATE.get(wrapper).weights
    return watcher.adapter_digest(adapter) if watcher and watcher.lora_manager else None


def _start(wrapper: WorkerWrapperBase, num_blocks: int) -> None:
    """Set up what a reset and an audit need, which work even if kvscrub is disabled."""
    state, runner = STATE.get(wrapper), wrapper.worker.model_runner
    state.num_blocks, state.has_started = num_blocks, True
    if state.planned_blocks:
        state.bindings = Bindings(runner)
    if state.allows_reset and not limit_for_unknown_runner(runner):
        state.drops_pooled_chunks = pooled_chunks.is_needed(runner)
    patches.install(wrapper)
