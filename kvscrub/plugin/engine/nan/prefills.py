"""Has the workers search a request's attention blocks after each step of its prefill.

The logits do not show every NaN. When FlashAttention 3 splits a long context among several
programs, it leaves out a split whose sum is NaN, and the answer is finite but wrong.
"""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import can_queue_calls
from kvscrub.plugin.compat.protocols import EngineCore, SchedulerOutput
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import gather, union_of_ranks
from kvscrub.plugin.messages.rpc import call_workers, start_call


@dataclass
class Search:
    tables: dict[str, Sequence[list[int]]]
    """Each request's block ids in each cache group, as they were when the step was scheduled."""
    answers: Future[list[list[int]]] | None = None


class PrefillSearches:
    def __init__(self, engine: EngineCore) -> None:
        self._engine: EngineCore = weakref.proxy(engine)
        self._can_queue = can_queue_calls(engine.model_executor)
        own = call_workers(engine, worker_calls.searched_groups)
        self._groups = set[int]().union(*chain(*gather(engine.vllm_config, "start", own)))
        self.prefilling: set[str] = set()
        """The requests that have been admitted, until the last chunk of their prefill."""
        self.by_step: dict[int, Search] = {}
        """By the `id` of a step in flight."""

    def plan(self, step: SchedulerOutput) -> None:
        """Note the blocks of the prefills in a step that has just been scheduled."""
        scheduler = self._engine.scheduler
        in_step = self.prefilling.intersection(step.num_scheduled_tokens)
        if in_step and self._groups:
            get_block_ids = scheduler.kv_cache_manager.get_block_ids
            self.by_step[id(step)] = Search({name: get_block_ids(name) for name in in_step})
        self.prefilling = {
            name
            for name in self.prefilling
            if name in scheduler.requests and scheduler.requests[name].is_prefill_chunk
        }

    def start_planned(self) -> None:
        """Queue each search behind its step, before a later step can reuse the blocks."""
        if self._can_queue:
            for search in self.by_step.values():
                search.answers = search.answers or self._start(search)

    def finish(self, step: SchedulerOutput) -> set[str]:
        """Return the requests that had a NaN in their blocks when this step ended."""
        if (search := self.by_step.pop(id(step), None)) is None:
            return set()
        own = set[int]().union(*(search.answers or self._start(search)).result())
        if not (bad_blocks := union_of_ranks(self._engine.vllm_config, own)):
            return set()
        return {
            name
            for name, table in search.tables.items()
            if not bad_blocks.isdisjoint(chain(*table))
        }

    def _start(self, search: Search) -> Future[list[list[int]]]:
        blocks: dict[int, IdArray] = {}
        for group in self._groups:
            # Requests that share a prefix have its blocks searched once.
            ids = set[int]().union(*(table[group] for table in search.tables.values()))
            if ids := ids - {NULL_BLOCK}:
                blocks[group] = np.fromiter(ids, np.int32, len(ids))
        executor = self._engine.model_executor
        return start_call(executor, worker_calls.search_attention, blocks, self._can_queue)
