"""Compares the workers' readings with the checksums, and counts what it finds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from math import inf
from time import monotonic
from typing import NamedTuple

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.plugin.compat.engine import has_workers_in_process
from kvscrub.plugin.compat.outputs import OutputsByClient
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.checksums.background import Background
from kvscrub.plugin.engine.checksums.checks import Check, Checks
from kvscrub.plugin.engine.checksums.finishes import Finishes
from kvscrub.plugin.engine.checksums.loads import LoadJudge
from kvscrub.plugin.engine.checksums.planner import Planner
from kvscrub.plugin.engine.checksums.reads import Reads
from kvscrub.plugin.engine.checksums.scope import Scope, Verify
from kvscrub.plugin.engine.checksums.table import NOT_FINAL, ChecksumTable, Mask
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.steps import Step, Steps
from kvscrub.plugin.engine.transfers.loads import Load
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.checksums import Checksums, Coverage, Readings, When
from kvscrub.plugin.messages.ranks import union_over_ranks
from kvscrub.plugin.messages.rpc import call_workers

_SECONDS_BETWEEN_IDLE_ROUNDS = 1
_SECONDS_BETWEEN_IDLE_CALLS = 10
"""A worker in a process of its own spins for a second after each call."""


class Damage(NamedTuple):
    """A block that has failed a check on one rank."""

    block_id: int
    rank: int
    checksums: tuple[int, ...]
    """What was read on each of this engine's workers."""
    is_mismatch: bool
    is_corrupt: bool
    """It is a mismatch, or was found to be corrupt before. If not, it only is not finite."""
    is_non_finite: bool
    is_zero: bool


class Findings(NamedTuple):
    check: Check
    damage: list[Damage]
    reused_ids: set[int]
    """The damaged blocks that were handed out again before another check that is now concluded."""


