"""Emptying a paused engine's cache: the methods that `reset` calls on the engine's own thread.

They return an obstacle rather than raise it, since an exception loses its type on the way.
"""

from collections import Counter
from typing import Any

from kvscrub.plugin import releases
from kvscrub.plugin.pausing import is_still_pausing


def kvscrub_reset_obstacle(engine: Any, abort: bool) -> str | None:
    """Found out first, because vLLM preempts every request before it sees that it must fail."""
    if is_still_pausing(engine):
        return "the engine is still pausing for another caller; try again when it has"
    return (
        why_cache_is_out_of_reach(engine)
        or _why_blocks_stay_held(engine.scheduler, abort)
        or _why_stores_may_be_running(engine)
    )


def kvscrub_drop_hashes(engine: Any, abort: bool) -> str | None:
    """Afterwards no request holds a block and no hash names one. It clears no live byte."""
    if not engine.is_scheduler_paused():
        return "another caller resumed the engine meanwhile"
    if obstacle := kvscrub_reset_obstacle(engine, abort):
        return obstacle
    if abort:
        # These cannot be preempted. The others go last, once nothing can be refused.
        requests = engine.scheduler.requests.values()
        _abort(engine, [request.request_id for request in filter(_is_between_inputs, requests)])
    try:
        is_dropped = engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    except RuntimeError as error:
        return f"vLLM could not drop the prefix hashes: {error}"
    if not is_dropped:
        return "the KV connector could not drop its own cache, perhaps for a transfer in flight"
    return None


def kvscrub_empty(engine: Any, abort: bool) -> str | None:
    """One call, so that no step can come between the hashes' going and the bytes'."""
    if obstacle := kvscrub_drop_hashes(engine, abort):
        return obstacle
    # Its entries come from the old weights too.
    engine.reset_encoder_cache()
    engine.collective_rpc("kvscrub_clear_all")
    releases.let_weight_updates_borrow_cache(engine)
    if abort:
        _abort(engine, list(engine.scheduler.requests))
    return None


def why_cache_is_out_of_reach(engine: Any) -> str | None:
    return next(filter(None, engine.collective_rpc("kvscrub_obstacle")), None)


def _why_blocks_stay_held(scheduler: Any, abort: bool) -> str | None:
    manager = scheduler.kv_cache_manager
    releasable = Counter(block.block_id for block in releases.blocks_awaiting_a_step(scheduler))
    running = {request.request_id for request in scheduler.running}
    for name, request in scheduler.requests.items():
        block_ids = [i for group in manager.get_block_ids(name) for i in group]
        if block_ids and _is_between_inputs(request) and not abort:
            return (
                f"request {name} holds blocks while it waits for more streamed input; end it, or "
                "ask to abort"
            )
        if name in running or _is_between_inputs(request):
            releasable.update(block_ids)
    held = sum(
        block.ref_cnt > releasable[block.block_id] and not block.is_null
        for block in manager.block_pool.blocks
    )
    return f"a KV transfer holds {held} of its blocks; try again when it ends" if held else None


def _why_stores_may_be_running(engine: Any) -> str | None:
    """A connector can read a running request's blocks from another process, with no reference."""
    transfer, connector = engine.vllm_config.kv_transfer_config, engine.scheduler.get_kv_connector()
    if connector is None or not transfer.is_kv_producer or not engine.scheduler.running:
        return None
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    for member in getattr(connector, "_connectors", [connector]):
        if type(member).reset_cache is KVConnectorBase_V1.reset_cache:
            return (
                f"{type(member).__name__} may still be storing the running requests' blocks, and "
                "cannot be told to stop; let them finish first"
            )
    return None


def _is_between_inputs(request: Any) -> bool:
    from vllm.v1.request import RequestStatus

    return bool(request.status == RequestStatus.WAITING_FOR_STREAMING_REQ)


def _abort(engine: Any, request_ids: list[str]) -> None:
    from vllm.v1.request import RequestStatus

    aborted = engine.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)
    # An engine in its caller's process has nobody to tell.
    if tell_callers := getattr(engine, "_send_abort_outputs", None):
        tell_callers(aborted)
