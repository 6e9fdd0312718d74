"""What kvscrub keeps for one worker, from start-up to shutdown."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvscrub.integration.zeroer import Counts, RunnerZeroer
from kvscrub.plugin.compat.bindings import Bindings
from kvscrub.plugin.compat.v1_requests import V1Rewinder
from kvscrub.plugin.messages.connector import ConnectorStatus
from kvscrub.plugin.messages.nan import Outcome
from kvscrub.plugin.patching import Attachment
from kvscrub.plugin.settings import Settings
from kvscrub.plugin.worker.attention_search import AttentionSearch
from kvscrub.plugin.worker.logits_replay import LogitsReplayer
from kvscrub.plugin.worker.sleep import SleepTracker


@dataclass
class WorkerState:
    settings: Settings
    limits: list[str] = field(default_factory=list)
    """Why kvscrub must clear nothing: at first this worker's reasons, then the whole engine's."""
    untested: list[str] | None = None
    """The warnings about this node's releases. The first call for the status fills them in."""
    step_limit: str | None = None
    """Set for good once the runner has run a step without clearing all its blocks."""
    allows_reset: bool = True
    """A connector's limits still allow a reset, because a reset first checks for transfers."""
    connector: ConnectorStatus | None = None
    zeroer: RunnerZeroer | None = None
    """While kvscrub is disabled, there is one only after a reset or an audit has built it."""
    is_enabled: bool = False
    """Whether the runner calls `zeroer` in its steps."""
    bindings: Bindings | None = None
    has_graph_guard: bool = False
    planned_blocks: int = 0
    """The blocks in vLLM's plan for this worker's cache, or 0 if the worker has no cache."""
    num_blocks: int = 0
    """The blocks in the pool. An extensible cache has fewer than were planned."""
    sleep: SleepTracker = field(default_factory=SleepTracker)
    counts: Counts = field(default_factory=Counts)
    nan_requests: Counter[Outcome] = field(default_factory=Counter)
    logits_replayer: LogitsReplayer | None = None
    rewinder: V1Rewinder | None = None
    attention_search: AttentionSearch | None = None
    """It has the same tensors as `zeroer`, and is dropped with it."""
    hooks: ExitStack = field(default_factory=ExitStack)
    """Closing it removes the hooks that would keep the runner and its model in memory."""

    @property
    def present_limits(self) -> list[str]:
        """Every reason why this worker is not fully protected now."""
        # At start-up the engine disables kvscrub for any limit that it sees. So the zeroer's own,
        # which mean partial protection, are left out until it is enabled.
        limits = self.limits + (self.zeroer.limits if self.zeroer and self.is_enabled else [])
        if self.step_limit:
            limits.append(self.step_limit)
        return limits + self.connector.limits if self.connector else limits

    def close_zeroer(self) -> None:
        if self.zeroer is not None:
            self.zeroer.close()
            self.zeroer = self.attention_search = None


STATE: Attachment[WorkerState] = Attachment("state")
"""Kept on the worker's wrapper. It is not set if the engine's mode is `off`."""
