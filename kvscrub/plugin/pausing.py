"""Keeping an engine paused for callers that overlap, as HTTP requests and a trainer can."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvscrub.plugin.patching import wrap

logger = logging.getLogger("vllm.kvscrub")


class Holds:
    def __init__(self, scheduler: Any) -> None:
        self.names: set[str] = set()
        self.owns_pause = False
        self.turns: deque[Future[None]] = deque()
        wrap(scheduler, "set_pause_state", self._disown_pause)

    def _disown_pause(self, set_pause_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Whoever paused or resumed last decides when the engine runs."""
        self.owns_pause = False
        return set_pause_state(*args, **kwargs)


def kvscrub_take_turn(engine: Any) -> "Future[None]":
    """A lock for all API servers, on the first data-parallel engine.

    Engines that saw a pause and a resume in different orders would wait for each other for ever.
    """
    turns = _holds(engine).turns
    turn: Future[None] = Future()
    turns.append(turn)
    if len(turns) == 1:
        turn.set_result(None)
    return turn


def kvscrub_end_turn(engine: Any) -> None:
    turns = _holds(engine).turns
    turns.popleft()
    if turns:
        turns[0].set_result(None)


def kvscrub_hold(engine: Any, name: str) -> "Future[None] | None":
    """Pause. The caller is answered once the steps in flight have ended."""
    holds = _holds(engine)
    holds.names.add(name)
    paused: Future[None] | None = None
    # Never twice: data-parallel engines run the model while they agree on a pause.
    if not engine.is_scheduler_paused():
        paused = engine.pause_scheduler("keep", clear_cache=False)
        holds.owns_pause = True
    if not has_own_loop(engine):
        _end_steps_in_flight(engine)
    return paused


def kvscrub_release(engine: Any, name: str) -> None:
    holds = _holds(engine)
    if name not in holds.names:
        return
    holds.names.remove(name)
    if holds.names or not holds.owns_pause:
        return
    holds.owns_pause = False
    if engine.model_executor.is_sleeping or any(engine.collective_rpc("kvscrub_is_cache_away")):
        logger.warning("kvscrub leaves the engine paused: it is asleep, or has lent its cache.")
    else:
        engine.resume_scheduler()


def has_own_loop(engine: Any) -> bool:
    """An engine in its caller's process steps only when it is asked for output."""
    return hasattr(engine, "run_busy_loop")


def is_still_pausing(engine: Any) -> bool:
    return bool(getattr(engine, "_idle_state_callbacks", None))


def _holds(engine: Any) -> Holds:
    holds: Holds = engine._kvscrub_holds
    return holds


def _end_steps_in_flight(engine: Any) -> None:
    """Run them to their end, and keep their outputs for the caller's next steps.

    Left in flight, one could still write to the cache. Some releases would also take the
    recomputed request's next tokens for its drafts, and drop them.
    """
    step, kept = engine.step_fn, deque[Any]()
    while engine.batch_queue:
        outputs, has_run_model = step()
        engine.post_step(has_run_model)
        if outputs:
            kept.append(outputs)

    def hand_over() -> tuple[Any, bool]:
        if len(kept) == 1:
            engine.step_fn = step
        return kept.popleft(), False

    if kept:
        engine.step_fn = hand_over
