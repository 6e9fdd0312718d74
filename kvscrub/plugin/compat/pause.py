"""A pause that vLLM has begun, but that still waits for steps to end."""

from collections.abc import Callable
from concurrent.futures import Future

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import EngineCore


class PendingPause:
    """Create it right after `pause_scheduler` has returned `done`."""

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
