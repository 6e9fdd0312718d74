"""A worker's answer to `kvscrub.status`."""

from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.messages.nan import Outcome
from kvscrub.plugin.messages.status import WorkerStatus, nothing_cleared, status_when_off
from kvscrub.plugin.worker.state import STATE


def status(wrapper: WorkerWrapperBase) -> WorkerStatus:
    if not STATE.is_set(wrapper):
        return status_when_off(wrapper.global_rank)
    state = STATE.get(wrapper)
    # While kvscrub is disabled, a zeroer serves only resets and audits, and is not reported.
    zeroer = None if state.limits else state.zeroer
    # The zeroer's own limits mean partial protection. They are left out until it is enabled,
    # because at start-up the engine disables kvscrub for any limit that it sees.
    limits = list(zeroer.limits if zeroer and state.is_enabled else state.limits)
    details = zeroer.details if zeroer else {}
    if state.connector is not None:
        limits += state.connector.limits
        details = details | state.connector.details

    counts = nothing_cleared()
    counts["reset"].update(state.cleared_by_reset)
    if state.zeroer is not None:
        counts["allocate"].update(state.zeroer.cleared_as_new)
        counts["free"].update(state.zeroer.cleared_as_freed)
        counts["nan"].update(state.zeroer.cleared_after_nan)
    return WorkerStatus(
        rank=wrapper.global_rank,
        mode=state.settings.mode.value,
        protected=not limits,
        limits=limits,
        backend=zeroer.backend if zeroer else None,
        details=details | {"graph_guard": "on"} if state.has_graph_guard else details,
        bytes_per_block=zeroer.bytes_per_block if zeroer else 0,
        blocks_cleared=sum(count["blocks"] for count in counts.values()),
        bytes_cleared=sum(count["bytes"] for count in counts.values()),
        cleared_by_cause=counts,
        on_nan=state.settings.on_nan.value,
        nan_requests={outcome.value: state.nan_requests[outcome] for outcome in Outcome},
    )
