"""Stops a request from hitting tokens that no step has written.

vLLM hashes a block when it schedules the block's tokens, before the step has run. That goes wrong
in two ways:

- With priority scheduling, an urgent request can preempt one that the same step has already
  scheduled. The step then leaves those tokens out, but their hashes stay. Every release does this.
- A hit that ends inside a block gets a copy of that block, and a step makes its copies before it
  runs the model. So the copy lacks whatever the same step writes or copies into the source.
  From 0.36, vLLM makes such a request wait for the next step, and we do the same before that.
"""

from collections.abc import Callable, Container
from math import inf

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.engine import block_sizes
from kvscrub.plugin.compat.protocols import KVCacheBlocks, KVCacheManager, Request, Scheduler


def evict_then_preempt(
    manager: KVCacheManager,
    preempt_request: Callable[..., None],
    request: Request,
    *args: object,
    **kwargs: object,
) -> None:
    """While a step is being scheduled, `num_computed_tokens` counts only the earlier steps."""
    written = request.num_computed_tokens
    tables = manager.get_blocks(request.request_id).blocks
    unwritten = {
        block.block_id
        for table, block_size in zip(tables, block_sizes(manager), strict=True)
        for block in table[written // block_size :]
        if block.block_hash is not None and (probes.HASHED_TOKENS.read(block) or inf) > written
    }
    if unwritten:
        manager.block_pool.evict_blocks(unwritten)
    preempt_request(request, *args, **kwargs)


def may_copy_too_early(manager: KVCacheManager) -> bool:
    has_partial_hits = probes.PARTIAL_HITS.read(manager.coordinator)
    return bool(has_partial_hits) and not probes.DEFERS_HIT.exists_on(manager)


def allocate_if_source_is_written(
    scheduler: Scheduler,
    new_in_step: Container[int],
    allocate_slots: Callable[..., object],
    request: Request,
    num_new_tokens: int,
    num_new_computed_tokens: int = 0,
    new_computed_blocks: KVCacheBlocks | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    """None makes the scheduler try this request again in the next step."""
    if num_new_computed_tokens and new_computed_blocks:
        sources = _partly_hit(scheduler, new_computed_blocks, num_new_computed_tokens)
        if any(i in new_in_step for i in sources) or _will_write(
            scheduler, sources, num_new_computed_tokens
        ):
            return None
    return allocate_slots(
        request, num_new_tokens, num_new_computed_tokens, new_computed_blocks, *args, **kwargs
    )


def _partly_hit(scheduler: Scheduler, hit: KVCacheBlocks, num_tokens: int) -> set[int]:
    sizes = block_sizes(scheduler.kv_cache_manager)
    return {
        table[-1].block_id
        for table, block_size in zip(hit.blocks, sizes, strict=True)
        if table and num_tokens % block_size
    }


def _will_write(scheduler: Scheduler, block_ids: set[int], num_tokens: int) -> bool:
    """Whether a request holds one of the blocks, and has yet to compute the tokens of the hit."""
    return any(
        not block_ids.isdisjoint(table)
        for request in (scheduler.running if block_ids else ())
        if request.num_computed_tokens < num_tokens
        for table in scheduler.kv_cache_manager.get_block_ids(request.request_id)
    )
