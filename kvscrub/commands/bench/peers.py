"""A peer that fails is left out with the reason, because its faults are not kvscrub's."""

from collections.abc import Callable


def check_peer(clears_exactly: Callable[[], bool]) -> str | None:
    """Return why a peer cannot be timed, or None."""
    try:
        return None if clears_exactly() else "it cleared the wrong bytes"
    except Exception as error:
        return describe_failure(error)


def describe_failure(error: Exception) -> str:
    first_line, _, _ = str(error).partition("\n")
    return f"it raised {type(error).__name__}: {first_line}"
