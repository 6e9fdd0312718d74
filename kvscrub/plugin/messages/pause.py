"""Who keeps an engine paused. Programs read `Pause` in the status, so add keys and change none."""

import os
import socket
import uuid
from typing import TypedDict


class Pause(TypedDict):
    holder: str
    """The caller's process, as in `process 4711 on node-3`."""
    seconds: float
    """How long ago it paused the engine."""


def new_caller_id() -> str:
    """Name one reset, and the process that makes it."""
    return f"process {os.getpid()} on {socket.gethostname()}#{uuid.uuid4().hex}"


def holder_of(caller_id: str) -> str:
    return caller_id.rpartition("#")[0]
