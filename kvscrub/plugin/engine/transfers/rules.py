"""What a KV connector's loads, stores and leases mean for the blocks that kvscrub clears.

A clear must run after the stores from its block, and before the loads into it. Where the connector
allows that, a step flushes the stores and tells the workers to delay the loads. Where it does not,
the block is left off the step's list.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from math import inf

from kvscrub.integration.attributes import require
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.connector_internals import (
    is_load_checked_by_vllm,
    is_offloading_before_0_35,
    limit_offloading,
)
from kvscrub.plugin.compat.protocols import (
    KVCacheBlock,
    KVCacheBlocks,
    KVConnector,
    KVConnectorOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.transfers.keys import StoreKeys
from kvscrub.plugin.engine.transfers.loads import LAST_LOAD, Load, RefusedLoads, UnorderedLoads
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.engine.transfers.stores import StoreFlusher
from kvscrub.plugin.patching import Attachment
from kvscrub.plugin.workarounds import hybrid_hits, offloading_reset

_OFFER: Attachment[tuple[int, bool]] = Attachment("offer")
"""Kept on a request: where the load that it was last offered starts, and if it is asynchronous."""


class TransferRules:
    """With no connector the plan is empty, so nothing is flushed, skipped or refused."""

    def __init__(self, scheduler: Scheduler, plan: ConnectorPlan, ledger: Ledger) -> None:
        self.plan, self._scheduler = plan, scheduler
        self._manager, self._ledger = scheduler.kv_cache_manager, ledger
        self._stores = StoreFlusher(scheduler, plan)
        self.store_keys = StoreKeys(scheduler, plan)
        self._unordered_loads = UnorderedLoads(self._manager)
        self._refused_loads = RefusedLoads(ledger.pool, has_store=bool(plan.with_own_cache))
        self.hybrid_hits: hybrid_hits.HybridHits | None = None
        if plan.outermost and hybrid_hits.is_needed(coordinator := self._manager.coordinator):
            self.hybrid_hits = hybrid_hits.HybridHits(coordinator, plan.always_loads_state)
        self._loads_in_step: list[KVCacheBlocks] = []
        self.started_loads: list[Load] = []
        """Those of the step that is being scheduled."""
        self._taken_back: set[int] = set()
        """The blocks that a request has received and, by a preemption, lost in this step."""
        self._lease_deadlines: dict[str, float] = {}
        self.emptied: set[KVConnector] = set()
        """The connectors whose last `reset_cache` confirmed that it emptied their stores."""
        ledger.needs_owners |= bool(plan.with_untracked_transfers)

    # What the step and its clients ask.

    def may_be_storing_free_blocks(self) -> bool:
        """Whether a store may be reading a free block for which no step has flushed yet."""
        return self._stores.may_read_free_blocks()

    def blocks_in_stores(self) -> set[int]:
        """Return the free blocks whose stores a flush would drop, and not wait for."""
        return self._stores.blocks_to_postpone()

    def skip_unsafe_clears(self, step: SchedulerOutput) -> None:
        """Leave off the step's list the new blocks whose clear no order can make safe."""
        if not self.plan.with_untracked_transfers:
            return
        new_blocks = self._ledger.new_blocks
        skip_our_clear, skip_every_clear = self._stores.take_unflushable(), set[int]()
        if self.plan.with_unordered_loads:
            new_blocks.update(dict.fromkeys(self._unordered_loads.take_never_loaded(step)))
            load_targets, skip_every_clear = self._unordered_loads.take_targets()
            skip_our_clear |= load_targets
        # The connector never sees a block that is taken back, so it flushes none of its earlier
        # stores, and the next step can give it to a load while this step's clear is still queued.
        taken_back, self._taken_back = self._taken_back, set()
        if taken_back:
            skip_every_clear |= taken_back
            # vLLM hashes a block when it allocates it, and a hit would read the old bytes.
            self._ledger.pool.evict_blocks(taken_back)

        for block_id in skip_our_clear | skip_every_clear:
            new_blocks.pop(block_id, None)
        of_vllm = [i for i in step.new_block_ids_to_zero or () if i not in skip_every_clear]
        step.new_block_ids_to_zero = of_vllm or None

    def build_metadata(
        self,
        build: Callable[[SchedulerOutput], object],
        step: SchedulerOutput,
        freed: Collection[int],
        with_groups: bool,
    ) -> object:
        """Have the connector flush for the listed and the freed blocks, and mark a load."""
        listed = list(step.new_block_ids_to_zero or ())
        if (connector := self.plan.outermost[0]) in self.plan.with_own_keys:
            build = partial(self.store_keys.build_connector_meta, connector, build)
        metadata = self._stores.build_with_flush(build, step, [*listed, *freed])
        # UMBP and MoRIIO take their loads' targets off the list, so that no clear lands on a load.
        # The workers' wait ensures that, unless some load is unordered.
        if listed and step.new_block_ids_to_zero != listed and not self.plan.with_unordered_loads:
            after = step.new_block_ids_to_zero or []
            step.new_block_ids_to_zero = list(dict.fromkeys(listed + after))
        if self._loads_in_step:
            # Mark an empty list too, because an earlier step's clear can still be queued.
            marked = step.new_block_ids_to_zero = StepIds.of(step.new_block_ids_to_zero)
            marked.admits_load = True
            if with_groups:
                marked.groups = self._groups_of_loaded_blocks(set(marked))
            self._loads_in_step.clear()
        return metadata

    def note_allocated(self, blocks: list[KVCacheBlock]) -> None:
        if self.plan.with_untracked_transfers:
            block_ids = {block.block_id for block in blocks}
            self._taken_back -= block_ids
            self._stores.note_allocated(block_ids)

    def note_freed(self, blocks: list[KVCacheBlock]) -> None:
        self._stores.note_freed(blocks)

    def note_lost_flush(self) -> None:
        self._stores.flush_again = True

    def refuse_loads(self, request: Request, from_token: int) -> None:
        """Refuse all its loads, and any other load that has its blocks from `from_token` on."""
        self._refused_loads.add(request, from_token)
        if load := LAST_LOAD.get_or(request, None):
            load.is_refused = True

    def refuse_hash(self, block_hash: bytes) -> None:
        self._refused_loads.add_hashes([block_hash])

    def refuse_stores(self, request_id: str) -> None:
        """An `OffloadingConnector` would store a request's blocks at its preemption or its end."""
        for offloading in self.plan.like_offloading:
            limit_offloading(offloading, request_id, 0)

    def keep_from_stores(self, request: Request) -> None:
        """The request's key has changed. It may still receive its KV from a prefill server."""
        self.store_keys.keep_out(request)
        self.refuse_stores(request.request_id)

    def _groups_of_loaded_blocks(self, block_ids: set[int]) -> dict[int, int]:
        """No block table in the step has these blocks yet."""
        return {
            block.block_id: group
            for load in self._loads_in_step
            for group, blocks in enumerate(load.blocks)
            for block in blocks
            if block.block_id in block_ids
        }

    # The wrappers. `member` is the scheduler's connector, or one inside a `MultiConnector`.

    def match_tokens(
        self,
        member: KVConnector,
        original: Callable[[Request, int], tuple[int | None, bool]],
        request: Request,
        num_computed_tokens: int,
    ) -> tuple[int | None, bool]:
        # Ask even for a refused load, because connectors also track a request through this call.
        # They allow for an offer that is not taken, as happens in a `MultiConnector`.
        shown = self.store_keys.as_seen_by(member, request)
        num_tokens, is_async = original(shown, num_computed_tokens) if shown else (0, False)
        if num_tokens and not self.store_keys.may_load(member, request):
            num_tokens, is_async = 0, False
        # Only the outermost connector is given a whole load.
        is_outermost = member in self.plan.outermost
        if num_tokens:
            end = num_computed_tokens + num_tokens
            if member in self.plan.with_unordered_loads:
                self._unordered_loads.note_match(request, end, is_async)
            if is_outermost and self._refused_loads.covers(request, num_computed_tokens, end):
                num_tokens, is_async = 0, False
        if is_outermost:
            _OFFER.set(request, (num_computed_tokens, is_async))
        hits = self.hybrid_hits if is_outermost else None
        if hits and num_tokens is not None and hits.must_look_again(request, num_tokens):
            return None, False  # The scheduler starts this request afresh in the next step.
        return num_tokens, is_async

    def load_tokens(
        self,
        member: KVConnector,
        original: Callable[[Request, KVCacheBlocks, int], None],
        request: Request,
        blocks: KVCacheBlocks,
        num_external_tokens: int,
    ) -> None:
        # After an asynchronous load, vLLM calls this once more, with no tokens.
        if member in self.plan.outermost and not request.num_computed_tokens:
            LAST_LOAD.set(request, None)
        if num_external_tokens:
            self._note_load(member, request, blocks, end=0)
            start, _ = _OFFER.get_or(request, (0, True))
            self._start_load(member, request, start, start + num_external_tokens)
        if shown := self.store_keys.as_seen_by(member, request):
            original(shown, blocks, num_external_tokens)

    def load_range(
        self,
        member: KVConnector,
        original: Callable[[Request, KVCacheBlocks, object], None],
        request: Request,
        blocks: KVCacheBlocks,
        load_range: object,
    ) -> None:
        # A member can also be given a sliding window, which ends where the whole prefix does.
        end = max(require(load_range, "end_token"), require(load_range, "window_end_token") or 0)
        self._note_load(member, request, blocks, end)
        self._start_load(
            member, request, require(load_range, "start_token"), require(load_range, "end_token")
        )
        if shown := self.store_keys.as_seen_by(member, request):
            original(shown, blocks, load_range)

    def _note_load(
        self, member: KVConnector, request: Request, blocks: KVCacheBlocks, end: int
    ) -> None:
        if member in self.plan.outermost:
            self._loads_in_step.append(blocks)
        if member in self.plan.with_unordered_loads:
            self._unordered_loads.note_load(request, blocks, end)

    def _start_load(self, member: KVConnector, request: Request, start: int, end: int) -> None:
        if member not in self.plan.without_multi:
            return
        load = Load(
            request.request_id,
            request.block_hashes,
            member,
            start,
            end,
            is_async=_OFFER.get_or(request, (0, True))[1],
            is_ordered=member not in self.plan.with_unordered_loads,
            writes_over_hit=member in self.plan.with_loads_over_hits,
            is_checked_by_vllm=is_load_checked_by_vllm(self._scheduler, request.request_id),
        )
        self.started_loads.append(load)
        # Several members can each load a range. The request's record spans them all.
        if other := LAST_LOAD.get_or(request, None):
            load = replace(load, start=min(start, other.start), end=max(end, other.end))
        LAST_LOAD.set(request, load)

    def update_connector_output(
        self, original: Callable[[KVConnectorOutput], None], connector_output: KVConnectorOutput
    ) -> None:
        self._unordered_loads.note_failures(connector_output)
        original(connector_output)

    def request_finished(
        self,
        seconds_of_lease: Callable[[str], float],
        original: Callable[..., tuple[bool, object]],
        request: Request,
        *args: object,
    ) -> tuple[bool, object]:
        """No connector says whether the peer has renewed a lease, so go by its first deadline."""
        start, request_id, deadlines = (
            time.perf_counter(),
            request.request_id,
            self._lease_deadlines,
        )
        keeps_blocks, for_peer = original(request, *args)
        if keeps_blocks:
            deadline = start + seconds_of_lease(request_id)
            deadlines[request_id] = min(deadlines.get(request_id, inf), deadline)
        return keeps_blocks, for_peer

    def note_release(self, request: Request) -> None:
        """The request has finished or is preempted, and is about to give up all its blocks."""
        if self._lease_deadlines.pop(request.request_id, inf) <= time.perf_counter():
            for block_ids in self._manager.get_block_ids(request.request_id):
                self._ledger.note_expired_lease(block_ids)
        if self.plan.with_untracked_transfers:
            # The request's block table would not do, because a Mamba checkpoint is in no table.
            new_blocks = self._ledger.new_blocks.items()
            self._taken_back.update(i for i, owner in new_blocks if owner is request)
            self._unordered_loads.note_release(request)
        self._stores.note_release(request)

    def reset_cache(self, member: KVConnector, original: Callable[[], bool | None]) -> bool | None:
        """vLLM also takes None for success, which is the answer of a reset that does nothing."""
        if is_offloading_before_0_35(member):
            was_emptied = offloading_reset.reset_during_stores(member, original)
        else:
            was_emptied = original()
        if was_emptied:
            self.emptied.add(member)
            if member in self.plan.outermost:
                self._refused_loads.forget_blocks()
        return was_emptied
