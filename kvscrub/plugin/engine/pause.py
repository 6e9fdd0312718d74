"""Keeps an engine paused for callers that overlap, such as HTTP requests and a trainer."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import ParamSpec

from kvscrub.plugin.compat.engine import has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import Attachment, wrap

P = ParamSpec("P")


@dataclass
class PauseState:
    caller_ids: set[str] = field(default_factory=set)
    """The callers that need the engine to stay paused."""
    paused_by_kvscrub: bool = False
    """Whether kvscrub was the last to pause or resume the engine. Only then may it resume it."""
    lock_queue: deque[Future[None]] = field(default_factory=deque)
    """The caller that holds the lock, then those that wait for it."""


_STATE: Attachment[PauseState] = Attachment("pause_state")


def track_pauses(engine: EngineCore) -> None:
    """Give the engine a `PauseState`, which notices when anything else pauses or resumes it."""
    state = PauseState()
    _STATE.set(engine, state)

    def on_set_pause_state(set_state: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        state.paused_by_kvscrub = False
        set_state(*args, **kwargs)

    wrap(engine.scheduler, "set_pause_state", on_set_pause_state)


def acquire_lock(engine: EngineCore) -> Future[None]:
    """Queue for the lock. The future completes when this caller holds it."""
    queue = _STATE.get(engine).lock_queue
    acquired: Future[None] = Future()
    queue.append(acquired)
    if len(queue) == 1:
        acquired.set_result(None)
    return acquired


def release_lock(engine: EngineCore) -> None:
    queue = _STATE.get(engine).lock_queue
    queue.popleft()
    if queue:
        queue[0].set_result(None)


def pause(engine: EngineCore, caller_id: str) -> Future[None] | None:
    """Pause the scheduler. A future, if there is one, completes when no step is in flight."""
    state = _STATE.get(engine)
    state.caller_ids.add(caller_id)
    paused: Future[None] | None = None
    # Do not pause twice: data-parallel engines run the model while they agree on a pause.
    if not engine.is_scheduler_paused():
        paused = engine.pause_scheduler("keep", clear_cache=False)
        state.paused_by_kvscrub = True
    if not has_busy_loop(engine):
        _finish_steps_in_flight(engine)
    return paused


def resume(engine: EngineCore, caller_id: str) -> None:
    """Resume if this is the last caller, kvscrub made the pause, and the cache has its memory."""
    state = _STATE.get(engine)
    if caller_id not in state.caller_ids:
        return
    state.caller_ids.remove(caller_id)
    if state.caller_ids or not state.paused_by_kvscrub:
        return
    state.paused_by_kvscrub = False
    is_awake = not engine.model_executor.is_sleeping
    if is_awake and all(call_workers(engine, worker_calls.is_cache_available)):
        engine.resume_scheduler()
    else:
        logger.warning("kvscrub leaves the engine paused: it is asleep, or has lent its cache.")


def _finish_steps_in_flight(engine: EngineCore) -> None:
    """Finish an in-process engine's queued steps, and return their outputs from its next steps.

    A step left in flight could write to the cache after the reset. Some releases would also take
    the recomputed request's next tokens for that step's drafts, and drop them.
    """
    step, saved_outputs = engine.step_fn, deque[object]()
    while engine.batch_queue:
        outputs, has_run_model = step()
        engine.post_step(has_run_model)
        if outputs:
            saved_outputs.append(outputs)

    def return_saved_outputs() -> tuple[object, bool]:
        if len(saved_outputs) == 1:
            engine.step_fn = step
        return saved_outputs.popleft(), False

    if saved_outputs:
        engine.step_fn = return_saved_outputs
