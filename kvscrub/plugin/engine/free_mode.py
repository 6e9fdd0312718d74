"""`KVSCRUB_MODE=free`: clear a block once no request holds it and it has no prefix hash.

While the engine is busy, such blocks go with a step, so their clear is queued behind the writes
of every earlier step. When no step has tokens, the engine calls the workers instead.

`KVSCRUB_ON_NAN` and `KVSCRUB_RETENTION` have the blocks that they evict cleared in the same way.
"""

import weakref
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec

from kvscrub.integration.attributes import require
from kvscrub.integration.step_ids import Cause, StepIds
from kvscrub.plugin.compat.engine import call_before_free_blocks, can_queue_calls, has_busy_loop
from kvscrub.plugin.compat.protocols import (
    BlockPool,
    EngineCore,
    KVCacheBlock,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.engine.connector.stores import StoreFlusher
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import call_after, replaced, wrap

P = ParamSpec("P")


class FreedBlockClearer:
    """Clears every freed block in free mode, and in either mode those that held a NaN."""

    def __init__(self, flushers: list[StoreFlusher], withheld: Container[int]) -> None:
        """`withheld` has the free blocks that a peer may still read, which wait until reused."""
        self._flushers = flushers
        self._withheld = withheld
        self._freed: FreedBlocks | None = None

    def enable_free_mode(self, engine: EngineCore) -> None:
        self._start(engine).is_free_mode = True

    def clear_once_free(self, engine: EngineCore, block_ids: set[int], cause: Cause) -> None:
        """Call this before the blocks are evicted or released."""
        self._start(engine).causes.update(dict.fromkeys(block_ids, cause))

    def ignoring_evictions(self) -> AbstractContextManager[None]:
        """For a caller that evicts blocks and clears them itself."""
        return replaced(self._freed, "tracks_evictions", False) if self._freed else nullcontext()

    def _start(self, engine: EngineCore) -> "FreedBlocks":
        """Hook the engine on first use, so that no step pays for this until a NaN appears.

        That must be after `send_new_blocks`, because freed ids go at the end of a step's list.
        """
        if self._freed is None:
            pool = engine.scheduler.kv_cache_manager.block_pool
            self._freed = FreedBlocks(pool, self._withheld, self._flushers)
            _send_with_steps(engine.scheduler, self._freed, self._flushers)
            _clear_when_idle(engine, self._freed, self._flushers)
        return self._freed


def is_free_and_uncached(block: KVCacheBlock) -> bool:
    """Whether nothing can read this block until it is allocated again."""
    return block.ref_cnt == 0 and block.block_hash is None and not block.is_null


class FreedBlocks:
    """Tracks the blocks that lost a reference or a prefix hash, and were not cleared since."""

    def __init__(
        self, pool: BlockPool, withheld: Container[int], flushers: list[StoreFlusher]
    ) -> None:
        self.is_free_mode = False
        self.tracks_evictions = True
        self.causes: dict[int, Cause] = {}
        """Why blocks were evicted, until their reuse. Outside free mode, only these are taken."""
        self._withheld = withheld
        self._flushers = flushers
        self._blocks = require(pool, "blocks")
        self._ids: set[int] = set()
        self._flushed: set[int] = set()
        """The blocks that were taken, had their stores flushed, and could not be cleared yet."""
        call_before_free_blocks(pool, self._on_free_blocks)
        call_after(pool, "get_new_blocks", self._on_new_blocks)
        wrap(pool, "evict_blocks", self._on_evict_blocks)
        wrap(pool, "reset_prefix_cache", self._on_reset_prefix_cache)

    def take(self, only_flushed: bool = False) -> set[int]:
        """Return the tracked blocks that are safe to clear now, and stop tracking them.

        With `only_flushed`, leave the blocks that were freed since the last step was scheduled.
        Safety is decided here and not on release, because most released blocks are still cached
        or shared, or are allocated again before they can be cleared.
        """
        if only_flushed:
            ids = self._flushed - self._ids
        else:
            ids, self._ids = self._ids, set()
            ids |= self._flushed
        self._flushed = set()
        if not ids:
            return ids
        for flusher in self._flushers:
            # A block that was evicted for a cause must go now, even if that cancels its store.
            postponed = {i for i in ids & flusher.blocks_to_postpone() if i not in self.causes}
            ids -= postponed
            self._ids |= postponed
        if not self.is_free_mode:
            ids = {block_id for block_id in ids if block_id in self.causes}
        return {block_id for block_id in self.still_free(ids) if block_id not in self._withheld}

    def still_free(self, block_ids: Iterable[int]) -> set[int]:
        blocks = self._blocks
        return {block_id for block_id in block_ids if is_free_and_uncached(blocks[block_id])}

    def put_back(self, block_ids: Iterable[int]) -> None:
        self._flushed.update(block_ids)

    def append_to(self, listed: StepIds, block_ids: set[int]) -> None:
        """Append the blocks to `listed`, and record there why each is cleared."""
        by_cause: dict[Cause, list[int]] = {}
        for block_id in sorted(block_ids):
            by_cause.setdefault(self.causes.get(block_id, "free"), []).append(block_id)
            listed.append(block_id)
        listed.freed = by_cause

    def _on_new_blocks(self, blocks: list[KVCacheBlock]) -> None:
        for block in blocks if self.causes else ():
            self.causes.pop(block.block_id, None)

    def _on_free_blocks(self, block_ids: list[int]) -> None:
        self._ids.update(block_ids)

    def _on_evict_blocks(self, evict: Callable[[set[int]], None], block_ids: set[int]) -> None:
        evict(block_ids)
        if self.tracks_evictions:
            self._ids.update(block_ids)

    def _on_reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        cached = [block.block_id for block in self._blocks if block.block_hash is not None]
        if succeeded := reset():
            self._ids.update(cached)
        return succeeded


def _send_with_steps(
    scheduler: Scheduler, freed: FreedBlocks, flushers: list[StoreFlusher]
) -> None:
    def schedule_with_freed(
        schedule: Callable[P, SchedulerOutput], /, *args: P.args, **kwargs: P.kwargs
    ) -> SchedulerOutput:
        # Take the blocks before scheduling. A step can still read a block that its own scheduling
        # frees, such as the source of a copy.
        block_ids = freed.take()
        for flusher in flushers:
            flusher.flush_in_next_step(block_ids)
        step = schedule(*args, **kwargs)
        if not block_ids:
            return step
        new_ids = step.new_block_ids_to_zero or ()
        # A block that was allocated again is not always listed: a connector may load into it.
        block_ids = freed.still_free(block_ids.difference(new_ids))
        if not step.total_num_scheduled_tokens:
            # vLLM also runs steps with no tokens while the cache is asleep.
            freed.put_back(block_ids)
        elif block_ids:
            listed = StepIds.of(step.new_block_ids_to_zero)
            freed.append_to(listed, block_ids)
            step.new_block_ids_to_zero = listed
        return step

    wrap(scheduler, "schedule", schedule_with_freed)


def _clear_when_idle(engine: EngineCore, freed: FreedBlocks, flushers: list[StoreFlusher]) -> None:
    """Hook every call that can free blocks and leave the engine with no step to run."""
    has_loop = has_busy_loop(engine)
    weak_engine: EngineCore = weakref.proxy(engine)

    def clear_now() -> None:
        # Only a step can flush the stores from a block.
        only_flushed = any(flusher.may_read_freed_blocks() for flusher in flushers)
        if block_ids := freed.take(only_flushed):
            listed = StepIds()
            freed.append_to(listed, block_ids)
            if not all(call_workers(weak_engine, worker_calls.clear_freed, listed)):
                freed.put_back(block_ids)

    def clear_if_idle(result: object) -> None:
        has_steps_to_finish = has_loop and weak_engine.batch_queue
        if not has_steps_to_finish and not weak_engine.scheduler.has_unfinished_requests():
            clear_now()

    def post_step_then_clear(post_step: Callable[[bool], None], model_executed: bool) -> None:
        post_step(model_executed)
        # Requests can wait for a load, a grammar or free blocks through many steps with no tokens.
        if not model_executed and _can_clear_behind_steps_in_flight(weak_engine):
            clear_now()
        else:
            clear_if_idle(None)

    wrap(engine, "post_step", post_step_then_clear)
    # Sleep pauses the scheduler and resets the prefix cache before it gives up the memory, so
    # these two hooks clear its blocks in time.
    call_after(engine.scheduler, "set_pause_state", clear_if_idle)
    call_after(engine.scheduler, "reset_prefix_cache", clear_if_idle)
    call_after(engine.scheduler.kv_cache_manager.block_pool, "evict_blocks", clear_if_idle)
    if not has_loop:
        # A busy loop runs a step after an abort. An in-process engine does not.
        call_after(engine, "abort_requests", clear_if_idle)


def _can_clear_behind_steps_in_flight(engine: EngineCore) -> bool:
    """Whether none of them has tokens, and a call would reach the workers after them.

    While requests wait, asynchronous scheduling always has such a step in flight.
    """
    if not engine.batch_queue:
        return True
    has_tokens = any(step.total_num_scheduled_tokens for _, step, _ in engine.batch_queue)
    return not has_tokens and can_queue_calls(engine.model_executor)
