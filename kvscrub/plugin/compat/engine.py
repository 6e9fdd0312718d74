"""Typed functions over the engine core, its scheduler and the scheduler's output."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from itertools import chain
from types import FrameType

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import (
    EngineCore,
    Executor,
    KVCacheBlock,
    KVCacheManager,
    Request,
    Scheduler,
    SchedulerOutput,
)

_GROUP_ID_BYTES = 4
"""The pool's hash of a block is the request's hash, followed by the cache group."""
_CALLS_BELOW_SKIP = 4
_CALLS_PER_STEP = 2
# Between machines, vLLM's queues of calls and of answers have six slots each.
_CALLS_THAT_ALWAYS_FIT = 12


def has_busy_loop(engine: EngineCore) -> bool:
    """False for an engine in its caller's process, which steps only when asked for output."""
    return probes.BUSY_LOOP.exists_on(engine)


def step_inside_call(engine: EngineCore) -> None:
    """Take one step of a busy loop, from inside a call that the loop is handling."""
    require(engine, "_process_engine_step")()
    # A step puts aside the calls that arrive during it. An idle loop would never look there.
    while deferred := probes.DEFERRED_INPUTS.read(engine):
        require(engine, "input_queue.queue").appendleft(deferred.pop())


class PendingPause:
    """A pause that still waits for steps to end. Create it when `pause_scheduler` returns."""

    def __init__(self, engine: EngineCore, done: Future[None]) -> None:
        self.done = done
        self._idle_callbacks: list[object] = require(engine, "_idle_state_callbacks")
        self._idle_callback = self._idle_callbacks[-1]

    def stop_waiting(self) -> None:
        """After a resume vLLM goes on waiting for the engine to be idle, which may never happen."""
        if self._idle_callback in self._idle_callbacks:
            self._idle_callbacks.remove(self._idle_callback)
            self.done.set_result(None)

    def call_when_done(self, engine: EngineCore, callback: Callable[[], object]) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        def call_and_wake(done: Future[None]) -> None:
            callback()
            # The engine next blocks on its input queue, even if the callback has given it work.
            require(engine, "input_queue").put_nowait((EngineCoreRequestType.WAKEUP, None))

        self.done.add_done_callback(call_and_wake)


def is_pause_pending(engine: EngineCore) -> bool:
    """Whether some caller's pause is still waiting for steps or requests to end."""
    return len(engine._idle_state_callbacks) > 0


def can_queue_calls(executor: Executor) -> bool:
    """Whether any call can be made with `non_block`. Ray's older executor allows only steps."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    return isinstance(executor, MultiprocExecutor | UniProcExecutor)


def has_workers_in_process(executor: Executor) -> bool:
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    return isinstance(executor, UniProcExecutor)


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
    """Return the blocks that stay held, with a connector, until a step in flight has ended."""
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


class CacheKind(Enum):
    FULL_ATTENTION = auto()
    WINDOW = auto()
    """Attention that frees a request's older blocks while the request runs."""
    RECURRENT = auto()
    CROSS_ATTENTION = auto()


def cache_kinds(manager: KVCacheManager) -> list[CacheKind]:
    """Return the kind of each cache group."""
    from vllm.v1.core import single_type_kv_cache_manager as managers

    def kind_of(one: object) -> CacheKind:
        if isinstance(one, managers.MambaManager):
            return CacheKind.RECURRENT
        if isinstance(one, managers.CrossAttentionManager):
            return CacheKind.CROSS_ATTENTION
        is_full = type(one) is managers.FullAttentionManager
        return CacheKind.FULL_ATTENTION if is_full else CacheKind.WINDOW

    return list(map(kind_of, manager.coordinator.single_type_managers))


def last_position_of(request: Request, scheduler: Scheduler) -> int:
    """Return how many tokens the request has computed when it ends for its length."""
    return min(request.num_prompt_tokens + request.max_tokens, scheduler.max_model_len) - 1


def cache_groups_of(block_hashes: Iterable[bytes]) -> IdArray:
    """vLLM's `get_group_id` for each hash, in a fraction of the time that calling it takes."""
    groups = b"".join([block_hash[-_GROUP_ID_BYTES:] for block_hash in block_hashes])
    return np.frombuffer(groups, f">u{_GROUP_ID_BYTES}")


