"""The engine's half of an audit: tell the workers who owns each block, and name the requests.

Cache groups overlay the same bytes, and only the scheduler knows which group a block belongs to.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import cache_groups_of
from kvscrub.plugin.compat.protocols import EngineCore, KVCacheManager
from kvscrub.plugin.engine.limits import check_workers_can_clear
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.audit import Audit, CacheScan, Finding, LayerBlocks
from kvscrub.plugin.messages.rpc import call_workers


def audit(engine: EngineCore) -> list[Audit] | str:
    """Return an audit for each worker, or why the cache cannot be read."""
    if reason := check_workers_can_clear(engine):
        return reason
    manager = engine.scheduler.kv_cache_manager
    tables = {name: manager.get_block_ids(name) for name in engine.scheduler.requests}
    scans = call_workers(engine, worker_calls.scan, *_free_and_live_blocks(manager, tables))

    found = (blocks.block_ids.tolist() for scan in scans for blocks in scan.non_finite)
    non_finite: set[int] = set().union(*found) if tables else set()
    holders: dict[int, list[str]] = defaultdict(list)
    for request_id, table in tables.items() if non_finite else ():
        for block_id in non_finite.intersection(chain.from_iterable(table)):
            holders[block_id].append(request_id)
    index = engine.vllm_config.parallel_config.data_parallel_index
    return [_to_audit(scan, index, holders) for scan in scans]


def _free_and_live_blocks(
    manager: KVCacheManager, tables: Mapping[str, Sequence[list[int]]]
) -> tuple[IdArray, dict[int, IdArray]]:
    """Return the blocks that are neither held nor cached, and each cache group's other ones."""
    blocks = manager.block_pool.blocks
    hashes = list(map(attrgetter("block_hash"), blocks))
    is_cached = np.fromiter(map(bool, hashes), np.bool_, len(blocks))
    is_held = np.fromiter(map(attrgetter("ref_cnt"), blocks), np.bool_, len(blocks))

    num_groups = len(manager.coordinator.single_type_managers)
    is_live = np.zeros((num_groups, len(blocks)), dtype=np.bool_)
    is_live[cache_groups_of(filter(None, hashes)), is_cached] = True
    for table in tables.values():
        for group, block_ids in enumerate(table):
            is_live[group, block_ids] = True
    is_free = ~(is_cached | is_held)
    is_free[NULL_BLOCK] = is_live[:, NULL_BLOCK] = False
    return np.flatnonzero(is_free), dict(enumerate(map(np.flatnonzero, is_live)))


def _to_audit(scan: CacheScan, engine_index: int, holders: Mapping[int, list[str]]) -> Audit:
    """Split the blocks that a worker found by the requests that hold them."""

    def findings(found: list[LayerBlocks], holders: Mapping[int, list[str]]) -> Iterator[Finding]:
        for layers, block_ids in found:
            by_holders = defaultdict(list)
            if holders:
                for block_id in block_ids.tolist():
                    by_holders[tuple(holders.get(block_id, ()))].append(block_id)
            else:
                by_holders[()] = block_ids.tolist()
            for requests, blocks in by_holders.items():
                yield Finding(
                    engine=engine_index,
                    rank=scan.rank,
                    layers=layers.copy(),
                    blocks=blocks,
                    requests=list(requests),
                )

    return Audit(
        free_with_data=list(findings(scan.free_with_data, holders={})),
        non_finite=list(findings(scan.non_finite, holders)),
        null_block=list(findings(scan.null_block, holders={})),
        unread_layers=scan.unread_layers,
    )
