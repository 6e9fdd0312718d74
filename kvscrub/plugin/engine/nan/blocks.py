"""Finds where in a request's blocks a NaN begins, and takes the bad blocks out of the cache."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvscrub.plugin.compat.engine import (
    block_sizes,
    blocks_by_request,
    copy_destinations,
    split_block_hash,
)
from kvscrub.plugin.compat.protocols import (
    EngineCore,
    KVCacheManager,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.nan import Layer
from kvscrub.plugin.messages.ranks import gather
from kvscrub.plugin.messages.rpc import call_workers


class Block(NamedTuple):
    """A block that has a request's tokens from `start` up to `end`, or its state after them."""

    block_id: int
    group: int
    start: int
    end: int
    is_own: bool
    """Whether the request holds it or has just written it. If not, it only has the same hash."""


@dataclass(frozen=True)
class RequestScan:
    blocks: list[Block]
    non_finite: dict[Block, Layer]
    """The blocks that hold a NaN or an infinity, each with the first layer that does."""
    is_complete: bool
    """Whether every layer could be searched."""

    @property
    def first_bad_block(self) -> Block | None:
        return min(self.non_finite, key=lambda b: (b.end, self.non_finite[b]), default=None)

    def bad_block_ids(self, from_token: int) -> set[int]:
        """Return the blocks to evict: the non-finite ones, and those that reach past `from_token`.

        A finite block that is not the request's own stays cached, since it may be the sound copy
        that other requests share, unless some layer could not be searched.
        """
        return {
            block.block_id
            for block in self.blocks
            if block in self.non_finite
            or (block.end > from_token and (block.is_own or not self.is_complete))
        }

    def ids_whose_holders_must_restart(self, hit_tokens: int) -> set[int]:
        """Return the non-finite blocks, and those that the request computed from a bad block.

        The latter can be finite, because attention can turn a NaN into a number.
        """
        first = self.first_bad_block
        from_token = max(hit_tokens, first.start if first else 0)
        return {
            block.block_id
            for block in self.blocks
            if block in self.non_finite or (block.is_own and block.end > from_token)
        }


def scan_requests(
    engine: EngineCore, requests: Sequence[Request], steps: Sequence[SchedulerOutput]
) -> list[RequestScan]:
    """Search the requests' blocks on every worker, after the steps in flight have written them.

    `steps` has the step with the NaN and the later ones. They can leave a request's data in cached
    blocks that it does not hold: a prefill checkpoint, a copy of its state, or a window's past.
    """
    manager, sent = engine.scheduler.kv_cache_manager, blocks_by_request(steps)
    copies = set[int]().union(*map(copy_destinations, steps))
    blocks_of_each = [
        _blocks_of(request, manager, copies.union(sent.get(request.request_id, ())))
        for request in requests
    ]
    by_group: dict[int, set[int]] = defaultdict(set)
    for blocks in blocks_of_each:
        for block in blocks:
            by_group[block.group].add(block.block_id)
    sorted_ids = {group: sorted(block_ids) for group, block_ids in by_group.items()}
    own = call_workers(engine, worker_calls.find_nans, sorted_ids)
    scans = [scan for some in gather(engine.vllm_config, "search for a NaN", own) for scan in some]

    first_layers: dict[int, Layer] = {}
    # JSON has no named tuples, and only strings for keys.
    for layers, _ in scans:
        for key, fields in layers.items():
            block_id, layer = int(key), Layer(*fields)
            first_layers[block_id] = min(layer, first_layers.get(block_id, layer))
    return [
        RequestScan(
            blocks,
            {
                block: first_layers[block.block_id]
                for block in blocks
                if block.block_id in first_layers
            },
            is_complete=all(is_complete for _, is_complete in scans),
        )
        for blocks in blocks_of_each
    ]


def running_holders(scheduler: Scheduler, block_ids: set[int]) -> list[Request]:
    """Return the running requests that hold any of these blocks.

    Pooling requests are left to meet the NaN, because V1 keeps their partial results on preemption.
    """
    manager = scheduler.kv_cache_manager
    if not any(manager.block_pool.blocks[block_id].ref_cnt for block_id in block_ids):
        return []
    return [
        request
        for request in scheduler.running
        if request.pooling_params is None
        and not all(map(block_ids.isdisjoint, manager.get_block_ids(request.request_id)))
    ]


class CachedBlocks:
    """Remembers blocks with their prefix hashes, to tell later which are still the same."""

    def __init__(self, manager: KVCacheManager, block_ids: Collection[int]) -> None:
        blocks = (manager.block_pool.blocks[block_id] for block_id in block_ids)
        self._hashes = [(block, block.block_hash) for block in blocks if block.block_hash]

    def still_cached(self) -> set[int]:
        return {block.block_id for block, before in self._hashes if block.block_hash == before}


def _blocks_of(request: Request, manager: KVCacheManager, written: set[int]) -> list[Block]:
    """Return the blocks that the request holds, and the others that have its prefix hashes.

    Those of the others that are in `written` count as its own.
    """
    by_id = {block.block_id: block for block in _cached_blocks_of(request, manager, written)}
    tables = manager.get_blocks(request.request_id).blocks
    for group, (table, size) in enumerate(zip(tables, block_sizes(manager), strict=True)):
        for index, block in enumerate(table):
            if not block.is_null:
                start = index * size
                by_id[block.block_id] = Block(block.block_id, group, start, start + size, True)
    return list(by_id.values())


def _cached_blocks_of(
    request: Request, manager: KVCacheManager, written: set[int]
) -> Iterator[Block]:
    pool = manager.block_pool
    # Of several blocks with one hash, the pool's lookup returns only the first.
    written_by_hash: dict[tuple[bytes, int], list[int]] = defaultdict(list)
    for block_id in written:
        if hash_and_group := pool.blocks[block_id].block_hash:
            written_by_hash[split_block_hash(hash_and_group)].append(block_id)
    for group, size in enumerate(block_sizes(manager)):
        for index, block_hash in enumerate(request.block_hashes):
            found = [block.block_id for block in pool.get_cached_block(block_hash, [group]) or ()]
            end = (index + 1) * pool.hash_block_size
            for block_id in (*found, *written_by_hash.get((block_hash, group), ())):
                yield Block(block_id, group, (end - 1) // size * size, end, block_id in written)
