"""What the check tells each of its engine processes."""

from typing import TypedDict


class Job(TypedDict):
    engine_flags: list[str]
    """If they name no model, the engine runs the tiny hybrid."""
    interpreted: bool
    scratch: str
