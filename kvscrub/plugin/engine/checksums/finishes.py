"""Holds back a request's last output until its blocks have been checked.

The engine learns that a token ends a request only when the next step is already in flight. To wait
for the check then would leave the device idle. So the check is queued behind that step, and only
this request's output waits for it.
"""

from collections.abc import Mapping
from functools import partial

from kvscrub.plugin.compat.outputs import Output, OutputsByClient, add, finished_normally, take
from kvscrub.plugin.compat.protocols import Request
from kvscrub.plugin.engine.checksums.checks import Check, Checks, Run
from kvscrub.plugin.engine.checksums.planner import Planner


class Finishes:
    def __init__(self, planner: Planner, checks: Checks) -> None:
        self._planner, self._checks = planner, checks
        self.held: dict[Run, list[Output]] = {}
        self.ready: list[Output] = []
        """These go to the clients when the next step ends."""
        self.just_concluded: list[int] = []
        """While the scheduler takes in a step's output: the checks that followed that step."""

    def note_release(self, request: Request) -> None:
        run = self._planner.runs.get(request.request_id)
        self._planner.note_release(request, run is not None and self._has_just_checked(run))

    def hold_unchecked(self, outputs: OutputsByClient) -> None:
        if names := finished_normally(outputs):
            runs = filter(None, map(self._planner.runs.get, names))
            if unchecked := {run.request.request_id: run for run in runs if self._plan_check(run)}:
                self.hold(outputs, unchecked, until=self._checks.pending[-1])

    def hold(self, outputs: OutputsByClient, runs: Mapping[str, Run], until: Check) -> None:
        for taken in take(outputs, runs):
            self.held.setdefault(runs[taken.output.request_id], []).append(taken)
        until.callbacks += (partial(self._release, run) for run in runs.values())

    def deliver(self, outputs: OutputsByClient) -> None:
        ready, self.ready = self.ready, []
        add(outputs, ready)

    def _has_just_checked(self, run: Run) -> bool:
        return run.last_full_check in self.just_concluded

    def _plan_check(self, run: Run) -> bool:
        """Have a finished request's blocks read, if need be. Return whether a check is pending."""
        if run.is_repaired:
            return False
        if run.is_released:
            return True
        # A connector keeps its blocks, or it is a session that waits for more streamed input.
        has_just_been_checked = self._has_just_checked(run)
        if run.request.is_finished():
            self._planner.note_release(run.request, has_just_been_checked)
        elif not has_just_been_checked:
            self._planner.plan_full_read(run)
        return not has_just_been_checked

    def _release(self, run: Run) -> None:
        self.ready += self.held.pop(run, ())
