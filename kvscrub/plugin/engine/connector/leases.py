"""Keeps free mode away from the blocks of a NIXL lease that has run out.

vLLM then frees the blocks, but a late peer can still read them, and is not always told. It gets
the right bytes until the blocks are reused. After a clear it would get zeros, with no error.
"""

import time
from collections.abc import Mapping, Sequence

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.engine import call_before_connector_metadata, call_before_release
from kvscrub.plugin.compat.protocols import (
    KVCacheBlock,
    KVConnector,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.patching import call_after


def track_expired_leases(scheduler: Scheduler, connectors: Sequence[KVConnector]) -> set[int]:
    """Return a set that always has the blocks whose lease ran out, and that were not reused since.

    Only the workers know whether the peer renewed a lease, so go by its first deadline.
    """
    manager = scheduler.kv_cache_manager
    deadlines: dict[str, float] = {}
    expired: set[int] = set()

    def watch(connector: KVConnector) -> None:
        path = f"connector_scheduler.{connector_probes.NIXL_NEW_LEASES.name}"
        require(connector, path)

        def note_leases(scheduler_output: SchedulerOutput) -> None:
            new_leases: Mapping[str, float] = require(connector, path)
            deadlines.update(new_leases)

        call_before_connector_metadata(connector, note_leases)

    def note_release(request: Request) -> None:
        if deadlines.pop(request.request_id, float("inf")) <= time.perf_counter():
            expired.update(*manager.get_block_ids(request.request_id))

    def note_reuse(blocks: list[KVCacheBlock]) -> None:
        expired.difference_update(block.block_id for block in blocks)

    for connector in connectors:
        watch(connector)
    if connectors:
        call_before_release(scheduler, note_release)
        call_after(manager.block_pool, "get_new_blocks", note_reuse)
    return expired
