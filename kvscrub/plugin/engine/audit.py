"""The engine's half of an audit: tell the workers who owns each block, and name the requests.

Cache groups overlay the same bytes, and only the scheduler knows which group a block belongs to.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from kvscrub.plugin.compat.engine import cache_group_of
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.free_mode import is_free_and_uncached
from kvscrub.plugin.engine.limits import check_workers_can_clear
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.audit import Audit, CacheScan, Finding, LayerBlocks
from kvscrub.plugin.messages.rpc import call_workers


def audit(engine: EngineCore) -> list[Audit] | str:
    """Return an audit for each worker, or why the cache cannot be read."""
    if reason := check_workers_can_clear(engine):
        return reason
    manager = engine.scheduler.kv_cache_manager
    live: dict[int, set[int]] = defaultdict(set)
    holders: dict[int, list[str]] = defaultdict(list)
    for request_id in engine.scheduler.requests:
        for group, blocks in enumerate(manager.get_blocks(request_id).blocks):
            for block_id in {block.block_id for block in blocks if not block.is_null}:
                live[group].add(block_id)
                holders[block_id].append(request_id)
    free = []
    for block in manager.block_pool.blocks:
        if is_free_and_uncached(block):
            free.append(block.block_id)
        elif block.block_hash is not None:
            live[cache_group_of(block.block_hash)].add(block.block_id)

    live_by_group = {group: sorted(block_ids) for group, block_ids in live.items()}
    scans = call_workers(engine, worker_calls.scan, free, live_by_group)
    index = engine.vllm_config.parallel_config.data_parallel_index
    return [_to_audit(scan, index, holders) for scan in scans]


def _to_audit(scan: CacheScan, engine_index: int, holders: Mapping[int, list[str]]) -> Audit:
    """Split the blocks that a worker found by the requests that hold them."""

    def findings(found: list[LayerBlocks]) -> Iterator[Finding]:
        for layers, block_ids in found:
            by_holders = defaultdict(list)
            for block_id in block_ids:
                by_holders[tuple(holders.get(block_id, ()))].append(block_id)
            for requests, blocks in by_holders.items():
                yield Finding(
                    engine=engine_index,
                    rank=scan.rank,
                    layers=list(layers),
                    blocks=blocks,
                    requests=list(requests),
                )

    return Audit(
        free_with_data=list(findings(scan.free_with_data)),
        non_finite=list(findings(scan.non_finite)),
        unread_layers=scan.unread_layers,
    )
