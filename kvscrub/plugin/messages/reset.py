"""The result of a reset. Programs read it, so add keys and change none."""

from typing import TypedDict


class ResetReport(TypedDict):
    connectors_not_reset: list[str]
    """The KV connectors that did not empty their own caches, and can still serve the old KV."""
