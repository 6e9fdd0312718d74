"""Typed functions over the engine core, its scheduler and the scheduler's output."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Concatenate, ParamSpec

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import (
    BlockPool,
    EngineCore,
    Executor,
    KVCacheBlock,
    KVCacheManager,
    KVConnector,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kvscrub.plugin.patching import call_before, wrap

P = ParamSpec("P")

_CALLS_PER_STEP = 2
# Between machines, vLLM's queues of calls and of answers have six slots each.
_CALLS_THAT_ALWAYS_FIT = 12


def has_busy_loop(engine: EngineCore) -> bool:
    """False for an engine in its caller's process, which steps only when asked for output."""
    return probes.BUSY_LOOP.exists_on(engine)


def wake_busy_loop_after(engine: EngineCore, seconds: Callable[[], float]) -> None:
    """Make an idle busy loop call `post_step` after `seconds()`, which may be infinite.

    It would wait for input for ever. On a timeout it goes on to a step, which finds nothing to do.
    """

    def get_with_timeout(
        get: Callable[[bool, float | None], object],
        block: bool = True,
        timeout: float | None = None,
    ) -> object:
        if block and timeout is None and (left := seconds()) < math.inf:
            timeout = max(left, 0)
        return get(block, timeout)

    wrap(require(engine, "input_queue"), "get", get_with_timeout)


def is_pause_pending(engine: EngineCore) -> bool:
    """Whether some caller's pause is still waiting for steps or requests to end."""
    return len(engine._idle_state_callbacks) > 0


def can_queue_calls(executor: Executor) -> bool:
    """Whether any call can be made with `non_block`. Ray's older executor allows only steps."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    return isinstance(executor, MultiprocExecutor | UniProcExecutor)


def make_room_for_step_and_call(engine: EngineCore) -> None:
    """Read the workers' oldest answers, so that a step and one more call cannot block for ever.

    Without asynchronous scheduling, a worker stops reading calls while its answers are unread, and
    the engine reads none until its pipeline is full. The queues between them hold only so many.
    """
    unanswered = probes.UNANSWERED_CALLS.read(engine.model_executor)
    if unanswered and not require(engine, "vllm_config.scheduler_config.async_scheduling"):
        most = max(_CALLS_THAT_ALWAYS_FIT, _CALLS_PER_STEP * require(engine, "batch_queue_size"))
        while len(unanswered) + _CALLS_PER_STEP + 1 > most:
            # The future keeps an error for the code that made the call.
            with suppress(Exception):
                unanswered[-1].result()


def wrap_collective_rpc(engine: EngineCore, around: Callable[..., object]) -> None:
    """Wrap the method through which callers reach an engine's workers. Steps do not use it."""
    signature = inspect.signature(engine.collective_rpc)
    wrap(engine, "collective_rpc", around)
    # vLLM reads the signature when it decodes a call from another process.
    vars(engine.collective_rpc)["__signature__"] = signature


def abort_requests(engine: EngineCore, request_ids: list[str]) -> None:
    """Abort requests, and send their callers the finish reason if they are in another process."""
    from vllm.v1.request import RequestStatus

    aborted = engine.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)
    if has_busy_loop(engine):
        require(engine, "_send_abort_outputs")(aborted)


def let_weight_updates_borrow_cache(engine: EngineCore) -> None:
    """Let a weight update use an extensible cache's memory until the engine resumes.

    vLLM's own pause does the same when it has cleared the cache.
    """
    if set_reclaimable := probes.SET_CACHE_RECLAIMABLE.read(engine):
        set_reclaimable(True)


def deferred_frees(scheduler: Scheduler) -> list[KVCacheBlock]:
    """Return the blocks that stay held, beside a connector, until a step in flight has ended."""
    return [block for _, blocks in probes.DEFERRED_FREES.read(scheduler) or () for block in blocks]


def waits_for_streamed_input(request: Request) -> bool:
    from vllm.v1.request import RequestStatus

    return bool(request.status == RequestStatus.WAITING_FOR_STREAMING_REQ)


def waits_for_load(request: Request) -> bool:
    from vllm.v1.request import RequestStatus

    return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)


def block_sizes(manager: KVCacheManager) -> list[int]:
    """Return the tokens in a block of each cache group."""
    return [require(one, "block_size") for one in manager.coordinator.single_type_managers]


def cache_groups_of(block_hashes: Iterable[bytes]) -> IdArray:
    """vLLM's `get_group_id` for each hash, in a fraction of the time that calling it takes."""
    return np.frombuffer(b"".join([block_hash[-4:] for block_hash in block_hashes]), ">u4")


