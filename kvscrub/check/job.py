"""What the check tells each of its engine processes."""

from typing import TypedDict


class Job(TypedDict):
    model: str | None
    """None for the tiny hybrid."""
    engine_flags: list[str]
    interpreted: bool
    scratch: str
