"""Keeps free mode away from the blocks of a lease that has run out.

vLLM then frees the blocks, but a late peer can still read them, and is not always told. It gets
the right bytes until the blocks are reused. After a clear it would get zeros, with no error.
"""

import time
from collections.abc import Callable, Sequence
from math import inf

from kvscrub.integration.connectors import Lease
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.engine import call_before_release
from kvscrub.plugin.compat.protocols import (
    KVCacheBlock,
    KVConnector,
    Request,
    Scheduler,
)
from kvscrub.plugin.patching import call_after, wrap


def track_expired_leases(
    scheduler: Scheduler, leases: Sequence[tuple[KVConnector, Lease]]
) -> set[int]:
    """Return a set that always has the blocks whose lease ran out, and that were not reused since.

    No connector tells the scheduler whether the peer renewed a lease, so go by its first deadline.
    """
    manager = scheduler.kv_cache_manager
    deadlines: dict[str, float] = {}
    expired: set[int] = set()

    def watch(connector: KVConnector, lease: Lease) -> None:
        def finish_and_note(
            finish: Callable[..., tuple[bool, object]], request: Request, *args: object
        ) -> tuple[bool, object]:
            start, name = time.perf_counter(), request.request_id
            keeps_blocks, for_peer = finish(request, *args)
            if keeps_blocks:
                deadlines[name] = min(deadlines.get(name, inf), start + lease(connector, name))
            return keeps_blocks, for_peer

        wrap(connector, "request_finished", finish_and_note)
        if connector_probes.HYBRID_REQUEST_FINISHED.exists_on(connector):
            wrap(connector, connector_probes.HYBRID_REQUEST_FINISHED.name, finish_and_note)

    def note_release(request: Request) -> None:
        if deadlines.pop(request.request_id, inf) <= time.perf_counter():
            expired.update(*manager.get_block_ids(request.request_id))

    def note_reuse(blocks: list[KVCacheBlock]) -> None:
        expired.difference_update(block.block_id for block in blocks)

    for connector, lease in leases:
        watch(connector, lease)
    if leases:
        call_before_release(scheduler, note_release)
        call_after(manager.block_pool, "get_new_blocks", note_reuse)
    return expired
