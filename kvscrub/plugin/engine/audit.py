"""The engine's half of an audit: tell the workers who owns each block, and name the requests.

Cache groups overlay the same bytes, and only the scheduler knows which group a block belongs to.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import cache_groups_of
from kvscrub.plugin.compat.protocols import EngineCore, KVCacheManager
from kvscrub.plugin.engine.ledger import DISABLED, Ledger
from kvscrub.plugin.engine.support import check_workers_can_clear
from kvscrub.plugin.engine.verifier import Verifier
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.audit import Audit, Finding, LayerBlocks
from kvscrub.plugin.messages.forget import Tenant
from kvscrub.plugin.messages.rpc import call_workers


def audit(
    engine: EngineCore, ledger: Ledger, verifier: Verifier | None, tenant: Tenant | None
) -> Audit | str:
    """Return the audit of every block or of one tenant's, or why the cache cannot be read."""
    if reason := check_workers_can_clear(engine):
        return reason
    if tenant is not None and not ledger.is_kept:
        return DISABLED
    selected = slice(None) if tenant is None else ledger.blocks_of(tenant)
    manager = engine.scheduler.kv_cache_manager
    tables = {name: manager.get_block_ids(name) for name in engine.scheduler.requests}
    blocks = _sort_blocks(manager, tables, selected)
    scans = call_workers(engine, worker_calls.scan, blocks.free, blocks.live_by_group)

    _, oldest = ledger.count_and_oldest(selected)
    num_verified, by_rank = verifier.audit(selected) if verifier else (0, {})
    corrupt = {rank: [LayerBlocks([], block_ids)] for rank, block_ids in by_rank.items()}

    holders = _holders_of(chain(*(scan.non_finite for scan in scans), *corrupt.values()), tables)
    index = engine.vllm_config.parallel_config.data_parallel_index
    return Audit(
        free_with_data=[f for s in scans for f in _findings(index, s.rank, s.free_with_data, {})],
        non_finite=[f for s in scans for f in _findings(index, s.rank, s.non_finite, holders)],
        null_block=[f for s in scans for f in _findings(index, s.rank, s.null_block, {})],
        corrupt=[f for rank, its in corrupt.items() for f in _findings(index, rank, its, holders)],
        verified_blocks=num_verified,
        unread_layers=[layer for scan in scans for layer in scan.unread_layers],
        cached_blocks=blocks.num_only_cached,
        oldest_cached_seconds=oldest,
        held_blocks=blocks.num_held,
    )


class _SortedBlocks(NamedTuple):
    free: IdArray
    """Neither held nor cached."""
    live_by_group: dict[int, IdArray]
    num_only_cached: int
    num_held: int


def _sort_blocks(
    manager: KVCacheManager, tables: Mapping[str, Sequence[list[int]]], selected: IdArray | slice
) -> _SortedBlocks:
    """Sort the selected blocks into the free ones, and each cache group's held or cached ones."""
    blocks = manager.block_pool.blocks
    hashes = list(map(attrgetter("block_hash"), blocks))
    is_cached = np.fromiter(map(bool, hashes), np.bool_, len(blocks))
    is_held = np.fromiter(map(attrgetter("ref_cnt"), blocks), np.bool_, len(blocks))
    is_selected = np.zeros(len(blocks), dtype=np.bool_)
    is_selected[selected] = True
    is_selected[NULL_BLOCK] = False

    num_groups = len(manager.coordinator.single_type_managers)
    is_live = np.zeros((num_groups, len(blocks)), dtype=np.bool_)
    is_live[cache_groups_of(filter(None, hashes)), is_cached] = True
    for table in tables.values():
        for group, block_ids in enumerate(table):
            is_live[group, block_ids] = True
    return _SortedBlocks(
        free=np.flatnonzero(is_selected & ~(is_cached | is_held)),
        live_by_group=dict(enumerate(map(np.flatnonzero, is_selected & is_live))),
        num_only_cached=int(np.count_nonzero(is_selected & is_cached & ~is_held)),
        num_held=int(np.count_nonzero(is_selected & is_held)),
    )


def _holders_of(
    found: Iterable[LayerBlocks], tables: Mapping[str, Sequence[list[int]]]
) -> dict[int, list[str]]:
    block_ids = set[int]().union(*(blocks.block_ids.tolist() for blocks in found if tables))
    holders: dict[int, list[str]] = defaultdict(list)
    for request_id, table in tables.items() if block_ids else ():
        for block_id in block_ids.intersection(chain.from_iterable(table)):
            holders[block_id].append(request_id)
    return holders


def _findings(
    engine_index: int, rank: int, found: list[LayerBlocks], holders: Mapping[int, list[str]]
) -> Iterator[Finding]:
    """Split the blocks that a worker found by the requests that hold them."""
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
                rank=rank,
                layers=layers.copy(),
                blocks=blocks,
                requests=list(requests),
            )
