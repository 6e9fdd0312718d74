"""Has the workers search a request's attention blocks after each step of its prefill.

The logits do not show every NaN. When FlashAttention 3 splits a long context among several
programs, it leaves out a split whose sum is NaN, and the answer is finite but wrong.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, compress, count

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import (
    block_sizes,
    blocks_sent_for,
    can_queue_calls,
    make_room_for_step_and_call,
)
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.steps import PrefillSearch, Step, Steps
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import gather, union_over_ranks
from kvscrub.plugin.messages.rpc import call_workers, start_call


class PrefillSearches:
    """The caller adds each admitted request to `prefilling`."""

    def __init__(self, engine: EngineCore, steps: Steps, skips_some_clears: bool) -> None:
        self._engine, self._steps = engine, steps
        self._can_queue = can_queue_calls(engine.model_executor)
        self._skips_some_clears = skips_some_clears
        own = call_workers(engine, worker_calls.searched_groups)
        self._groups = set[int]().union(*chain(*gather(engine.vllm_config, "start", own)))
        self.prefilling: set[str] = set()

    def plan(self, step: Step) -> None:
        """Record the blocks of a new step's prefills, and drop ended prefills from `prefilling`."""
        requests = self._engine.scheduler.requests
        first_tokens = {
            name: requests[name].num_computed_tokens - num_tokens
            for name, num_tokens in step.output.num_scheduled_tokens.items()
            if name in self.prefilling
        }
        if first_tokens and self._groups:
            tables = {name: self._blocks_of(name) for name in first_tokens}
            step.search = PrefillSearch(tables, first_tokens)
        self.prefilling = {
            name for name in self.prefilling if name in requests and requests[name].is_prefill_chunk
        }

    def send_planned(self) -> None:
        """Queue the last step's search behind it. If the executor cannot, leave it to `finish`."""
        for step in self._steps.in_flight:
            if step.search and self._can_queue:
                make_room_for_step_and_call(self._engine)
                step.search.answers = step.search.answers or self._start(step.search)

    def finish(self, step: Step) -> set[str]:
        """Start the step's search if need be, wait for it, and return the requests with a NaN."""
        if (search := step.search) is None:
            return set()
        own = set[int]().union(*(search.answers or self._start(search)).result())
        if not (bad_blocks := union_over_ranks(self._engine.vllm_config, own)):
            return set()
        return set(self._readers_of(set(bad_blocks), search))

    def blocks_written(self, step: Step, request_ids: set[str]) -> set[int]:
        """Return the blocks that the step's prefills wrote for these requests, ended or not."""
        if (search := step.search) is None:
            return set()
        sizes, written = block_sizes(self._engine.scheduler.kv_cache_manager), set[int]()
        for name in request_ids.intersection(search.tables):
            tables = list(zip(search.tables[name], sizes, strict=True))
            read = (table[: search.first_tokens[name] // size] for table, size in tables)
            sent = blocks_sent_for({name}, [step.output])
            written |= sent.union(*search.tables[name]).difference(*read)
        return written - {NULL_BLOCK}

    def _readers_of(self, bad_blocks: set[int], search: PrefillSearch) -> Iterator[str]:
        """Yield the requests that read a bad block, or one that the step computed from it."""
        manager = self._engine.scheduler.kv_cache_manager
        sizes = block_sizes(manager)
        for name, tables in search.tables.items():
            read = bad_blocks
            # A search that was not queued ran after later steps, which may have reused a block.
            if not self._can_queue:
                read = read.intersection(chain(*manager.get_block_ids(name)))
            with_sizes = list(zip(tables, sizes, strict=True))
            first_bad_tokens = [
                next(compress(count(0, size), map(read.__contains__, table)))
                for table, size in with_sizes
                if not read.isdisjoint(table)
            ]
            if not first_bad_tokens:
                continue
            yield name
            from_token = max(min(first_bad_tokens), search.first_tokens[name])
            for table, size in with_sizes:
                bad_blocks.update(set(table[from_token // size :]) - {NULL_BLOCK})

    def _blocks_of(self, request_id: str) -> Sequence[list[int]]:
        manager = self._engine.scheduler.kv_cache_manager
        tables = manager.get_block_ids(request_id)
        if not self._skips_some_clears:
            return tables
        # Until a block that was not cleared is full, it has an earlier request's bytes.
        tokens = self._engine.scheduler.requests[request_id].num_computed_tokens
        sizes = block_sizes(manager)
        return [table[: tokens // size] for table, size in zip(tables, sizes, strict=True)]

    def _start(self, search: PrefillSearch) -> Future[list[list[int]]]:
        blocks: dict[int, IdArray] = {}
        for group in self._groups:
            # Requests that share a prefix have its blocks searched once.
            ids = set[int]().union(*(table[group] for table in search.tables.values()))
            if ids := ids - {NULL_BLOCK}:
                blocks[group] = np.fromiter(ids, np.int32, len(ids))
        executor = self._engine.model_executor
        return start_call(executor, worker_calls.search_attention, blocks, self._can_queue)