def waiting_with_blocks(scheduler: Scheduler) -> Iterator[Request]:
    """Yield the requests that hold blocks, and wait for input or their turn but for no transfer."""
    for request_id, request in scheduler.requests.items():
        is_waiting = waits_for_streamed_input(request) or _waits_for_its_turn(scheduler, request)
        if is_waiting and any(scheduler.kv_cache_manager.get_blocks(request_id).blocks):
            yield request


def _waits_for_its_turn(scheduler: Scheduler, request: Request) -> bool:
    """Whether it waits only to be scheduled. That includes a request whose load has ended."""
    from vllm.v1.request import RequestStatus

    if waits_for_load(request):
        return request.request_id in require(scheduler, "finished_recving_kv_req_ids")
    return request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)


def request_in_allocation(caller: FrameType | None, scheduler: Scheduler) -> Request | None:
    """Return the request for which `caller`, or a function above it, takes blocks from the pool.

    The pool is not told, and some blocks never appear in a block table. A wrapper on
    `allocate_slots` would run for every request in every step. So read the argument that each of
    vLLM's cache managers has, which costs time only when blocks are handed out.
    """
    while caller:
        variables = caller.f_locals
        if "request_id" in variables:
            return scheduler.requests.get(variables["request_id"])
        if caller.f_code.co_name == "allocate_slots":
            return variables.get("request")
        caller = caller.f_back
    return None


def request_that_skips(caller: FrameType | None, scheduler: Scheduler) -> Request | None:
    """Return the request whose window or recurrent layer has passed the blocks that `caller` frees.

    As in `request_in_allocation`, a wrapper would run for every request in every step.
    """
    for _ in range(_CALLS_BELOW_SKIP):
        if caller is None:
            break
        if caller.f_code.co_name == "remove_skipped_blocks":
            return scheduler.requests.get(caller.f_locals["request_id"])
        caller = caller.f_back
    return None


def block_tables(step: SchedulerOutput) -> list[Sequence[list[int]]]:
    """For each request for which the step sends block ids, return those ids by cache group."""
    tables = [request.block_ids for request in step.scheduled_new_reqs]
    return [*tables, *filter(None, step.scheduled_cached_reqs.new_block_ids)]


def blocks_sent_for(request_ids: Container[str], steps: Iterable[SchedulerOutput]) -> set[int]:
    """Return the block ids that these steps send for these requests, in a block table or not."""
    sent: set[int] = set()
    for step in steps:
        cached = step.scheduled_cached_reqs
        new = ((one.req_id, one.block_ids) for one in step.scheduled_new_reqs)
        for request_id, table in chain(new, zip(cached.req_ids, cached.new_block_ids, strict=True)):
            if table and request_id in request_ids:
                sent.update(*table)
        for checkpoints in (probes.PREFILL_CHECKPOINTS.read(step) or {}).values():
            sent.update(i for name, (_, i) in checkpoints.items() if name in request_ids)
    return sent


def split_block_hash(block_hash: bytes) -> tuple[bytes, int]:
    """Return a block's hash as its request has it, and the block's cache group."""
    return block_hash[:-_GROUP_ID_BYTES], int.from_bytes(block_hash[-_GROUP_ID_BYTES:], "big")


def copies_of(block_ids: Container[int], step: SchedulerOutput) -> set[int]:
    """Return the blocks that the step fills with copies of these blocks."""
    copies = probes.BLOCK_COPIES.read(step) or ()
    return {copy.dst_block_id for copy in copies if copy.src_block_id in block_ids}


def copy_sources(block_ids: Container[int], step: SchedulerOutput) -> list[int]:
    """Return the blocks of which the step puts copies into these blocks."""
    copies = probes.BLOCK_COPIES.read(step) or ()
    return [copy.src_block_id for copy in copies if copy.dst_block_id in block_ids]


def copy_destinations(step: SchedulerOutput) -> set[int]:
    """Return the blocks that the step fills with copies of other blocks."""
    return {copy.dst_block_id for copy in probes.BLOCK_COPIES.read(step) or ()}
