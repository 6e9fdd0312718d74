"""Updates of the weights for the state machine. Each version of the weights has marks of its own.

A request that has read or written the marks of two versions has KV of neither, and so has marks of
a third kind from then on. No request may begin with marks other than its own version's.
"""

import itertools

import numpy as np
import pytest
import torch

from kvscrub.plugin.engine.keys import versions
from tests.engines.marking_model import MARKS, StaleByteError

WANTED = {"updates", "spanning", "hits_after_update", "prefix_hits"}
_VERSIONS, _MIXED = (0, 1, 2), 3


def with_updates(machine_class, model_class):
    """Returns subclasses of a `Machine` and a `MarkingModel`."""
    machine = type("MachineWithUpdates", (_Updates, machine_class), {})
    return machine, type("ModelWithUpdates", (_MarksByVersion, model_class), {})


class _MarksByVersion:
    def __init__(self, *args):
        super().__init__(*args)
        self.version, self._version_of = 0, {}
        self.overtaken = set()
        """The requests that had begun before an update, and so may read the marks of any."""
        self._marks_by_version = [itertools.cycle(MARKS[i::4]) for i in range(4)]

    def _run(self, name, step, new_ids):
        if self._version_of.setdefault(name, self.version) != self.version:
            self.counts["spanning"] += self._version_of[name] != _MIXED
            self._version_of[name] = _MIXED
        marks = np.unique(self._written.numpy()[list(self._blocks_read_by(name))])
        read = set(((marks[marks > 0] - 1) % 4).tolist())
        if read - {self.version}:
            if name not in self.overtaken:
                raise StaleByteError(f"a request of version {self.version} reads marks of {read}")
            self._version_of[name] = _MIXED
        self._marks = self._marks_by_version[self._version_of[name]]
        return super()._run(name, step, new_ids)

    def _admit(self, name, tables, computed):
        super()._admit(name, tables, computed)
        self.counts["hits_after_update"] += bool(computed and self.version)
        # After a preemption, only what the request hits can make it mixed again.
        self._version_of.pop(name, None)


class _Updates:
    def run_until(self, steps, wanted=()):
        self._weight = next(self._driver.worker.get_model().parameters())
        self._weight.data[0, 0] = 0
        self._driver.llm.apply_model(type)
        with pytest.MonkeyPatch.context() as patches:
            # The clock would make runs differ.
            patches.setattr(versions, "_REST_AFTER_READ", 0)
            super().run_until(steps, {*WANTED, *wanted})

    def _moves(self):
        return super()._moves() | {self._update: 25}

    def _update(self):
        """Few versions, so that many updates are roll-backs, and some change nothing."""
        version, scheduler = self._random.choice(_VERSIONS), self._driver.scheduler
        if version != self.model.version:
            self.model.overtaken |= {
                name
                for name, request in scheduler.requests.items()
                if request.num_computed_tokens
                or any(scheduler.kv_cache_manager.get_block_ids(name))
                or (request.num_preemptions and scheduler.connector)
            }
            self.counts["updates"] += 1
        with torch.no_grad():
            self._driver.llm.apply_model(lambda _: self._weight.data[0, 0].fill_(version))
        self.model.version = version
