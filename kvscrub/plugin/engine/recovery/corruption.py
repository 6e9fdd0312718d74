"""Evicts a corrupt block and all that was computed from it, and restarts or ends its requests.

A request is recomputed if it has sent no token since its admission. Otherwise some of its tokens
may have come from the wrong bytes, and it ends with an error.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress, count

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import CacheKind, block_sizes, cache_kinds, split_block_hash
from kvscrub.plugin.compat.outputs import error_output
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.checksums.checker import Checker, Damage, Findings
from kvscrub.plugin.engine.checksums.checks import Reader, Run
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.recovery.blocks import running_holders
from kvscrub.plugin.engine.recovery.cases import Case, Cause, describe
from kvscrub.plugin.engine.recovery.report import LimitedLog
from kvscrub.plugin.engine.recovery.restarts import Restarter
from kvscrub.plugin.engine.steps import Step, Steps
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR


class Repair:
    """Call `isolate` before the scheduler takes in a step's output, and `conclude` after it."""

    def __init__(
        self,
        engine: EngineCore,
        checker: Checker,
        ledger: Ledger,
        steps: Steps,
        transfers: TransferRules,
        restarter: Restarter,
    ) -> None:
        self._engine, self._scheduler, self._checker = engine, engine.scheduler, checker
        self._ledger, self._steps, self._transfers = ledger, steps, transfers
        self._restarter, self._log = restarter, LimitedLog()
        self._block_sizes = block_sizes(engine.scheduler.kv_cache_manager)
        self._cases: list[Case] = []
        self._steps_to_undo = Counter[str]()

    def isolate(
        self, found: Sequence[Findings], step: Step | None, with_nan: Collection[str]
    ) -> bool:
        """Evict the blocks, and drop the outputs of their requests in `step` and later ones.

        Return whether there is such a request. NaN recovery is restarting those `with_nan`.
        """
        for findings in found:
            if findings.damage:
                self._isolate(findings, with_nan)
        names = [case.reader.run.request.request_id for case in self._cases]
        for one in filter(None, (step, *self._steps.in_flight)) if names else ():
            self._steps_to_undo.update(one.drop_outputs(set(names) - set(with_nan)))
        return bool(names)

    def conclude(self, found: Sequence[Findings]) -> None:
        """Restart or end the requests, and release the outputs that waited for these checks."""
        cases, self._cases = self._cases, []
        if cases:
            self._restart_or_end(cases)
        for findings in found:
            for callback in findings.check.callbacks:
                callback()

    def _isolate(self, findings: Findings, with_nan: Collection[str]) -> None:
        causes = {one.block_id: self._cause_of(one, findings) for one in findings.damage}
        cases, left_to_nan_recovery = list[Case](), set[int]()

        def open_cases(readers: Iterable[Reader]) -> None:
            for reader in readers:
                own = _not_for_nan_recovery(causes, reader.run, with_nan)
                if len(own) < len(causes):
                    left_to_nan_recovery.update((causes.keys() - own).intersection(_ids_of(reader)))
                cases.extend(self._open_cases([reader], own))

        open_cases(findings.check.readers)
        live = self._checker.checks.not_reallocated(causes) - findings.reused_ids
        # A prompt that computes NaN is no corruption, and NaN recovery finds who else holds it.
        live -= {i for i in left_to_nan_recovery if not causes[i].damage.is_mismatch}
        open_cases(self._holders(live))
        for block_id in live:
            if prefix_hash := self._ledger.pool.blocks[block_id].block_hash:
                self._transfers.refuse_hash(split_block_hash(prefix_hash)[0])
        self._ledger.erase(live, "corrupt")
        self._report(causes, cases, left_to_nan_recovery)
        self._follow(cases)

    def _report(
        self, causes: dict[int, Cause], cases: list[Case], left_to_nan_recovery: set[int]
    ) -> None:
        """Count the blocks, and log those that no request's line will name."""
        checker, with_cases = self._checker, {case.block_id for case in cases}
        held = left_to_nan_recovery.union(*(_ids_of(case.reader) for case in cases))
        for block_id, cause in causes.items():
            is_mismatch = cause.damage.is_mismatch
            if is_mismatch or (cause.damage.is_non_finite and block_id in with_cases):
                checker.num_corrupt[cause.when] += 1
            if is_mismatch and block_id not in held:
                self._log.warn(partial(describe, checker, cause, None, "it was evicted"))

    def _follow(self, cases: list[Case]) -> None:
        """Evict what these requests have computed, and open cases for the others that hold it."""
        checker = self._checker
        while cases:
            self._cases += cases
            computed = dict[int, Cause]()
            for case in cases:
                self._evict_what_followed(case)
                computed |= dict.fromkeys(case.computed_ids, case.cause)
            checker.table.mark_corrupt(list(checker.checks.not_reallocated(computed)))
            cases = list(self._open_cases(self._holders(set(computed)), computed))

    def _cause_of(self, damage: Damage, findings: Findings) -> Cause:
        load = findings.check.loads.get(damage.block_id)
        if load:
            return Cause(damage, "load", type(load.connector).__name__)
        return Cause(damage, findings.check.span_of[damage.block_id].when, None)

    def _holders(self, block_ids: set[int]) -> Iterator[Reader]:
        manager = self._scheduler.kv_cache_manager
        for request in running_holders(self._scheduler, block_ids):
            if run := self._checker.planner.runs.get(request.request_id):
                yield Reader(run, manager.get_block_ids(request.request_id))

    def _open_cases(self, readers: Iterable[Reader], bad: dict[int, Cause]) -> Iterator[Case]:
        """Yield a case for each of the readers that has a bad block, and has had none before."""
        for reader in readers:
            firsts: list[tuple[int | None, int]] = [
                (None, block_id) for block_id in reader.other_ids if block_id in bad
            ] or sorted(
                next(compress(zip(count(0, size), table), map(bad.__contains__, table)))
                for table, size in zip(reader.tables, self._block_sizes, strict=False)
                if not bad.keys().isdisjoint(table)
            )
            if firsts and not reader.run.is_repaired:
                reader.run.is_repaired = True
                first_token, block_id = firsts[0]
                yield Case(reader, bad[block_id], block_id, first_token)

    def _evict_what_followed(self, case: Case) -> None:
        """Erase the blocks that the request computed or loaded after its first bad one.

        It may have given them up, so every block with their hashes goes. Some of those can be the
        sound copies of other requests, which need not be restarted.
        """
        run, pool, manager = case.reader.run, self._ledger.pool, self._scheduler.kv_cache_manager
        request, from_token = run.request, max(case.first_token or 0, run.local_hit_tokens)
        has_blocks = (
            not run.is_released and self._checker.planner.runs.get(request.request_id) is run
        )
        tables = manager.get_block_ids(request.request_id) if has_blocks else case.reader.tables
        sized = zip(tables, self._block_sizes, strict=False)
        in_tables = set[int]().union(*(table[from_token // size :] for table, size in sized))

        hashes = request.block_hashes[from_token // pool.hash_block_size :]
        for group, kind in enumerate(cache_kinds(manager)):
            erased = self._erase_by_hash(hashes, group)
            # Only full attention keeps all that a request has computed in its table.
            case.computed_ids |= erased & in_tables if kind is CacheKind.FULL_ATTENTION else erased
        if has_blocks:
            case.computed_ids |= in_tables - {NULL_BLOCK}
            self._ledger.erase(case.computed_ids, "corrupt")
        self._transfers.refuse_loads(request, from_token)

    def _erase_by_hash(self, hashes: Sequence[bytes], group: int) -> set[int]:
        pool, erased = self._ledger.pool, set[int]()
        # Of several blocks with one hash, the pool's lookup returns only the first.
        while found := {
            block.block_id
            for prefix_hash in hashes
            for block in pool.get_cached_block(prefix_hash, [group]) or ()
        }:
            self._ledger.erase(found, "corrupt")
            erased |= found
        return erased

    def _restart_or_end(self, cases: list[Case]) -> None:
        finishes, outcomes = self._checker.finishes, dict[Request, str]()
        to_restart, to_end = list[Request](), list[Request]()
        for case in cases:
            run, request = case.reader.run, case.reader.run.request
            was_held = finishes.held.pop(run, None) is not None
            # Some pooling tasks cannot be repeated, and those never read the prefix cache.
            cannot_repeat = (
                request.pooling_params is not None and not run.local_hit_tokens and not run.load
            )
            if request in to_end or (request.is_finished() and not was_held):
                outcomes.setdefault(request, "the request had ended")
            elif (
                was_held
                or run.has_sent_tokens()
                or cannot_repeat
                or self._restarter.is_spent(request)
            ):
                to_end.append(request)
                outcomes[request] = "the request ends with an error"
            else:
                if request.request_id in self._steps_to_undo or not run.is_restarted:
                    to_restart.append(request)
                outcomes[request] = "the request is recomputed"

        to_restart = [one for one in dict.fromkeys(to_restart) if one not in to_end]
        for request in to_restart:
            self._restarter.count_recomputation(request)
        for request in to_end:
            self._transfers.refuse_stores(request.request_id)
        self._restarter.preempt(to_restart)
        self._restarter.end_with_error(to_end)
        finishes.ready += (error_output(request, CORRUPTION_ERROR) for request in to_end)
        # vLLM hashes the last recurrent state of a decode only when it frees the request's blocks.
        computed = set[int]().union(*(case.computed_ids for case in cases))
        self._ledger.erase(computed, "corrupt")
        steps_to_undo, self._steps_to_undo = self._steps_to_undo, Counter()
        self._restarter.undo_steps(steps_to_undo)
        # A request that was preempted and admitted again can have a case for each of its runs.
        for case in cases:
            if outcome := outcomes.pop(case.reader.run.request, None):
                self._log.warn(partial(describe, self._checker, case.cause, case, outcome))


def _not_for_nan_recovery(
    causes: dict[int, Cause], run: Run, with_nan: Collection[str]
) -> dict[int, Cause]:
    """Leave out the NaNs for which it is enough that NaN recovery recomputes the request.

    That keeps the tokens that were sent. But a block that no longer has its checksum may have been
    wrong for many steps before the logits showed it: with finite damage, or with a hidden NaN.
    """
    if not (run.is_restarted or run.request.request_id in with_nan):
        return causes
    has_sent_tokens = run.has_sent_tokens()
    return {
        block_id: cause
        for block_id, cause in causes.items()
        if not cause.damage.is_non_finite or (has_sent_tokens and cause.damage.is_corrupt)
    }


def _ids_of(reader: Reader) -> Iterator[int]:
    return chain(*reader.tables, reader.other_ids)
