"""The messages that an engine core's input thread queues for its busy loop."""

from collections.abc import Sequence
from enum import Enum
from typing import cast

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import EngineCore

EngineInput = tuple[Enum, object]
"""An `EngineCoreRequestType`, and the decoded request."""


def utility_method_of(item: EngineInput) -> object:
    """Return the name of the method that the message calls, or None if it is not such a call."""
    request_type, request = item
    if request_type.name != "UTILITY":
        return None
    _client_index, _call_id, method, *_ = cast("Sequence[object]", request)
    return method


def handle_now(engine: EngineCore, item: EngineInput) -> None:
    """Handle a call on this thread. vLLM sends the answer through a thread-safe queue."""
    require(engine, "_handle_client_request")(*item)
