"""Lets a block leave the prefix cache while a `SimpleCPUOffloadConnector` is storing it.

When the store ends, newer releases fail an assertion if the block has lost its prefix hash, and
older ones keep the copy under the old hash. kvscrub evicts a block because its bytes are bad.

This can go when that connector itself discards such a store.
"""

from collections.abc import Callable
from itertools import compress

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import BlockPool


def complete_if_cached(
    offloading: object,
    gpu_pool: BlockPool,
    complete: Callable[..., None],
    gpu_block_ids: list[int],
    cpu_block_ids: list[int],
    *more_for_each_block: list[object] | None,
) -> None:
    cpu_pool: BlockPool = require(offloading, "cpu_block_pool")
    is_cached = [gpu_pool.blocks[block_id].block_hash is not None for block_id in gpu_block_ids]
    for gpu_id, cpu_id, keep in zip(gpu_block_ids, cpu_block_ids, is_cached, strict=True):
        if not keep:
            cpu_pool.blocks[cpu_id].reset_hash()
            cpu_pool.free_blocks([cpu_pool.blocks[cpu_id]])
            gpu_pool.free_blocks([gpu_pool.blocks[gpu_id]])
    lists = gpu_block_ids, cpu_block_ids, *more_for_each_block
    complete(*(items and list(compress(items, is_cached)) for items in lists))
