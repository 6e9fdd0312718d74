"""Keeps a clear from landing on the bytes that a connector has loaded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.connector_loads import call_before_load
from kvscrub.plugin.compat.engine import block_sizes, call_before_release
from kvscrub.plugin.compat.protocols import (
    KVCacheBlocks,
    KVConnector,
    KVConnectorOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.engine.zero_list import ZeroList
from kvscrub.plugin.patching import call_before, wrap


def mark_steps_with_loads(connector: KVConnector, with_groups: bool, keep_listed: bool) -> None:
    """Set `StepIds.admits_load`, so that the workers finish the clear before they start the load.

    Args:
        with_groups: Give the groups of the load's blocks, which no block table in the step has yet.
        keep_listed: Put back the blocks that the connector takes off the step's list. UMBP and
            MoRIIO do that so that no clear lands on a load, which the workers' wait ensures.
    """
    loads: list[KVCacheBlocks] = []

    def note_load(request: Request, blocks: KVCacheBlocks, end: int | None) -> None:
        loads.append(blocks)

    def build_then_mark(
        build: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput
    ) -> object:
        step = scheduler_output
        if not (loads or step.new_block_ids_to_zero):
            return build(step)
        before = list(step.new_block_ids_to_zero or ()) if keep_listed else []
        metadata = build(step)
        if keep_listed and (after := step.new_block_ids_to_zero or []) != before:
            step.new_block_ids_to_zero = list(dict.fromkeys(before + after))
        if loads:
            # Mark an empty list too, because an earlier step's clear can still be queued.
            listed = step.new_block_ids_to_zero = StepIds.of(step.new_block_ids_to_zero)
            listed.admits_load = True
            if with_groups:
                listed.groups = _groups_of(set(listed), loads)
            loads.clear()
        return metadata

    call_before_load(connector, note_load)
    wrap(connector, "build_connector_meta", build_then_mark)


def _groups_of(block_ids: set[int], loads: Sequence[KVCacheBlocks]) -> dict[int, int]:
    return {
        block.block_id: group
        for load in loads
        for group, blocks in enumerate(load.blocks)
        for block in blocks
        if block.block_id in block_ids
    }


class _Match(NamedTuple):
    """A connector's answer to `get_num_new_matched_tokens`."""

    end: int
    """The position after the last token that it can load."""
    is_async: bool


class UnorderedLoads:
    """Spares the blocks that a connector may load into.

    Such a load can write before any worker has seen the step, so no wait can order it.
    """

    def __init__(
        self, scheduler: Scheduler, connector: KVConnector, members: Sequence[KVConnector]
    ) -> None:
        """`members` are the connector itself, or those of its members, with unordered loads."""
        self._block_sizes = block_sizes(scheduler.kv_cache_manager)
        self._blocks = scheduler.kv_cache_manager.block_pool.blocks
        self._matches: dict[str, _Match] = {}
        self._synchronous_blocks: set[int] = set()
        self._asynchronous_blocks: set[int] = set()
        self._vllm_spares_loads = probes.RECORD_BLOCKS_FOR_ZEROING.exists_on(
            scheduler.kv_cache_manager
        )
        self._loading: dict[str, list[list[int]]] = {}
        """The block ids, by cache group, of each request whose asynchronous load has not ended."""
        self._invalid: set[int] = set()
        self._never_loaded: dict[str, list[int]] = {}
        """For each request whose load has failed, the blocks to clear when it first runs."""
        for member in members:
            wrap(member, "get_num_new_matched_tokens", self._note_match)
            call_before_load(member, self._note_load)
        call_before(connector, "update_connector_output", self._note_failures)
        call_before_release(scheduler, self._forget)

    def edit(self, zero_list: ZeroList) -> None:
        """Spare the blocks of the step's loads, and add those that a failed load left unfilled."""
        for request_id in self._never_loaded.keys() & zero_list.step.num_scheduled_tokens.keys():
            zero_list.added.update(self._never_loaded.pop(request_id))
        zero_list.spare(self._synchronous_blocks | self._asynchronous_blocks)
        if not self._vllm_spares_loads:
            # Before 0.26, vLLM's own zeroing can erase what an asynchronous load has written.
            zero_list.remove(self._asynchronous_blocks)
        self._synchronous_blocks.clear()
        self._asynchronous_blocks.clear()
        self._matches.clear()

    def _note_match(
        self,
        match: Callable[[Request, int], tuple[int | None, bool]],
        request: Request,
        num_computed_tokens: int,
    ) -> tuple[int | None, bool]:
        num_tokens, is_async = match(request, num_computed_tokens)
        if num_tokens:
            # With several members, cover the widest of their answers.
            other = self._matches.get(request.request_id, _Match(0, False))
            end = max(other.end, num_computed_tokens + num_tokens)
            self._matches[request.request_id] = _Match(end, is_async or other.is_async)
        return num_tokens, is_async

    def _note_load(self, request: Request, blocks: KVCacheBlocks, end: int | None) -> None:
        tables = [[block.block_id for block in group] for group in blocks.blocks]
        match = self._matches.get(request.request_id)
        if match is None or match.is_async:
            self._loading[request.request_id] = tables
            self._asynchronous_blocks.update(*tables)
            return
        end = max(match.end, end or 0)
        for table, block_size in zip(tables, self._block_sizes, strict=True):
            # The blocks after these are for the tokens that this step computes.
            self._synchronous_blocks.update(table[: -(-end // block_size)])

    def _note_failures(self, output: KVConnectorOutput) -> None:
        """When a load has ended, find the blocks that vLLM will compute instead.

        A synchronous load's blocks stay as they are, because other requests can already share them.
        """
        self._invalid.update(output.invalid_block_ids)
        for request_id in output.finished_recving or ():
            for table in self._loading.pop(request_id, ()):
                if block_ids := self._blocks_to_recompute(table):
                    self._never_loaded.setdefault(request_id, []).extend(block_ids)
                self._invalid.difference_update(table)
        if not self._loading:
            self._invalid.clear()

    def _blocks_to_recompute(self, table: Sequence[int]) -> list[int]:
        """Return a table's ids from its first invalid block on, except shared or cached ones."""
        first = next((at for at, i in enumerate(table) if i in self._invalid), len(table))
        blocks = (self._blocks[block_id] for block_id in table[first:])
        return [b.block_id for b in blocks if b.ref_cnt == 1 and b.block_hash is None]

    def _forget(self, request: Request) -> None:
        self._loading.pop(request.request_id, None)
        self._never_loaded.pop(request.request_id, None)
