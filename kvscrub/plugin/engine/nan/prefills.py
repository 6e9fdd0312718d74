"""Has the workers search a request's attention blocks after each step of its prefill.

The logits do not show every NaN. When FlashAttention 3 splits a long context among several
programs, it leaves out a split whose sum is NaN, and the answer is finite but wrong.
"""

import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import block_sizes, can_queue_calls, make_room_for_step_and_call
from kvscrub.plugin.compat.protocols import EngineCore, SchedulerOutput
from kvscrub.plugin.engine.connector.plan import ConnectorPlan
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import gather, union_over_ranks
from kvscrub.plugin.messages.rpc import call_workers, start_call


@dataclass
class Search:
    tables: dict[str, Sequence[list[int]]]
    """Each request's block ids in each cache group, as they were when the step was scheduled.

    They are in the step's order, in which a request can hit what an earlier one writes.
    """
    first_tokens: dict[str, int]
    """The position of the first token that the step computes for each request."""
    answers: Future[list[list[int]]] | None = None


class PrefillSearches:
    """The caller adds each admitted request to `prefilling`, and then uses the three methods.

    It calls one only if `prefilling` or `by_step` has an entry, so a decode step pays no call.
    """

    def __init__(self, engine: EngineCore, plan: ConnectorPlan | None) -> None:
        self._engine: EngineCore = weakref.proxy(engine)
        self._can_queue = can_queue_calls(engine.model_executor)
        self._spares_blocks = plan is not None and plan.spares_blocks
        own = call_workers(engine, worker_calls.searched_groups)
        self._groups = set[int]().union(*chain(*gather(engine.vllm_config, "start", own)))
        self.prefilling: set[str] = set()
        self.by_step: dict[int, Search] = {}
        """By the `id` of a step in flight."""

    def plan(self, step: SchedulerOutput) -> None:
        """Record the blocks of a new step's prefills, and drop ended prefills from `prefilling`."""
        requests = self._engine.scheduler.requests
        first_tokens = {
            name: requests[name].num_computed_tokens - num_tokens
            for name, num_tokens in step.num_scheduled_tokens.items()
            if name in self.prefilling
        }
        if first_tokens and self._groups:
            tables = {name: self._blocks_of(name) for name in first_tokens}
            self.by_step[id(step)] = Search(tables, first_tokens)
        self.prefilling = {
            name for name in self.prefilling if name in requests and requests[name].is_prefill_chunk
        }

    def queue_planned(self) -> None:
        """Send the last step's search before the next step, which could reuse its blocks.

        If the executor cannot queue a call, leave it to `finish`.
        """
        if self._can_queue:
            make_room_for_step_and_call(self._engine)
            for search in self.by_step.values():
                search.answers = search.answers or self._start(search)

    def finish(self, step: SchedulerOutput) -> set[str]:
        """Start the step's search if need be, wait for it, and return the requests with a NaN."""
        if (search := self.by_step.pop(id(step), None)) is None:
            return set()
        own = set[int]().union(*(search.answers or self._start(search)).result())
        if not (bad_blocks := union_over_ranks(self._engine.vllm_config, own)):
            return set()
        return set(self._readers_of(set(bad_blocks), search))

    def _readers_of(self, bad_blocks: set[int], search: Search) -> Iterator[str]:
        """Yield the requests that read a bad block, or one that the step computed from it."""
        manager = self._engine.scheduler.kv_cache_manager
        sizes = block_sizes(manager)
        for name, tables in search.tables.items():
            read = bad_blocks.intersection(chain(*tables))
            # A search that was not queued ran after later steps, which may have reused a block.
            if not self._can_queue and read:
                read.intersection_update(chain(*manager.get_block_ids(name)))
            if not read:
                continue
            yield name
            with_sizes = list(zip(tables, sizes, strict=True))
            first_bad_token = min(
                index * size
                for table, size in with_sizes
                for index, block_id in enumerate(table)
                if block_id in read
            )
            from_token = max(first_bad_token, search.first_tokens[name])
            for table, size in with_sizes:
                bad_blocks.update(set(table[from_token // size :]) - {NULL_BLOCK})

    def _blocks_of(self, request_id: str) -> Sequence[list[int]]:
        manager = self._engine.scheduler.kv_cache_manager
        tables = manager.get_block_ids(request_id)
        if not self._spares_blocks:
            return tables
        # Until a spared block is full, it has an earlier request's bytes.
        tokens = self._engine.scheduler.requests[request_id].num_computed_tokens
        sizes = block_sizes(manager)
        return [table[: tokens // size] for table, size in zip(tables, sizes, strict=True)]

    def _start(self, search: Search) -> Future[list[list[int]]]:
        blocks: dict[int, IdArray] = {}
        for group in self._groups:
            # Requests that share a prefix have its blocks searched once.
            ids = set[int]().union(*(table[group] for table in search.tables.values()))
            if ids := ids - {NULL_BLOCK}:
                blocks[group] = np.fromiter(ids, np.int32, len(ids))
        executor = self._engine.model_executor
        return start_call(executor, worker_calls.search_attention, blocks, self._can_queue)
