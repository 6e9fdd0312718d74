"""Keeps a clear from landing on the bytes that a connector has loaded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvscrub.integration.attributes import require
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.engine import call_before_release
from kvscrub.plugin.compat.protocols import (
    KVCacheBlocks,
    KVConnector,
    KVConnectorOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.engine.zero_list import ZeroList
from kvscrub.plugin.patching import call_after, call_before, wrap


def mark_steps_with_loads(scheduler: Scheduler, connector: KVConnector) -> None:
    """Set `StepIds.admits_load`, so that the workers finish the clear before they start the load.

    Also give the groups of the load's blocks, which no block table in the step has yet.
    """
    groups: dict[int, int] = {}

    def note_load(request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if num_external_tokens:
            for group, group_blocks in enumerate(blocks.blocks):
                groups.update(dict.fromkeys([block.block_id for block in group_blocks], group))

    def mark(step: SchedulerOutput) -> None:
        # Mark an empty list too, because an earlier step's clear can still be queued.
        if groups:
            listed = step.new_block_ids_to_zero = StepIds.of(step.new_block_ids_to_zero)
            listed.admits_load = True
            listed.groups = {i: groups[i] for i in listed if i in groups} | dict(listed.groups)
        groups.clear()

    call_before(connector, "update_state_after_alloc", note_load)
    call_after(scheduler, "schedule", mark)


def keep_load_blocks_listed(connector: KVConnector) -> None:
    """Put back the blocks that a connector takes off a step's list while it builds its metadata.

    UMBP and MoRIIO do that so that no clear lands on a load. The workers' wait already ensures it.
    """

    def build_then_restore(
        build: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput
    ) -> object:
        listed = list(scheduler_output.new_block_ids_to_zero or ())
        metadata = build(scheduler_output)
        listed += scheduler_output.new_block_ids_to_zero or ()
        scheduler_output.new_block_ids_to_zero = list(dict.fromkeys(listed)) or None
        return metadata

    wrap(connector, "build_connector_meta", build_then_restore)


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
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._block_sizes: list[int] = [require(manager, "block_size") for manager in managers]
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
            call_before(member, "update_state_after_alloc", self._note_load)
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

    def _note_load(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if not num_external_tokens:
            return
        tables = [[block.block_id for block in group] for group in blocks.blocks]
        match = self._matches.get(request.request_id)
        if match is None or match.is_async:
            self._loading[request.request_id] = tables
            self._asynchronous_blocks.update(*tables)
            return
        for table, block_size in zip(tables, self._block_sizes, strict=True):
            # The blocks after these are for the tokens that this step computes.
            self._synchronous_blocks.update(table[: -(-match.end // block_size)])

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
