"""`KVSCRUB_MODE=free`: a block is cleared once no request holds it and no hash names it.

While the engine is busy, such blocks go with a step, which queues their clear behind the writes
of every earlier step. When no step will follow, the workers are called.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from kvscrub.integration.hooks import require
from kvscrub.plugin.patching import wrap
from kvscrub.plugin.pausing import has_own_loop


def is_abandoned(block: Any) -> bool:
    """Whether only a new allocation can reach one of vLLM's blocks."""
    return block.ref_cnt == 0 and block.block_hash is None and not block.is_null


class FreedBlocks:
    """The blocks of a pool that lost a holder or a hash, and have not been cleared since."""

    def __init__(self, pool: Any) -> None:
        self._blocks = require(pool, "blocks")
        self._ids: set[int] = set()
        wrap(pool, "free_blocks", self._note_freed)
        wrap(pool, "evict_blocks", self._note_evicted)
        wrap(pool, "reset_prefix_cache", self._note_cached)

    def take(self) -> set[int]:
        """Decided now, not on release: most blocks are by then cached, shared or reused."""
        ids, self._ids = self._ids, set()
        return {block_id for block_id in ids if is_abandoned(self._blocks[block_id])}

    def put_back(self, block_ids: Iterable[int]) -> None:
        self._ids.update(block_ids)

    def _note_freed(
        self, free: Callable[..., Any], ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any
    ) -> Any:
        blocks = list(ordered_blocks)
        self._ids.update([block.block_id for block in blocks])
        return free(blocks, *args, **kwargs)

    def _note_evicted(self, evict: Callable[..., Any], block_ids: set[int]) -> Any:
        result = evict(block_ids)
        self._ids.update(block_ids)
        return result

    def _note_cached(self, reset: Callable[[], bool]) -> bool:
        cached = [block.block_id for block in self._blocks if block.block_hash is not None]
        if succeeded := reset():
            self._ids.update(cached)
        return succeeded


def clear_when_idle(engine: Any, freed: FreedBlocks) -> None:
    """Hook every call after which freed blocks could be left with no step to carry them."""
    has_loop = has_own_loop(engine)
    afterwards = partial(_clear_afterwards, weakref.proxy(engine), freed, has_loop)
    wrap(engine, "post_step", afterwards)
    # Sleep pauses, then resets the hashes, and only then gives up the memory.
    wrap(engine.scheduler, "set_pause_state", afterwards)
    wrap(engine.scheduler, "reset_prefix_cache", afterwards)
    wrap(engine.scheduler.kv_cache_manager.block_pool, "evict_blocks", afterwards)
    if not has_loop:
        # An engine with a loop of its own follows an abort with a step.
        wrap(engine, "abort_requests", afterwards)


def _clear_afterwards(
    engine: Any,
    freed: FreedBlocks,
    has_loop: bool,
    call: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = call(*args, **kwargs)
    if engine.scheduler.has_unfinished_requests() or (has_loop and engine.batch_queue):
        return result
    block_ids = sorted(freed.take())
    if block_ids and not all(engine.collective_rpc("kvscrub_clear_freed", args=(block_ids,))):
        freed.put_back(block_ids)
    return result
