"""The audit in the engine. Groups overlay the same bytes, and only it knows whose a block is."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvscrub.plugin.audit import Audit, Finding
from kvscrub.plugin.freeing import is_abandoned
from kvscrub.plugin.resetter import why_cache_is_out_of_reach
from kvscrub.plugin.scan import Scan, Sighting


def kvscrub_audit(engine: Any) -> list[Audit] | str:
    """One audit for each worker, or an obstacle. The scans queue behind any step in flight."""
    from vllm.v1.core.kv_cache_utils import get_group_id

    if obstacle := why_cache_is_out_of_reach(engine):
        return obstacle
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
        if is_abandoned(block):
            free.append(block.block_id)
        elif block.block_hash is not None:
            live[get_group_id(block.block_hash)].add(block.block_id)

    live_by_group = {group: sorted(block_ids) for group, block_ids in live.items()}
    scans: list[Scan] = engine.collective_rpc("kvscrub_scan", args=(free, live_by_group))
    index = engine.vllm_config.parallel_config.data_parallel_index
    return [_audit_of(scan, index, holders) for scan in scans]


def _audit_of(scan: Scan, engine_index: int, holders: Mapping[int, list[str]]) -> Audit:
    def findings(sightings: Sequence[Sighting]) -> list[Finding]:
        return [
            Finding(
                engine=engine_index,
                rank=scan.rank,
                layers=list(layers),
                blocks=blocks,
                requests=list(requests),
            )
            for layers, block_ids in sightings
            for requests, blocks in _split(block_ids, lambda i: tuple(holders.get(i, ()))).items()
        ]

    return Audit(
        free_with_data=findings(scan.free_with_data),
        non_finite=findings(scan.non_finite),
        unread_layers=scan.unread_layers,
    )


def _split(
    block_ids: list[int], key: Callable[[int], tuple[str, ...]]
) -> dict[tuple[str, ...], list[int]]:
    parts = defaultdict(list)
    for block_id in block_ids:
        parts[key(block_id)].append(block_id)
    return parts
