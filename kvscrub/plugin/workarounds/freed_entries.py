"""Points a worker's block table at the null block wherever a window has freed a block.

The scheduler frees a block that has left a request's window, and does not tell the workers. A
kernel can still load that block as part of a tile and weigh it by zero, so a NaN that its next
owner writes there spreads to the request. Chunked local attention never loads such a block.

The engine sends the part of the scheduler's own table that has changed. So a worker never has to
work out where a window begins, which depends on drafts that may yet be rejected.

For sliding windows, this can go when 0.34 is the oldest supported release, and the runners for a
310P and for prefill context parallelism mask their tables as V2 does from 0.33. No release masks
the gap that reference sliding window attention (R-SWA) frees.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import NamedTuple

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.block_tables import shorten_row
from kvscrub.plugin.compat.protocols import KVCacheBlock, Scheduler, SchedulerOutput
from kvscrub.plugin.patching import Attachment, replaced


class _Rewrite(NamedTuple):
    """Replaces the end of one row of a block table."""

    request_index: int
    """The request's place among the step's cached requests."""
    group: int
    start: int
    block_ids: list[int]
    """The scheduler's ids from `start` on, with those that the step adds."""


_REWRITES: Attachment[Sequence[_Rewrite]] = Attachment("table_rewrites")
"""Kept on a step's `scheduled_cached_reqs`, because some runners rebuild the step itself."""


def groups_with_windows(scheduler: Scheduler) -> list[int]:
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    module = import_module("vllm.v1.core.single_type_kv_cache_manager")
    sliding: type = require(module, "SlidingWindowManager")
    return [
        group
        for group, manager in enumerate(managers)
        if isinstance(manager, sliding) or probes.REFERENCE_WINDOW.exists_on(manager)
    ]


class FreedEntries:
    """In the engine: adds to each step what these groups' windows have freed for its requests."""

    def __init__(self, scheduler: Scheduler, groups: Collection[int]) -> None:
        self._windows = [_Window(scheduler, group) for group in groups]

    def add_to_step(self, step: SchedulerOutput) -> None:
        if rewrites := [rewrite for window in self._windows for rewrite in window.follow(step)]:
            _REWRITES.set(step.scheduled_cached_reqs, rewrites)


class _Window:
    """Finds the entries of one cache group that have become null since the workers got them."""

    def __init__(self, scheduler: Scheduler, group: int) -> None:
        manager = scheduler.kv_cache_manager.coordinator.single_type_managers[group]
        self._group = group
        self._requests = scheduler.requests
        self._tables: Mapping[str, Sequence[KVCacheBlock]] = require(manager, "req_to_blocks")
        self._block_size: int = require(manager, "block_size")
        self._keeps_prompt = probes.REFERENCE_WINDOW.exists_on(manager)
        self._next_to_go: dict[str, int] = {}
        """For each request, the entry that the window frees next. It frees them in order."""

    def follow(self, step: SchedulerOutput) -> list[_Rewrite]:
        """Return a rewrite for each row that has a newly null entry. Call it once for each step."""
        cached, next_to_go, tables = step.scheduled_cached_reqs, self._next_to_go, self._tables
        for request_id in step.finished_req_ids:
            next_to_go.pop(request_id, None)
        # The step has the whole tables of these requests.
        for request in step.scheduled_new_reqs:
            self._begin(request.req_id)
        for request_id in probes.RESUMED_REQUESTS.read(cached) or ():
            self._begin(request_id)

        rewrites = []
        for index, request_id in enumerate(cached.req_ids):
            blocks, start = tables[request_id], next_to_go[request_id]
            if start < len(blocks) and blocks[start].is_null:
                next_to_go[request_id] = _first_held(blocks, start)
                block_ids = [block.block_id for block in blocks[start:]]
                rewrites.append(_Rewrite(index, self._group, start, block_ids))
        return rewrites

    def _begin(self, request_id: str) -> None:
        kept = require(self._requests[request_id], "num_prompt_tokens") if self._keeps_prompt else 0
        kept_blocks = -(-kept // self._block_size)
        self._next_to_go[request_id] = _first_held(self._tables[request_id], kept_blocks)


def _first_held(blocks: Sequence[KVCacheBlock], start: int) -> int:
    while start < len(blocks) and blocks[start].is_null:
        start += 1
    return start


def update_with_freed_entries(
    runner: ModelRunner, update: Callable[[SchedulerOutput], object], step: SchedulerOutput
) -> object:
    """In a worker: have the runner's `update` write the step's rewrites as it appends new ids.

    That takes no launch or copy of kvscrub's own, and works wherever a runner keeps its tables.
    """
    cached = step.scheduled_cached_reqs
    if not _REWRITES.is_set(cached):
        return update(step)
    # Work on a copy, because an engine in this process goes on using the step.
    appended = list(cached.new_block_ids)
    for index, group, start, block_ids in _REWRITES.get(cached):
        by_group = list(appended[index] or [[] for _ in runner.kv_cache_config.kv_cache_groups])
        old_length = start + len(block_ids) - len(by_group[group])
        if start < old_length:
            shorten_row(runner, cached.req_ids[index], group, old_length, start)
            by_group[group] = block_ids
            appended[index] = tuple(by_group)
    with replaced(cached, "new_block_ids", appended):
        return update(step)
