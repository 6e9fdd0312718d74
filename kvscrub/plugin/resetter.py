"""Emptying a running engine's cache: the methods that `reset` calls on the engine's own thread.

They return an obstacle rather than raise it, since an exception loses its type on the way.
"""

import logging
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvscrub.plugin import releases

logger = logging.getLogger("vllm.kvscrub")


@dataclass
class Holds:
    """The callers that keep an engine paused. They can overlap, as two HTTP requests may."""

    names: set[str] = field(default_factory=set)
    pause_state_before: Any = None


def kvscrub_reset_obstacle(engine: Any, abort: bool) -> str | None:
    return why_cache_is_out_of_reach(engine) or _why_blocks_stay_held(engine.scheduler, abort)


def kvscrub_hold(engine: Any, name: str) -> "Future[None] | None":
    """Pause. vLLM answers the caller once the steps in flight have ended."""
    holds: Holds = engine._kvscrub_holds
    if not holds.names:
        holds.pause_state_before = engine.scheduler.pause_state
    holds.names.add(name)
    paused: Future[None] | None = engine.pause_scheduler("keep", clear_cache=False)
    return paused


def kvscrub_empty(engine: Any, abort: bool) -> str | None:
    """The bytes go last, when nothing is left that could fail or that names them."""
    if abort:
        releases.abort_all_requests(engine)
    try:
        is_dropped = engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    except RuntimeError as error:
        return f"vLLM could not drop the prefix hashes: {error}"
    if not is_dropped:
        return "the KV connector could not drop its own cache, perhaps for a transfer in flight"
    # Its entries come from the old weights too.
    engine.reset_encoder_cache()
    engine.collective_rpc("kvscrub_clear_all")
    releases.let_weight_updates_borrow_cache(engine)
    return None


def kvscrub_release(engine: Any, name: str) -> None:
    """When the last hold ends, leave the scheduler as the first one found it."""
    from vllm.v1.core.sched.interface import PauseState

    holds: Holds = engine._kvscrub_holds
    if name not in holds.names:
        return
    holds.names.remove(name)
    if holds.names or not engine.is_scheduler_paused():
        return
    if holds.pause_state_before is not PauseState.UNPAUSED:
        engine.scheduler.set_pause_state(holds.pause_state_before)
    elif engine.model_executor.is_sleeping or any(engine.collective_rpc("kvscrub_is_cache_away")):
        logger.warning(
            "kvscrub leaves the engine paused, since it is asleep or has lent its cache."
        )
    else:
        engine.resume_scheduler()


def why_cache_is_out_of_reach(engine: Any) -> str | None:
    return next(filter(None, engine.collective_rpc("kvscrub_obstacle")), None)


def _why_blocks_stay_held(scheduler: Any, abort: bool) -> str | None:
    """Found out first, because vLLM preempts every request before it sees that it must fail."""
    from vllm.v1.request import RequestStatus

    manager = scheduler.kv_cache_manager
    releasable: Counter[int] = Counter()
    for request in scheduler.requests.values():
        block_ids = [i for group in manager.get_block_ids(request.request_id) for i in group]
        is_between_inputs = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
        if block_ids and is_between_inputs and not abort:
            return (
                f"request {request.request_id} holds blocks while it waits for more streamed "
                "input; end it, or ask to abort"
            )
        if is_between_inputs or request.status == RequestStatus.RUNNING:
            releasable.update(block_ids)
    held = sum(
        block.ref_cnt > releasable[block.block_id] and not block.is_null
        for block in manager.block_pool.blocks
    )
    return f"a KV transfer holds {held} of its blocks; try again when it ends" if held else None
