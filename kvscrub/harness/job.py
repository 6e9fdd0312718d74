"""What a command tells each of its engine processes."""

from typing import TypedDict


class Job(TypedDict):
    engine_flags: list[str]
    """If they name no model, the program makes one."""
    interpreted: bool
    scratch: str
