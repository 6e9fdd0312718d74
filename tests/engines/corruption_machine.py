"""Finite damage for the state machine: in cached and held blocks, and in a connector's store."""

import math
import time

import pytest
import torch

import kvscrub
from kvscrub.plugin.engine.checksums import background
from kvscrub.plugin.engine.startup import SCRUBBER
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR
from tests.engines.machine import STOP_TOKEN
from tests.engines.nan_machine import WrongAnswerError

TAINTED_TOKEN = 32
"""Sampled from wrong bytes, or after such a token. The marking model samples only smaller ones."""
_TAINT = 0x70
"""A byte that is finite in any dtype, and is no mark."""
WANTED = {"corrupted", "ended_for_corruption", "recomputed_for_corruption"}


def with_corruption(machine_class, model_class):
    """Returns subclasses of a `Machine` and a `MarkingModel`."""
    machine = type("MachineWithCorruption", (_Corrupts, machine_class), {})
    return machine, type("ModelWithCorruption", (_SpreadsTaint, model_class), {})


class _SpreadsTaint:
    """A request that has read a wrong byte writes wrong bytes, and samples wrong tokens."""

    def __init__(self, *args):
        super().__init__(*args)
        self._tainted, self._is_tainted = set(), False
        self.ever_tainted = set()

    @torch.inference_mode()
    def corrupt(self, block, layers):
        """Write one byte, one layer, or all layers, over another block's bytes or not."""
        views = [view for layer, view in self._views if layer in layers]
        kind = self._random.choice(["byte", "layer", "block", "mix_up"])
        if kind == "mix_up":
            source = self._random.choice(
                sorted(self.dirty_blocks() - self.blocks_with_nan()) or [0]
            )
            for view in views:
                view[block] = view[source]
                # The tenants' machine would take these bytes for a copy that a forget has missed.
                view[block].masked_fill_(view[block] != 0, _TAINT)
        for view in views if kind == "block" else [self._random.choice(views)]:
            position = [slice(n := self._random.randrange(size), n + 1) for size in view.shape[1:]]
            view[(block, *(position if kind in ("byte", "mix_up") else ()))] = _TAINT
        self._written[block] = self._read_cache([block])[0]
        self.counts[f"corrupted_{kind}"] += 1

    def damage(self, block):
        super().damage(block)
        # A check can find this NaN for a request that never gets to read it.
        for name, row in self._rows.items():
            self.nans_by_request[name.rpartition("-")[0]] += any(block in t for t in row.tables)

    def running_states(self):
        """A recurrent layer computes on in these blocks, so their bytes have no checksum."""
        return {i for row in self._rows.values() for blocks in row.states.values() for i in blocks}

    def check_others_are_unchanged(self, salt, is_freeing):
        """A forget takes steps, in which a repair may rightly evict another tenant's blocks."""

    def _admit(self, name, tables, computed):
        super()._admit(name, tables, computed)
        self._tainted.discard(name)

    def _run(self, name, step, new_ids):
        if self._reads_byte(name, _TAINT):
            self._tainted.add(name)
            self.ever_tainted.add(name.rpartition("-")[0])
        self._is_tainted = name in self._tainted
        tokens = super()._run(name, step, new_ids)
        return [TAINTED_TOKEN if self._is_tainted and t != STOP_TOKEN else t for t in tokens]

    def _next_mark(self):
        return _TAINT if self._is_tainted and not self._reads_nan else super()._next_mark()


class _Corrupts:
    def run_until(self, steps, wanted=()):
        """The background check follows the tenants' clock, so that a run can be repeated."""
        start = math.ceil(time.monotonic())
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(background, "monotonic", lambda: start + self._now)
            self._checker.background._last_round = self._checker.background.next_round = start
            super().run_until(steps, wanted)

    @property
    def _checker(self):
        return SCRUBBER.get(self._driver.core).checker

    def _moves(self):
        moves = {self._corrupt: 40, self._audit: 2}
        if hasattr(self.model, "memory"):
            moves[self._corrupt_store] = 10
        return super()._moves() | moves

    def _corrupt(self):
        """Damage a block that has a checksum."""
        checker = self._checker
        live = self._driver.held | self._driver.cached
        live -= self.model.running_states() | set(checker.checks.rewritten())
        candidates = sorted(
            block
            for block in checker.checks.not_reallocated(live)
            if checker.table.is_final_and_live(self._driver.pool.blocks[block])
            and checker.table.compare([block], torch.zeros(1, 1).numpy())[0][0]
        )
        if candidates:
            block = self._random.choice(candidates)
            layers = self.model._groups[checker.table.groups[block]].layers
            # The drafter's layer comes after the two of the target model.
            self.model.corrupt(block, {layer for layer in layers if ".2." not in layer})
            self.counts["corrupted"] += 1

    @torch.inference_mode()
    def _corrupt_store(self):
        if pages := self.model.memory.saved:
            page = pages[self._random.choice(list(pages))]
            for part in page if isinstance(page, list) else [page]:
                part.view(torch.uint8).fill_(_TAINT)
            self.counts["corrupted_in_store"] += 1

    def _audit(self):
        kvscrub.audit(self._driver.llm)

    def _on_finish(self, output):
        (answer,) = output.outputs
        was_tainted = output.request_id in self.model.ever_tainted
        self.model.ever_tainted.discard(output.request_id)
        if answer.stop_reason == CORRUPTION_ERROR:
            self.counts["ended_for_corruption"] += 1
            self.model.nans_by_request.pop(output.request_id, 0)
            del self._open[output.request_id]
            return
        if answer.finish_reason == "abort":
            return
        if answer.finish_reason != "error":
            if TAINTED_TOKEN in answer.token_ids:
                raise WrongAnswerError("a request finished with a token from wrong bytes")
            self.counts["recomputed_for_corruption"] += was_tainted
        super()._on_finish(output)
