"""What the engine tells its workers about the KV connector, for their status."""

from typing import NamedTuple


class ConnectorStatus(NamedTuple):
    limits: list[str]
    """Which blocks are left uncleared for the connector's sake, and why."""
    details: dict[str, str]
