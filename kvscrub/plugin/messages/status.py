"""A worker's status. Programs read it, so add keys and change none."""

from typing import TypedDict

from kvscrub.integration.zeroer import Cleared, Counts
from kvscrub.plugin.messages.pause import Pause
from kvscrub.plugin.settings import Mode, OnNan, Settings


class WorkerStatus(TypedDict):
    rank: int
    mode: str
    protected: bool
    """Whether every block is zero when a request receives it."""
    limits: list[str]
    """Why kvscrub is disabled for this engine, or protects it only in part."""
    untested: list[str]
    """A warning for vLLM, and one for the vendor's port, if its release has not been tested."""
    backend: str | None
    details: dict[str, str]
    """The vendor's choices, and where they apply `graph_guard`, `connector`, `free_mode`,
    `retention`, `nan_search`, `nan_graphs`, `nan_recovery` and `checksums`."""
    bytes_per_block: int
    blocks_cleared: int
    bytes_cleared: int
    cleared_by_cause: dict[str, Cleared]
    on_nan: str
    """What is in force. If that is `off`, `details["nan_recovery"]` says why."""
    nan_requests: dict[str, int]
    """The engine's requests that met a NaN, by outcome. All its workers give the same counts.

    It is empty if `on_nan` is `off`, because zeros would say that there was no NaN.
    """
    verify: str
    """`on`, `background` or `off`. `details["checksums"]` says what is covered, or why nothing is.

    The engine fills in this and the next three for all its workers.
    """
    verified_blocks: dict[str, int]
    """The comparisons of a block with its checksum, by occasion. Empty if `verify` is `off`."""
    corrupt_blocks: dict[str, int]
    """The blocks that failed such a comparison, by occasion. Empty if `verify` is `off`."""
    unverified_loads: int
    """The KV connector's loads with a block that could not be compared with a stored checksum."""
    pauses: list[Pause]
    """The resets that keep the engine paused. The engine fills this in for all its workers."""
    retention_seconds: float | None
    cached_blocks: int | None
    """The blocks that only the prefix cache keeps, or None if kvscrub is off or disabled."""
    oldest_cached_seconds: float | None
    """The longest time for which no request has held one of those. The engine fills in both."""
    unsalted_requests: int | None
    """The engine's requests that had no `cache_salt`, or None if kvscrub is off or disabled."""
    settings: dict[str, str]
    """Every setting as it is in force, which can be less than what was asked for.

    The keys are those of `Settings.describe`. `mode` is `disabled` if kvscrub has disabled itself.
    """


def status_when_off(rank: int) -> WorkerStatus:
    return WorkerStatus(
        rank=rank,
        mode=Mode.OFF.value,
        protected=False,
        limits=[],
        untested=[],
        backend=None,
        details={},
        bytes_per_block=0,
        blocks_cleared=0,
        bytes_cleared=0,
        cleared_by_cause=Counts().by_cause,
        on_nan=OnNan.OFF.value,
        nan_requests={},
        verify="off",
        verified_blocks={},
        corrupt_blocks={},
        unverified_loads=0,
        pauses=[],
        retention_seconds=None,
        cached_blocks=None,
        oldest_cached_seconds=None,
        unsalted_requests=None,
        settings=Settings.when_off().describe(backend=None, on_nan=OnNan.OFF, verify="off"),
    )
