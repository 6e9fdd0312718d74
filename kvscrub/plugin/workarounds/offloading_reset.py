"""Lets an `OffloadingConnector` be reset while its stores are running.

Before 0.26, its requests go on listing the jobs that a reset drops, and the next step stops the
engine with a `KeyError`. Before 0.34, a second reset with no step in between fails an assertion.
Each fix changes nothing on a release without its fault, and 0.35 is left alone.

This can go when 0.34 is the oldest supported release.
"""

from collections.abc import Callable

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.protocols import KVConnector
from kvscrub.plugin.patching import wrap


def allow_reset_during_stores(connector: KVConnector) -> None:
    """Make `reset_cache` safe while stores run, and when it is called twice between two steps."""
    offloading = require(connector, "connector_scheduler")
    if not connector_probes.OFFLOADING_JOBS.exists_on(offloading):
        return

    def reset_and_forget_jobs(reset_cache: Callable[[], bool | None]) -> bool | None:
        to_flush: set[int] = require(offloading, connector_probes.OFFLOADING_JOBS_TO_FLUSH.name)
        from_earlier_reset = set(to_flush)
        to_flush.clear()
        try:
            result = reset_cache()
        finally:
            to_flush.update(from_earlier_reset)
        requests = require(offloading, connector_probes.OFFLOADING_REQUESTS.name)
        for request_id, state in list(requests.items()):
            if state.transfer_jobs and state.req.is_finished():
                del requests[request_id]
            state.transfer_jobs.clear()
        return result

    wrap(connector, "reset_cache", reset_and_forget_jobs)
