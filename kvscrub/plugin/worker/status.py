"""A worker's answer to `kvscrub.status`."""

from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.versions import warning_if_untested
from kvscrub.plugin.messages.nan import Outcome
from kvscrub.plugin.messages.status import WorkerStatus, status_when_off
from kvscrub.plugin.settings import OnNan, OnUpdate
from kvscrub.plugin.worker.cache import is_cache_available
from kvscrub.plugin.worker.state import STATE
from kvscrub.plugin.worker.zeroer import follow_new_tensors


def status(wrapper: WorkerWrapperBase) -> WorkerStatus:
    if not STATE.is_set(wrapper):
        return status_when_off(wrapper.worker.rank)
    state = STATE.get(wrapper)
    if is_cache_available(wrapper):
        follow_new_tensors(state, wrapper.worker.model_runner)
    # While kvscrub is disabled, a zeroer serves only resets and audits, and is not reported.
    zeroer = None if state.limits else state.zeroer
    limits = state.present_limits
    details = zeroer.details if zeroer else {}
    if state.connector is not None:
        details = details | state.connector.details
    if (reader := state.reader) and not state.nans_unhandled_because:
        # Only then does the engine have each prefill's blocks read.
        searched = reader.num_searched_layers if reader.is_quick or state.settings.verify else 0
        coverage = f"{searched} of {reader.num_attention_layers} attention layers"
        details = details | {"nan_search": coverage}
    if state.logits_check is not None:
        details = details | state.logits_check.details
    on_nan = state.settings.on_nan
    nan_requests = {outcome.value: state.nan_requests[outcome] for outcome in Outcome}
    if state.nans_unhandled_because:
        on_nan, nan_requests = OnNan.OFF, {}
        details = details | {"nan_recovery": f"off, because {state.nans_unhandled_because}"}
    if state.untested is None:
        port = integration_for(wrapper.vllm_config.device_config.device_type)
        state.untested = list(filter(None, [warning_if_untested(), port.check_release()]))

    backend = zeroer.backend if zeroer else None
    settings = state.settings.describe(backend=backend, on_nan=on_nan, verify="off")
    if state.limits:
        settings |= {"mode": "disabled", "on_update": OnUpdate.KEEP.value}

    counts = {cause: count.copy() for cause, count in state.counts.by_cause.items()}
    return WorkerStatus(
        rank=wrapper.worker.rank,
        mode=state.settings.mode.value,
        protected=not limits,
        limits=limits,
        untested=state.untested.copy(),
        backend=backend,
        details=details | {"graph_guard": "on"} if state.graph_guard else details,
        bytes_per_block=zeroer.bytes_per_block if zeroer else 0,
        blocks_cleared=sum(count["blocks"] for count in counts.values()),
        bytes_cleared=sum(count["bytes"] for count in counts.values()),
        cleared_by_cause=counts,
        on_nan=on_nan.value,
        nan_requests=nan_requests,
        verify="off",
        verified_blocks={},
        corrupt_blocks={},
        unverified_loads=0,
        pauses=[],
        retention_seconds=state.settings.retention_seconds,
        cached_blocks=0,
        oldest_cached_seconds=None,
        unsalted_requests=None,
        settings=settings,
    )
