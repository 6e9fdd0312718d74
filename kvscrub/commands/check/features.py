"""Decides which of kvscrub's features are in force in an engine, and runs their trials."""

from collections.abc import Callable, Sequence
from functools import partial

from kvscrub.commands.check.check_engine import CheckEngine
from kvscrub.commands.check.erasure_trials import ErasureTrials, try_free_mode
from kvscrub.commands.check.findings import Feature, Residue, Trial
from kvscrub.commands.check.nan_trials import RecoveryTrials, try_failing_neighbour
from kvscrub.commands.check.prompts import Prompts
from kvscrub.commands.check.trial import (
    CRASHED,
    FeatureFailedError,
    NotMeasuredError,
    describe_crash,
)
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.settings import Mode, OnNan


class FeatureTrials:
    def __init__(
        self,
        engine: CheckEngine,
        workers: Sequence[WorkerStatus],
        report_progress: Callable[[str], None],
    ) -> None:
        self.trials: dict[Feature, Trial] = {}
        self._engine = engine
        self._prompts = Prompts(engine.llm)
        self._settings = workers[0]
        self._report_progress = report_progress
        is_protected = all(worker["protected"] for worker in workers)
        self._obstacle = None if is_protected else "kvscrub does not protect this engine"

    @property
    def not_measured(self) -> dict[str, str]:
        trials = self.trials.items()
        return {name: one["detail"] for name, one in trials if one["outcome"] == "not measured"}

    def try_erasure(self, left_in_free_blocks: Residue) -> None:
        retention = self._settings["retention_seconds"]
        erasure = ErasureTrials(self._engine, self._prompts, retention)
        self._try("forget", erasure.try_forget)
        self._try("reset", erasure.try_reset)
        self._try("audit", erasure.try_audit)
        # With a retention, free blocks are zeroed in either mode.
        clears_freed = self._settings["mode"] == Mode.FREE.value or retention is not None
        off_because = None if clears_freed else "KVSCRUB_MODE is not free"
        self._try("free_mode", partial(try_free_mode, left_in_free_blocks), off_because)
        off_because = "KVSCRUB_RETENTION is not set" if retention is None else None
        self._try("retention", erasure.try_retention, off_because)

    def try_nan_handling(self, noise: float, has_crashed: bool) -> None:
        if has_crashed:
            self._obstacle = CRASHED
        on_nan = OnNan(self._settings["on_nan"])
        off_because = self._settings["details"].get("nan_recovery")
        recovery = RecoveryTrials(self._engine, self._prompts, on_nan, noise)
        self._try("recovery", recovery.try_visible_nan, off_because)
        self._try("hidden_nan", recovery.try_hidden_nan, off_because)
        neighbour = partial(try_failing_neighbour, self._engine, self._prompts, noise)
        self._try("failed_request", neighbour, off_because)

    def _try(self, name: Feature, trial: Callable[[], str], off_because: str | None = None) -> None:
        if self._settings["mode"] == Mode.OFF.value:
            off_because = "kvscrub is off"
        if off_because:
            self.trials[name] = Trial(outcome="off", detail=off_because)
        elif self._obstacle:
            self.trials[name] = Trial(outcome="not measured", detail=self._obstacle)
        else:
            self._report_progress(f"trying the feature {name}")
            self.trials[name] = self.run(trial)

    def run(self, trial: Callable[[], str]) -> Trial:
        try:
            return Trial(outcome="passed", detail=trial())
        except NotMeasuredError as reason:
            return Trial(outcome="not measured", detail=str(reason))
        except FeatureFailedError as failure:
            return Trial(outcome="failed", detail=str(failure))
        except Exception as error:
            # What a later trial found could be an effect of this crash.
            self._obstacle = CRASHED
            return Trial(outcome="failed", detail=f"{CRASHED} ({describe_crash(error)})")
