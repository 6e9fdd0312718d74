"""Tells the API servers whether an engine that does not answer is busy on purpose.

The engine's own thread is blocked in the same way by a weight update and by a hung worker. Its
input thread still reads the sockets, so the heartbeat is answered there. That reaches every API
server, whichever one asked for the update, and it stops if the engine's process freezes.
"""

from collections.abc import Callable

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.engine_inputs import EngineInput, handle_now, utility_method_of
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.heartbeat import Heartbeat

# Weight transfers, `reload_weights` and a capture of graphs all arrive as `collective_rpc`. Other
# calls must not count: one of vLLM's health probes would hide the hung worker that it waits for.
_LONG_CALLS = frozenset(
    {
        "add_lora",
        "collective_rpc",
        "compute_weight_checksums",
        "profile",
        "reinitialize_distributed",
        "save_sharded_state",
    }
)
_CALLS_FOR_INPUT_THREAD = (engine_calls.heartbeat.method, engine_calls.drop_received_media.method)


class HeartbeatResponder:
    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._is_in_long_call = False

    def heartbeat(self) -> Heartbeat:
        """This runs beside the engine's own thread, so it only reads flags."""
        engine = self._engine
        is_scaling = probes.ELASTIC_SCALING.read(engine) is not None
        return Heartbeat(
            is_in_long_call=self._is_in_long_call or is_scaling,
            is_paused=engine.is_scheduler_paused() or engine.model_executor.is_sleeping,
        )

    def queue_input(self, original: Callable[[EngineInput], None], item: EngineInput) -> None:
        """Wraps `input_queue.put_nowait`, which the input thread calls for each message."""
        if utility_method_of(item) in _CALLS_FOR_INPUT_THREAD:
            handle_now(self._engine, item)
        else:
            original(item)

    def invoke_utility_method(
        self, original: Callable[..., None], name: str, *args: object, **kwargs: object
    ) -> None:
        if name not in _LONG_CALLS:
            return original(name, *args, **kwargs)
        self._is_in_long_call = True
        try:
            return original(name, *args, **kwargs)
        finally:
            self._is_in_long_call = False
