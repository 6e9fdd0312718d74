"""What kvscrub keeps for one worker, from start-up to shutdown."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvscrub.integration.zeroer import Counts, RunnerZeroer
from kvscrub.plugin.compat.bindings import Bindings
from kvscrub.plugin.compat.v1_requests import V1Rewinder
from kvscrub.plugin.messages.connector import ConnectorStatus
from kvscrub.plugin.messages.nan import Outcome
from kvscrub.plugin.messages.strict import StrictModeError
from kvscrub.plugin.patching import Attachment
from kvscrub.plugin.settings import Settings
from kvscrub.plugin.workarounds.graph_guard import GraphGuard
from kvscrub.plugin.worker.cache_reader import CacheReader
from kvscrub.plugin.worker.connector import TransferOrder
from kvscrub.plugin.worker.logits import LogitsCheck
from kvscrub.plugin.worker.slot_gaps import GapZeroer
from kvscrub.plugin.worker.weights import WeightWatcher


@dataclass
class WorkerState:
    settings: Settings
    limits: list[str] = field(default_factory=list)
    """Why kvscrub must clear nothing: at first this worker's reasons, then the whole engine's."""
    untested: list[str] | None = None
    """The warnings about this node's releases. The first call for the status fills them in."""
    step_limit: str | None = None
    """Set for good once the runner has run a step without clearing all its blocks."""
    strict_error: StrictModeError | None = None
    """Set for good once strict mode has stopped a step. Every later step raises it."""
    allows_reset: bool = True
    """A connector's limits still allow a reset, because a reset first checks for transfers."""
    connector: ConnectorStatus | None = None
    zeroer: RunnerZeroer | None = None
    """While kvscrub is disabled, there is one only after a reset or an audit has built it."""
    has_started: bool = False
    """Whether the engine has called `enable` or `disable`."""
    is_enabled: bool = False
    """Whether the runner calls `zeroer` in its steps."""
    bindings: Bindings | None = None
    planned_blocks: int = 0
    """The blocks in vLLM's plan for this worker's cache, or 0 if the worker has no cache."""
    num_blocks: int = 0
    """The blocks in the pool. An extensible cache has fewer than were planned."""
    is_asleep: bool = False
    has_woken: bool = False
    """Whether the cache has woken since the engine last asked."""
    counts: Counts = field(default_factory=Counts)
    nans_unhandled_because: str | None = None
    """Why the checks for NaN are off: at first this worker's reason, then the whole engine's."""
    nan_requests: Counter[Outcome] = field(default_factory=Counter)
    reader: CacheReader | None = None
    """It has the same tensors as `zeroer`, and is dropped with it."""
    read_geometry: list[object] | None = None
    """That of the last reader."""
    cannot_read_because: str | None = None
    cannot_rewind_because: str | None = None
    """Why the runner cannot resume a request whose last outputs the engine has dropped."""
    num_losses: int = 0
    num_layouts: int = 0
    """These two are as in `Readings`."""
    weights: WeightWatcher | None = None

    # The optional parts of a step.
    transfer_order: TransferOrder | None = None
    logits_check: LogitsCheck | None = None
    rewinder: V1Rewinder | None = None
    graph_guard: GraphGuard | None = None
    rewrites_block_tables: bool = False
    drops_pooled_chunks: bool = False
    gap_zeroers: dict[int, GapZeroer] = field(default_factory=dict)
    """By their connectors' places in `with_members`."""

    patches: ExitStack = field(default_factory=ExitStack)
    patched: set[tuple[int, str]] = field(default_factory=set)
    """The id of the owner, and the method, of each installed patch."""
    zeroer_attributes: set[str] = field(default_factory=set)
    """The runner's attributes that its adapter set to install `zeroer`."""
    runs_as_stock: bool = False
    other_zeroer: dict[str, object] | None = None
    """Once a benchmark has switched: those attributes of the side that is not running."""

    @property
    def present_limits(self) -> list[str]:
        """Every reason why this worker is not fully protected now."""
        # At start-up the engine disables kvscrub for any limit that it sees. So the zeroer's own,
        # which mean partial protection, are left out until it is enabled.
        limits = self.limits + (self.zeroer.limits if self.zeroer and self.is_enabled else [])
        if self.step_limit:
            limits.append(self.step_limit)
        return limits + self.connector.limits if self.connector else limits

    def stop_checking_for_nans(self, reason: str) -> None:
        """The check's patches stay, because another plugin may have wrapped them."""
        if self.logits_check is not None:
            self.logits_check.close()
        self.logits_check = None
        self.nans_unhandled_because = reason

    def close_zeroer(self) -> None:
        if self.zeroer is not None:
            self.zeroer.close()
            self.zeroer = self.reader = None

    def close(self) -> None:
        """Drop everything that refers to the cache or the model."""
        self.close_zeroer()
        self.bindings = self.transfer_order = self.logits_check = self.other_zeroer = None
        self.rewinder = self.graph_guard = self.weights = None
        while self.gap_zeroers:
            self.gap_zeroers.popitem()[1].close()


STATE: Attachment[WorkerState] = Attachment("state")
"""Kept on the worker's wrapper. It is not set if the engine's mode is `off`."""
