"""Lets a block leave the prefix cache while a `SimpleCPUOffloadConnector` is storing it.

When the store ends, newer releases fail an assertion if the block has lost its prefix hash, and
older ones keep the copy under the old hash. kvscrub evicts a block because its bytes are bad.

This can go when that connector itself discards such a store.
"""

from collections.abc import Callable
from itertools import compress

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.connectors import with_members
from kvscrub.plugin.compat.protocols import BlockPool, KVConnector
from kvscrub.plugin.patching import wrap


def discard_stores_of_evicted_blocks(connector: KVConnector, gpu_pool: BlockPool) -> None:
    for member in with_members(connector):
        manager = connector_probes.SIMPLE_OFFLOAD_SCHEDULER.read(member)
        if connector_probes.SIMPLE_STORE_COMPLETION.exists_on(manager):
            _filter_completed_stores(manager, gpu_pool)


def _filter_completed_stores(manager: object, gpu_pool: BlockPool) -> None:
    cpu_pool: BlockPool = require(manager, "cpu_block_pool")

    def complete_those_still_cached(
        complete: Callable[..., None],
        gpu_block_ids: list[int],
        cpu_block_ids: list[int],
        *more_for_each_block: list[object] | None,
    ) -> None:
        is_cached = [gpu_pool.blocks[block_id].block_hash is not None for block_id in gpu_block_ids]
        for gpu_id, cpu_id, keep in zip(gpu_block_ids, cpu_block_ids, is_cached, strict=True):
            if not keep:
                cpu_pool.blocks[cpu_id].reset_hash()
                cpu_pool.free_blocks([cpu_pool.blocks[cpu_id]])
                gpu_pool.free_blocks([gpu_pool.blocks[gpu_id]])
        lists = gpu_block_ids, cpu_block_ids, *more_for_each_block
        complete(*(items and list(compress(items, is_cached)) for items in lists))

    wrap(manager, connector_probes.SIMPLE_STORE_COMPLETION.name, complete_those_still_cached)
