"""Finds where in a request's blocks a NaN begins, and which blocks were computed after it.

Thousands of requests can share a long prefix with one bad block. So Python code here runs once for
each distinct block or request, and only set operations pass over each request's whole table.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import (
    block_sizes,
    blocks_sent_for,
    copy_destinations,
    split_block_hash,
)
from kvscrub.plugin.compat.protocols import EngineCore, Request, Scheduler, SchedulerOutput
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


class Scan:
    """A search on every worker of some requests' blocks, after the steps in flight.

    It covers the blocks that a request holds, and the other cached blocks with its prefix hashes.
    Of the latter, those that `steps` have written count as its own: a prefill checkpoint, a copy of
    its state, or a window's past. Any other may be the sound copy that other requests share.
    """

    def __init__(
        self, engine: EngineCore, requests: Sequence[Request], steps: Sequence[SchedulerOutput]
    ) -> None:
        """`steps` has the step with the NaN and the later ones."""
        manager = engine.scheduler.kv_cache_manager
        self._pool, self._block_sizes = manager.block_pool, block_sizes(manager)
        self._tables = {one.request_id: manager.get_block_ids(one.request_id) for one in requests}
        self._held = self._held_blocks()
        written = blocks_sent_for(self._tables, steps).union(*map(copy_destinations, steps))
        self._by_hash = self._cached_blocks(requests, written)
        self._own_by_hash = self._select(written - self._held.keys())

        self.non_finite: dict[int, Layer] = {}
        """The blocks that hold a NaN or an infinity, each with the first layer that does."""
        self.is_complete = True
        """Whether every layer could be searched."""
        self._search(engine)
        self._non_finite_by_hash = self._select(set(self.non_finite))
        self._hashes: dict[int, bytes | None] = {}

    def first_bad_block(self, request: Request) -> Block | None:
        """Return the earliest non-finite block that the request holds, or has the hash of."""
        tables = self._tables[request.request_id]
        firsts = (next(filter(self.non_finite.__contains__, table), None) for table in tables)
        found = [self._held[block_id] for block_id in firsts if block_id is not None]
        end = min((block.end for block in found), default=request.num_tokens)
        for block in self._with_hashes(request.block_hashes, self._non_finite_by_hash):
            if block.end > end:
                break
            if block.block_id not in tables[block.group]:
                found.append(block)
                end = block.end
        return min(found, key=lambda b: (b.end, self.non_finite[b.block_id]), default=None)

    def blocks_after(self, request: Request, token: int, only_own: bool) -> Iterator[int]:
        """Return the request's blocks that reach past `token`, which may include the null block.

        With `only_own`, leave out the cached blocks that it neither holds nor has written.
        """
        tables = zip(self._tables[request.request_id], self._block_sizes, strict=True)
        hashes = request.block_hashes[token // self._pool.hash_block_size :]
        cached = self._with_hashes(hashes, self._own_by_hash if only_own else self._by_hash)
        held = (table[token // size :] for table, size in tables)
        return chain(*held, (block.block_id for block in cached))

    def remember_hashes(self) -> None:
        """Note which blocks are cached now, to tell later which are still the same."""
        self._hashes = {b.block_id: self._pool.blocks[b.block_id].block_hash for b in self._all()}

    def still_cached(self, request: Request) -> set[int]:
        before, blocks = self._hashes, self._pool.blocks
        block_ids = self.blocks_after(request, 0, only_own=False)
        return {i for i in block_ids if before.get(i) and blocks[i].block_hash == before[i]}

    def _held_blocks(self) -> dict[int, Block]:
        held, seen = {}, {NULL_BLOCK}
        for tables in self._tables.values():
            for group, (table, size) in enumerate(zip(tables, self._block_sizes, strict=True)):
                # A request's own blocks follow the shared ones, so go backwards.
                num_unseen, index = len(set(table) - seen), len(table)
                while num_unseen:
                    index -= 1
                    if (block_id := table[index]) not in seen:
                        seen.add(block_id)
                        held[block_id] = Block(block_id, group, index * size, (index + 1) * size)
                        num_unseen -= 1
        return held

    def _cached_blocks(
        self, requests: Sequence[Request], written: set[int]
    ) -> dict[bytes, list[Block]]:
        pool = self._pool
        # Of several blocks with one hash, the pool's lookup returns only the first.
        written_by_hash: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        for block_id in written:
            if hash_and_group := pool.blocks[block_id].block_hash:
                written_by_hash[split_block_hash(hash_and_group)].append(block_id)
        by_hash: dict[bytes, list[Block]] = {}
        for request in requests:
            for index in reversed(range(len(request.block_hashes))):
                # A hash covers its whole prefix, so the earlier hashes are known too.
                if (block_hash := request.block_hashes[index]) in by_hash:
                    break
                end, blocks = (index + 1) * pool.hash_block_size, by_hash.setdefault(block_hash, [])
                for group, size in enumerate(self._block_sizes):
                    found = {b.block_id for b in pool.get_cached_block(block_hash, [group]) or ()}
                    found.update(written_by_hash.get((block_hash, group), ()))
                    blocks += (Block(i, group, (end - 1) // size * size, end) for i in found)
        return by_hash

    def _search(self, engine: EngineCore) -> None:
        by_group: dict[int, set[int]] = defaultdict(set)
        for block in self._all():
            by_group[block.group].add(block.block_id)
        sorted_ids = {group: sorted(block_ids) for group, block_ids in by_group.items()}
        own = call_workers(engine, worker_calls.find_nans, sorted_ids)
        for layers, is_complete in chain(*gather(engine.vllm_config, "search for a NaN", own)):
            self.is_complete &= is_complete
            # JSON has no named tuples, and only strings for keys.
            for key, fields in layers.items():
                block_id, layer = int(key), Layer(*fields)
                self.non_finite[block_id] = min(layer, self.non_finite.get(block_id, layer))

    def _all(self) -> Iterator[Block]:
        return chain(self._held.values(), *self._by_hash.values())

    def _select(self, block_ids: set[int]) -> dict[bytes, list[Block]]:
        """Return those of the cached blocks that have these ids, by their hashes."""
        return {
            block_hash: selected
            for block_hash, blocks in self._by_hash.items()
            if (selected := [block for block in blocks if block.block_id in block_ids])
        }

    @staticmethod
    def _with_hashes(hashes: Iterable[bytes], by_hash: dict[bytes, list[Block]]) -> Iterator[Block]:
        return chain.from_iterable(filter(None, map(by_hash.get, hashes if by_hash else ())))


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
