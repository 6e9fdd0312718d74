"""Keeps a clear from landing on the bytes that a connector has loaded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvscrub.integration.attributes import require
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.engine import (
    call_before_connector_metadata,
    call_before_release,
    remove_from_zero_list,
)
from kvscrub.plugin.compat.protocols import (
    KVCacheBlocks,
    KVConnector,
    KVConnectorOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)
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
        if groups and step.new_block_ids_to_zero:
            listed = step.new_block_ids_to_zero = StepIds.of(step.new_block_ids_to_zero)
            listed.admits_load = True
            listed.groups = {i: groups[i] for i in listed if i in groups} | dict(listed.groups)
        groups.clear()

    call_before(connector, "update_state_after_alloc", note_load)
    call_after(scheduler, "schedule", mark)


class _Match(NamedTuple):
    """A connector's answer to `get_num_new_matched_tokens`."""

    end: int
    """The position after the last token that it can load."""
    is_async: bool


class UnorderedLoads:
    """Takes the blocks that a connector may load into off the step's list.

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
        self._to_spare: set[int] = set()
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
        call_before_connector_metadata(connector, self._edit_step)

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
        else:
            # The blocks after these are for the tokens that this step computes.
            sizes = zip(tables, self._block_sizes, strict=True)
            tables = [table[: -(-match.end // block_size)] for table, block_size in sizes]
        self._to_spare.update(*tables)

    def _note_failures(self, output: KVConnectorOutput) -> None:
        """When a load has ended, find the blocks that vLLM will compute instead.

        Those are the first invalid block and all after it. A synchronous load's blocks stay as
        they are, because other requests can already share them.
        """
        self._invalid.update(output.invalid_block_ids)
        for request_id in output.finished_recving or ():
            for table in self._loading.pop(request_id, ()):
                if block_ids := self._from_first_invalid(table):
                    self._never_loaded.setdefault(request_id, []).extend(block_ids)
                self._invalid.difference_update(table)
        if not self._loading:
            self._invalid.clear()

    def _from_first_invalid(self, table: Sequence[int]) -> list[int]:
        """Leave out any block that has another holder or a prefix hash, as a prefix hit does."""
        first = next((at for at, i in enumerate(table) if i in self._invalid), len(table))
        blocks = (self._blocks[block_id] for block_id in table[first:])
        return [b.block_id for b in blocks if b.ref_cnt == 1 and b.block_hash is None]

    def _forget(self, request: Request) -> None:
        self._loading.pop(request.request_id, None)
        self._never_loaded.pop(request.request_id, None)

    def _edit_step(self, step: SchedulerOutput) -> None:
        for request_id in self._never_loaded.keys() & step.num_scheduled_tokens.keys():
            listed = [*(step.new_block_ids_to_zero or ()), *self._never_loaded.pop(request_id)]
            step.new_block_ids_to_zero = list(dict.fromkeys(listed))
        remove_from_zero_list(step, self._to_spare)
        self._to_spare.clear()
        self._matches.clear()