class Checker:
    def __init__(
        self,
        engine: EngineCore,
        scope: Scope,
        workers: Sequence[Coverage],
        ledger: Ledger,
        steps: Steps,
        plan: ConnectorPlan,
    ) -> None:
        self._engine, self.scope, self._workers = engine, scope, workers
        self._pool = ledger.pool
        self.table = ChecksumTable(ledger.pool.num_gpu_blocks, len(workers))
        self.checks = Checks(engine, steps, self.table)
        self.loads, manager = LoadJudge(plan, workers, ledger), engine.scheduler.kv_cache_manager
        reads = Reads(manager, scope, self.table, self.checks, self.loads.remembers)
        self.planner = Planner(engine.scheduler, scope, reads)
        self.finishes = Finishes(self.planner, self.checks)
        self.background: Background | None = None
        if scope.scrub_seconds != inf:
            groups = [its for one in workers for its in one.groups.values()]
            slowest = max((its.seconds_per_block for its in groups), default=0)
            is_in_process = has_workers_in_process(engine.model_executor)
            idle = _SECONDS_BETWEEN_IDLE_ROUNDS if is_in_process else _SECONDS_BETWEEN_IDLE_CALLS
            self.background = Background(ledger, self.table, scope.scrub_seconds, slowest, idle)
        self.num_verified, self.num_corrupt = Counter[When](), Counter[When]()
        self._losses_and_layouts: list[tuple[int, int]] = []

    # One step.

    def before_step(self, step: Step, loads: Sequence[Load]) -> None:
        """Call this when the step has been scheduled, and before it is in flight."""
        if self.scope.verify is Verify.BACKGROUND:
            for load in loads:
                self.loads.note_unverified(load)
        self.planner.plan_before(step.admissions, loads)

    def after_step(self, step: Step) -> None:
        self.planner.plan_after(step)
        background = self.background
        has_tokens = step.output.total_num_scheduled_tokens
        if background and has_tokens and monotonic() >= background.next_round:
            self.add_background_round()
        elif len(self.table.reallocated) > self._pool.num_gpu_blocks:
            self.checks.current()

    def add_background_round(self) -> None:
        if self.background:
            self.checks.current().spans.extend(self.background.take_round())

    def conclude_due(self, step: Step | None) -> list[Findings]:
        """Wait for each check whose step has ended. `step` is the one that has just ended."""
        found, runs = list[Findings](), self.planner.runs
        for _ in range(self.checks.wait_for_due()):
            check = self.checks.pending.popleft()
            for earlier in found:
                damaged = {one.block_id for one in earlier.damage}
                earlier.reused_ids.update(damaged.intersection(check.reallocated))
            found.append(Findings(check, self._conclude(check), set()))
            if step and check.after is step:
                self.finishes.just_concluded.append(check.number)
            for run, *_ in check.readers:
                is_done = run.is_released and run.last_full_check == check.number
                if is_done and runs.get(run.request.request_id) is run:
                    del runs[run.request.request_id]
        return found

    def end_step(self, outputs: OutputsByClient) -> None:
        """Call this when the scheduler has taken in a step's output."""
        if self.scope.verify is Verify.ON:
            self.finishes.hold_unchecked(outputs)
        self.finishes.just_concluded.clear()
        if self.planner.saved_states:
            self.planner.read_saved_states()

    # What happens to requests and blocks.

    def note_restart(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if run := self.planner.runs.get(request.request_id):
                run.is_restarted = True

    def note_lost_cache(self) -> None:
        """The workers have slept, so the blocks no longer hold what the requests computed from."""
        self.planner.forget_all()
        if check := self.checks.open:
            check.drop_reads()

    def forget_all(self) -> None:
        """For benchmarks: an idle engine has run, or will run, steps that kvscrub does not see."""
        self.checks.send()
        self.conclude_due(None)
        self.planner.forget_all()
        self.table.forget(slice(None))
        self.table.group_array.fill(NOT_FINAL)
        self.loads.forget_stored()

    def compare_now(self, selected: IdArray | slice) -> tuple[int, dict[int, IdArray]]:
        """Return how many of the blocks have checksums, and by rank those that do not match.

        This changes nothing, so one rank under `external_launcher` can do it without the others.
        """
        table, blocks, by_group = self.table, self._pool.blocks, dict[int, list[int]]()
        final = np.arange(len(blocks))[selected].compress(table.group_array[selected] != NOT_FINAL)
        for block_id in self.checks.not_reallocated(final.tolist()).difference(
            self.checks.rewritten()
        ):
            if table.is_final_and_live(blocks[block_id]):
                by_group.setdefault(table.groups[block_id], []).append(block_id)
        if not by_group:
            return 0, {}
        asked = {group: np.array(ids, np.int32) for group, ids in by_group.items()}
        answers = call_workers(self._engine, worker_calls.read_blocks, asked, False)
        readings = [one for one in answers if one]
        if _losses_and_layouts_in(readings) != self._losses_and_layouts:
            return 0, {}
        ids = np.concatenate(list(asked.values()))
        has_checksum, differs = table.compare(ids, _checksums_in(readings))
        differs |= table.are_corrupt(ids)[:, None]
        return int(has_checksum.sum()), {
            worker.rank: np.sort(ids[column])
            for worker, column in zip(self._workers, differs.T, strict=True)
            if column.any()
        }

    def describe_mix_up(self, damage: Damage) -> str | None:
        """Say whose bytes the block has, if they are another block's."""
        index = next((i for i, one in enumerate(self._workers) if one.rank == damage.rank), None)
        if index is None or not damage.is_mismatch or not damage.checksums[index]:
            return None
        if (other := self.table.block_with(damage.checksums[index], index)) is not None:
            return f"block {other}"
        if self.loads.stored and self.loads.stored.has_any_of(np.array([damage.checksums])):
            return "another stored block"
        return None

    def _conclude(self, check: Check) -> list[Damage]:
        answers, table = check.readings, self.table
        if check.reallocated:
            table.forget(check.reallocated)
        if check.rewritten:
            table.forget_unless_corrupt(check.rewritten)
        if not answers:
            return []
        readings = [one for one in answers if one]
        if len(readings) == len(answers):
            self._follow_losses(readings)
            own = self._compare(check, readings)
        else:
            own = []
            for load in check.loads.values():
                self.loads.note_unverified(load)
            # A connector may store a block whose checksum has now been missed.
            self.loads.forget_stored()
        damage = sorted(union_over_ranks(self._engine.vllm_config, set(own)))
        if damage:
            table.mark_corrupt([one.block_id for one in damage if one.is_mismatch])
        # Under `external_launcher`, several ranks can report one block.
        return list({one.block_id: one for one in sorted(damage, key=_severity)}.values())

    def _follow_losses(self, readings: list[Readings]) -> None:
        """Drop the checksums if the cache has lost its contents since the last answers."""
        before = self._losses_and_layouts
        now = self._losses_and_layouts = _losses_and_layouts_in(readings)
        if before and now != before:
            self.table.forget(slice(None))
            if [n for _, n in now] != [n for _, n in before]:
                self.loads.forget_stored()

    def _compare(self, check: Check, readings: list[Readings]) -> list[Damage]:
        table, spans = self.table, check.span_of.values()
        ids, checksums = np.fromiter(check.span_of, np.int64, len(spans)), _checksums_in(readings)
        is_final = np.fromiter([span.is_final for span in spans], np.bool_, len(spans))
        non_finite = np.stack([one.non_finite for one in readings], axis=1)
        if check.overtaken:
            is_overtaken = np.isin(ids, list(check.overtaken))
            is_final[is_overtaken] = non_finite[is_overtaken] = False
        has_checksum, differs = table.compare(ids, checksums)
        differs &= is_final[:, None]
        was_corrupt = table.are_corrupt(ids)
        if (is_compared := has_checksum & is_final).any():
            self.num_verified.update([span.when for span in compress(spans, is_compared.tolist())])

        is_new = ~(has_checksum | was_corrupt)
        if check.loads:
            rows = _rows_of(ids, is_new)
            wrong_ranks, num_compared = self.loads.judge(check, rows, checksums)
            self.num_verified["load"] += num_compared
            for block_id, index in wrong_ranks.items():
                differs[rows[block_id], index], is_new[rows[block_id]] = True, False
        is_new &= is_final
        table.record(ids[is_new], checksums[is_new])
        if self.loads.remembers:
            self.loads.remember(check, _rows_of(ids, is_new), checksums)
            self.loads.renew(check, ids[is_compared])

        if not (non_finite.any() or differs.any() or was_corrupt.any()):
            return []
        # A connector can load a part of a block that was not cleared.
        is_judged = [span.is_final or span.when != "load" for span in spans]
        non_finite &= np.array(is_judged)[:, None] & self.scope.handles_nans
        is_bad = differs | non_finite
        return [
            Damage(
                int(ids[row]),
                self._workers[(differs if differs[row].any() else is_bad)[row].argmax()].rank,
                tuple(checksums[row].tolist()),
                is_mismatch=bool(differs[row].any()),
                is_corrupt=bool(differs[row].any() or was_corrupt[row]),
                is_non_finite=bool(non_finite[row].any()),
                is_zero=bool((differs[row] & (checksums[row] == 0)).any()),
            )
            for row in np.flatnonzero(is_bad.any(axis=1) | was_corrupt)
        ]


def _severity(damage: Damage) -> tuple[bool, bool]:
    return damage.is_mismatch, damage.is_non_finite


def _losses_and_layouts_in(readings: list[Readings]) -> list[tuple[int, int]]:
    return [(one.num_losses, one.num_layouts) for one in readings]


def _checksums_in(readings: list[Readings]) -> Checksums:
    return np.stack([one.checksums for one in readings], axis=1)


def _rows_of(ids: IdArray, is_selected: Mask) -> dict[int, int]:
    rows = np.flatnonzero(is_selected)
    return dict(zip(ids[rows].tolist(), rows.tolist(), strict=True))