def waits_for_its_turn(scheduler: Scheduler, request: Request) -> bool:
    """Whether it waits only to be scheduled. That includes a request whose load has ended."""
    from vllm.v1.request import RequestStatus

    if waits_for_load(request):
        return request.request_id in require(scheduler, "finished_recving_kv_req_ids")
    return request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)


def call_before_connector_metadata(
    connector: KVConnector, callback: Callable[[SchedulerOutput], None]
) -> None:
    """Call `callback(scheduler_output)` when a step has its blocks, before the connector sees it.

    The callback that was added last runs first.
    """
    call_before(connector, "build_connector_meta", callback)


def call_before_free_blocks(pool: BlockPool, callback: Callable[[list[int]], None]) -> None:
    """Call `callback(block_ids)` before blocks lose a reference, which may not be their last."""

    def list_then_free(
        free_blocks: Callable[Concatenate[list[KVCacheBlock], P], None],
        ordered_blocks: Iterable[KVCacheBlock],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        blocks = list(ordered_blocks)
        callback([block.block_id for block in blocks])
        free_blocks(blocks, *args, **kwargs)

    wrap(pool, "free_blocks", list_then_free)


def call_after_free_blocks(pool: BlockPool, callback: Callable[[list[KVCacheBlock]], None]) -> None:
    """Call `callback(blocks)` after blocks have lost a reference, which may not be their last."""

    def free_then_call(
        free_blocks: Callable[Concatenate[list[KVCacheBlock], P], None],
        ordered_blocks: Iterable[KVCacheBlock],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        blocks = list(ordered_blocks)
        free_blocks(blocks, *args, **kwargs)
        if blocks:
            callback(blocks)

    wrap(pool, "free_blocks", free_then_call)


def call_after_prefix_hit(
    manager: KVCacheManager, callback: Callable[[Sequence[Sequence[KVCacheBlock]]], None]
) -> None:
    """Call `callback(blocks_by_group)` with the blocks that a request has hit.

    It does not take those that lie before its window, once a connector's tokens are counted.
    """

    def allocate_then_call(
        allocate: Callable[..., None],
        request_id: str,
        new_computed_blocks: Sequence[Sequence[KVCacheBlock]],
        *args: object,
        **kwargs: object,
    ) -> None:
        allocate(request_id, new_computed_blocks, *args, **kwargs)
        callback(new_computed_blocks)

    wrap(manager.coordinator, "allocate_new_computed_blocks", allocate_then_call)


def call_before_release(scheduler: Scheduler, callback: Callable[[Request], None]) -> None:
    """Call `callback(request)` before a request gives up all its blocks, deferred or not."""
    manager = scheduler.kv_cache_manager
    call_before(manager, "free", callback)
    if probes.POP_BLOCKS_FOR_FREE.exists_on(manager):
        call_before(manager, probes.POP_BLOCKS_FOR_FREE.name, callback)


def block_tables(step: SchedulerOutput) -> list[Sequence[list[int]]]:
    """For each request for which the step sends block ids, return those ids by cache group."""
    tables = [request.block_ids for request in step.scheduled_new_reqs]
    return [*tables, *filter(None, step.scheduled_cached_reqs.new_block_ids)]


def blocks_by_request(steps: Iterable[SchedulerOutput]) -> dict[str, set[int]]:
    """Return the block ids that these steps send for each request, in a block table or not."""
    by_request: dict[str, set[int]] = defaultdict(set)
    for step in steps:
        for new in step.scheduled_new_reqs:
            by_request[new.req_id].update(*new.block_ids)
        cached = step.scheduled_cached_reqs
        for request_id, table in zip(cached.req_ids, cached.new_block_ids, strict=True):
            by_request[request_id].update(*table or ())
        for checkpoints in (probes.PREFILL_CHECKPOINTS.read(step) or {}).values():
            for request_id, (_, block_id) in checkpoints.items():
                by_request[request_id].add(block_id)
    return by_request


def split_block_hash(block_hash: bytes) -> tuple[bytes, int]:
    """Return a block's hash as its request has it, and the block's cache group."""
    return block_hash[:-4], int.from_bytes(block_hash[-4:], "big")


def copy_destinations(step: SchedulerOutput) -> set[int]:
    """Return the blocks that the step fills with copies of other blocks."""
    return {copy.dst_block_id for copy in probes.BLOCK_COPIES.read(step) or ()}
