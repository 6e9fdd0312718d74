"""The steps in flight, and what each one carries for kvscrub.

A step ends when the scheduler receives its output. vLLM's fault tolerance, or Ctrl-C in an
in-process engine, can drop a step before that. Nothing announces the loss, but the step is then
missing from the engine's `batch_queue`, and the next step takes over what it carried.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

from kvscrub.plugin.compat.engine import has_busy_loop, step_inside_call
from kvscrub.plugin.compat.preemption import Admission
from kvscrub.plugin.compat.protocols import EngineCore, SchedulerOutput

Callback: TypeAlias = Callable[[], None]

_SECONDS_BETWEEN_EMPTY_STEPS = 0.001


class Step:
    """Most steps carry nothing, and the defaults on the class make such a step quick to create."""

    output: SchedulerOutput
    flushed: frozenset[int] = frozenset()
    """The free blocks from which the step makes the KV connector end its stores."""
    callbacks: Sequence[Callback] = ()
    """These are called once the step has ended."""
    dropped: frozenset[str] = frozenset()
    """The requests whose part of the output follows a NaN, a corrupt block or a failed load."""
    admissions: Sequence[Admission] = ()
    """A request can be gone by the time that its load has failed."""

    def drop_outputs(self, request_ids: Iterable[str]) -> set[str]:
        """Keep these requests' tokens from the scheduler. Return those for which that is new."""
        added = (self.output.num_scheduled_tokens.keys() & request_ids) - self.dropped
        self.dropped |= added
        return added


class Steps:
    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self.next = Step()
        self.in_flight: deque[Step] = deque()
        """The oldest first."""
        self.callbacks_to_run: deque[Callback] = deque()

    def ask_for_step(self, then: Callback = lambda: None, flush: Collection[int] = ()) -> None:
        """Make the engine schedule a step, with no tokens if it has none, and call `then` after it.

        Every earlier step has then ended too, and so have the stores from the blocks in `flush`.
        """
        self.next.callbacks = [*self.next.callbacks, then]
        self.next.flushed = self.next.flushed.union(flush)

    def begin(self, output: SchedulerOutput) -> Step:
        step, self.next = self.next, Step()
        step.output = output
        self.in_flight.append(step)
        return step

    def end(self, output: SchedulerOutput) -> Step | None:
        """Return None for the empty step that fault tolerance makes up to pass on a transfer."""
        if not self.in_flight or self.in_flight[0].output is not output:
            return None
        step = self.in_flight.popleft()
        if step.callbacks:
            self.callbacks_to_run += step.callbacks
        return step

    def has_lost_steps(self) -> bool:
        """This is exact when a step is about to be scheduled.

        At other times, a step that waits for a grammar can be missing from the queue too.
        """
        return len(self.in_flight) > len(self._engine.batch_queue or ())

    def take_lost_steps(self) -> list[Step]:
        """Remove the lost steps, and pass their callbacks and flushes on to the next step."""
        queued = {id(output) for _, output, _ in self._engine.batch_queue or ()}
        lost = [step for step in self.in_flight if id(step.output) not in queued]
        for step in lost:
            self.in_flight.remove(step)
            self.next.callbacks = [*step.callbacks, *self.next.callbacks]
            self.next.flushed |= step.flushed
        return lost

    def run_while(self, condition: Callable[[], object]) -> None:
        """Step the engine from inside a call to it. Its clients still get the steps' outputs."""
        engine = self._engine
        while condition():
            if has_busy_loop(engine):
                step_inside_call(engine)
                continue
            saved = engine.step_fn
            if not isinstance(saved, _SavedOutputs):
                saved = _SavedOutputs(engine)
            outputs, has_run_model = saved.step()
            if outputs:
                saved.outputs.append(outputs)
                engine.step_fn = saved
            engine.post_step(has_run_model)
            if not has_run_model:
                time.sleep(_SECONDS_BETWEEN_EMPTY_STEPS)


class _SavedOutputs:
    """Takes the place of an in-process engine's `step_fn` until its caller has all the outputs."""

    def __init__(self, engine: EngineCore) -> None:
        self.step = engine.step_fn
        self.outputs = deque[object]()
        self._engine = engine

    def __call__(self) -> tuple[object, bool]:
        if len(self.outputs) == 1:
            self._engine.step_fn = self.step
        return self.outputs.popleft(), False
