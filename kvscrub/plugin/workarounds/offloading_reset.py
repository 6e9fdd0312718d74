"""Lets an `OffloadingConnector` be reset while its stores are running.

Before 0.26, its requests go on listing the jobs that a reset drops, and the next step stops the
engine with a `KeyError`. Before 0.34, a second reset with no step in between fails an assertion.
Each fix changes nothing on a release without its fault, and 0.35 is left alone.

This can go when 0.34 is the oldest supported release.
"""

from collections.abc import Callable

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.connector_internals import offloaded_requests
from kvscrub.plugin.compat.protocols import KVConnector


def reset_during_stores(
    connector: KVConnector, reset_cache: Callable[[], bool | None]
) -> bool | None:
    """Make `reset_cache` safe while stores run, and when it is called twice between two steps."""
    path = f"connector_scheduler.{connector_probes.OFFLOADING_JOBS_TO_FLUSH.name}"
    to_flush: set[int] = require(connector, path)
    from_earlier_reset = set(to_flush)
    to_flush.clear()
    try:
        result = reset_cache()
    finally:
        to_flush.update(from_earlier_reset)
    requests = offloaded_requests(connector)
    for request_id, state in list(requests.items()):
        if state.transfer_jobs and state.req.is_finished():
            del requests[request_id]
        state.transfer_jobs.clear()
    return result
