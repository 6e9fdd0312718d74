"""An engine's answer while its own thread is too busy to give its status."""

from typing import TypedDict


class Heartbeat(TypedDict):
    is_in_long_call: bool
    """Whether a caller has asked for work that may take any time, such as a weight update."""
    is_paused: bool
    """Whether the engine is paused or asleep, or on its way into or out of that state."""
