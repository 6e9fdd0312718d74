"""Holds back a request's last output until its blocks have been checked.

The engine learns that a token ends a request only when the next step is already in flight. To wait
for the check then would leave the device idle. So the check is queued behind that step, and only
this request's output waits for it.
"""

from collections.abc import Mapping
from functools import partial

from kvscrub.plugin.compat.outputs import Output, OutputsByClient, add, take
from kvscrub.plugin.engine.checksums.checks import Check, Run


class Finishes:
    def __init__(self) -> None:
        self.held: dict[Run, list[Output]] = {}
        self.ready: list[Output] = []
        """These go to the clients when the next step ends."""

    def hold(self, outputs: OutputsByClient, runs: Mapping[str, Run], until: Check) -> None:
        for taken in take(outputs, runs):
            self.held.setdefault(runs[taken.output.request_id], []).append(taken)
        until.callbacks += (partial(self._release, run) for run in runs.values())

    def deliver(self, outputs: OutputsByClient) -> None:
        ready, self.ready = self.ready, []
        add(outputs, ready)

    def _release(self, run: Run) -> None:
        self.ready += self.held.pop(run, ())
