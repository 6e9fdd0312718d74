"""Evicts a corrupt block and all that was computed from it, and restarts or ends its requests.

A request is recomputed if it has sent no token since its admission. Otherwise some of its tokens
may have come from the wrong bytes, and it ends with an error.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, count
from typing import NamedTuple

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import block_sizes, has_busy_loop, split_block_hash
from kvscrub.plugin.compat.outputs import error_output
from kvscrub.plugin.compat.preemption import end_with_error
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.checksums.checker import Checker, Damage, Findings
from kvscrub.plugin.engine.checksums.checks import Reader, Run, Span
from kvscrub.plugin.engine.checksums.scope import Verify
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.recovery.blocks import running_holders
from kvscrub.plugin.engine.recovery.report import LimitedLog, quote
from kvscrub.plugin.engine.recovery.restarts import Restarter
from kvscrub.plugin.engine.steps import Step, Steps
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.messages.checksums import CORRUPTION_ERROR, When
from kvscrub.plugin.messages.ranks import ranks_in_step
from kvscrub.plugin.patching import Attachment

_OCCASIONS: dict[When, str] = {
    "hit": "on a hit",
    "load": "after a load",
    "scrub": "in the background",
    "finish": "when a request gave it up",
}
_HAS_FAILED: Attachment[bool] = Attachment("has_failed_a_check")


class _Cause(NamedTuple):
    damage: Damage
    when: When
    connector: str | None
    """The one that loaded the block, if the block was wrong when it was first read."""


@dataclass
class _Case:
    """A request that may have computed from a corrupt block."""

    run: Run
    cause: _Cause
    block_id: int
    """The first of its blocks that is corrupt, or that was computed from the corrupt one."""
    first_token: int | None
    """Where that block starts. It is not known for a block that is not in the request's table."""
    computed_ids: set[int] = field(default_factory=set)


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
        self._cases: list[_Case] = []
        self._steps_to_undo = Counter[str]()

    def isolate(
        self, found: Sequence[Findings], step: Step | None, with_nan: Collection[str]
    ) -> bool:
        """Evict the blocks, and drop the outputs of their requests in `step` and later ones.

        Return whether there is such a request. NaN recovery sees to the blocks that are not finite
        in the requests `with_nan`.
        """
        for findings in found:
            if findings.damage:
                self._isolate(findings, with_nan)
        names = [case.run.request.request_id for case in self._cases]
        for one in (step, *self._steps.in_flight) if names else ():
            self._steps_to_undo.update(one.drop_outputs(set(names) - set(with_nan)) if one else ())
        return bool(names)

    def conclude(self, found: Sequence[Findings]) -> None:
        """Restart or end the requests, and release the outputs that waited for these checks."""
        cases, self._cases = self._cases, []
        if cases:
            self._restart_or_end(cases)
        for findings in found:
            for callback in findings.check.callbacks:
                callback()

    def settle(self) -> None:
        """Conclude every check now. No step may be in flight."""
        found = self._checker.conclude_due(None)
        self.isolate(found, None, ())
        self.conclude(found)

    def check_request(self, request_id: str) -> bool | Future[bool]:
        """Return whether the request's blocks are sound, for a finish that the front end found."""
        checker = self._checker
        run = checker.planner.runs.get(request_id)
        if run is None or checker.scope.verify is not Verify.ON:
            failed = (one.output for one in checker.finishes.ready)
            return not any(
                one.request_id == request_id and one.stop_reason == CORRUPTION_ERROR
                for one in failed
            )
        if not run.is_released:
            checker.planner.read_all(run)
        answer = Future[bool]()
        checker.checks.current().callbacks.append(
            lambda: answer.set_result(not _HAS_FAILED.is_set(run.request))
        )
        if not self._steps.in_flight:
            self.settle()
        if has_busy_loop(self._engine):
            return answer
        self._steps.run_while(lambda: not answer.done())
        return answer.result()

    def audit(self, selected: IdArray | slice) -> tuple[int, dict[int, IdArray]]:
        """Return what `Checker.compare_now` does, and have the corrupt blocks repaired."""
        checker = self._checker
        # Under `external_launcher` the other ranks may not be here, and a hit will find the block.
        can_repair = not ranks_in_step(self._engine.vllm_config)
        if can_repair and not self._steps.in_flight:
            self.settle()
        num_verified, by_rank = checker.compare_now(selected)
        if by_rank and can_repair:
            for block_id in np.unique(np.concatenate(list(by_rank.values()))).tolist():
                span = Span("scrub", checker.table.groups[block_id], [block_id])
                checker.checks.current().spans.append(span)
            if not self._steps.in_flight:
                self.settle()
        return num_verified, by_rank

    def _isolate(self, findings: Findings, with_nan: Collection[str]) -> None:
        check, checker = findings.check, self._checker
        causes = {one.block_id: self._cause_of(one, findings) for one in findings.damage}
        finite = {i: cause for i, cause in causes.items() if not cause.damage.is_non_finite}
        cases, with_readers = list[_Case](), set[int]()

        def find_cases(readers: Iterable[Reader], bad: dict[int, _Cause]) -> Iterator[_Case]:
            for reader in readers:
                run = reader.run
                if run.is_repaired:
                    continue
                has_nan = run.is_restarted or run.request.request_id in with_nan
                if has_nan:
                    with_readers.update(bad.keys() & chain(*reader.tables, reader.other_ids))
                relevant = finite if has_nan and bad is causes else bad
                if case := self._case_of(reader, relevant):
                    run.is_repaired = True
                    yield case

        cases += find_cases(check.readers, causes)
        live = checker.checks.unchanged(causes) - findings.reused_ids
        # A prompt that computes NaN is no corruption, and NaN recovery finds who else holds it.
        live -= {i for i in with_readers if i in causes and not causes[i].damage.is_mismatch}
        cases += find_cases(self._holders(live), causes)
        for block_id in live:
            if prefix_hash := self._ledger.pool.blocks[block_id].block_hash:
                self._transfers.refuse_hash(split_block_hash(prefix_hash)[0])
        self._ledger.erase(live, "corrupt")

        # The list grows, because other requests can hold what these have computed.
        done = 0
        while done < len(cases):
            batch, done, computed = cases[done:], len(cases), dict[int, _Cause]()
            for case in batch:
                self._evict_what_followed(case)
                computed |= dict.fromkeys(case.computed_ids, case.cause)
            checker.table.mark_corrupt(list(checker.checks.unchanged(computed)))
            cases += find_cases(self._holders(set(computed)), computed)

        self._cases += cases
        with_cases = {case.cause.damage.block_id for case in cases}
        for block_id, cause in causes.items():
            damage = cause.damage
            if damage.is_mismatch or (damage.is_non_finite and block_id in with_cases):
                checker.num_corrupt[cause.when] += 1
            if damage.is_mismatch and block_id not in with_cases | with_readers:
                self._log.warn(partial(self._describe, cause, None, "it was evicted"))

    def _cause_of(self, damage: Damage, findings: Findings) -> _Cause:
        load = findings.check.loads.get(damage.block_id)
        if load:
            return _Cause(damage, "load", type(load.connector).__name__)
        return _Cause(damage, findings.check.span_of[damage.block_id].when, None)

    def _holders(self, block_ids: set[int]) -> Iterator[Reader]:
        get_block_ids, runs = (
            self._scheduler.kv_cache_manager.get_block_ids,
            self._checker.planner.runs,
        )
        for request in running_holders(self._scheduler, block_ids):
            if run := runs.get(request.request_id):
                yield Reader(run, get_block_ids(request.request_id))

    def _case_of(self, reader: Reader, bad: dict[int, _Cause]) -> _Case | None:
        firsts = [
            next(compress(zip(count(0, size), table), map(bad.__contains__, table)))
            for table, size in zip(reader.tables, self._block_sizes, strict=False)
            if not bad.keys().isdisjoint(table)
        ]
        if (other_id := next(filter(bad.__contains__, reader.other_ids), None)) is not None:
            return _Case(reader.run, bad[other_id], other_id, None)
        if not firsts:
            return None
        first_token, block_id = min(firsts)
        return _Case(reader.run, bad[block_id], block_id, first_token)

    def _evict_what_followed(self, case: _Case) -> None:
        """Erase the blocks that the request computed or loaded after its first bad one.

        Look them up by hash too, because it may have given them up, or never had them in a table.
        """
        run, pool = case.run, self._ledger.pool
        request, from_token = run.request, max(case.first_token or 0, run.local_hit_tokens)
        block_ids = set[int]()
        if not run.is_released and self._checker.planner.runs.get(request.request_id) is run:
            tables = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
            sized = zip(tables, self._block_sizes, strict=True)
            block_ids.update(*(table[from_token // size :] for table, size in sized))
            block_ids.discard(NULL_BLOCK)
            self._ledger.erase(block_ids, "corrupt")
        block_ids |= self._erase_by_hash(request.block_hashes[from_token // pool.hash_block_size :])
        case.computed_ids = block_ids
        self._transfers.refuse_loads(request, from_token)

    def _erase_by_hash(self, hashes: Sequence[bytes]) -> set[int]:
        pool, groups, erased = self._ledger.pool, range(len(self._block_sizes)), set[int]()
        # Of several blocks with one hash, the pool's lookup returns only the first.
        while found := {
            block.block_id
            for prefix_hash in hashes
            for group in groups
            for block in pool.get_cached_block(prefix_hash, [group]) or ()
        }:
            self._ledger.erase(found, "corrupt")
            erased |= found
        return erased

    def _restart_or_end(self, cases: list[_Case]) -> None:
        finishes, outcomes = self._checker.finishes, dict[Request, str]()
        to_restart, to_end = list[Request](), list[Request]()
        for case in cases:
            run, request = case.run, case.run.request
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
            _HAS_FAILED.set(request, True)
            self._transfers.refuse_stores(request.request_id)
        self._restarter.preempt(to_restart)
        end_with_error(self._scheduler, to_end)
        finishes.ready += (error_output(request, CORRUPTION_ERROR) for request in to_end)
        # vLLM hashes the last recurrent state of a decode only when it frees the request's blocks.
        computed = set[int]().union(*(case.computed_ids for case in cases))
        self._ledger.erase(computed, "corrupt")
        steps_to_undo, self._steps_to_undo = self._steps_to_undo, Counter()
        self._restarter.undo_steps(steps_to_undo)
        for case in cases:
            self._log.warn(partial(self._describe, case.cause, case, outcomes[case.run.request]))

    def _describe(self, cause: _Cause, case: _Case | None, outcome: str) -> str:
        damage = cause.damage
        line = f"kvscrub: corrupt block {damage.block_id} on rank {damage.rank}, found "
        line += _OCCASIONS[cause.when]
        if case:
            line += f", in request {quote(case.run.request.request_id)}"
        line += f". {self._source_of(cause, case)}."
        if damage.is_non_finite:
            line += " It has a NaN or an infinity."
        elif not damage.is_mismatch:
            line += " It was computed from corrupt bytes, or was found to be corrupt before."
        elif damage.is_zero:
            line += " It holds nothing but zeros."
        elif other := self._checker.describe_mix_up(damage):
            line += f" It has the checksum of {other}, so this is a mix-up and not noise."
        return f"{line} Outcome: {outcome}."

    def _source_of(self, cause: _Cause, case: _Case | None) -> str:
        if case and case.block_id != cause.damage.block_id:
            return f"The request's block {case.block_id} was computed from it"
        connector = cause.connector
        if case and case.first_token is not None:
            run, token = case.run, case.first_token
            if token >= run.local_hit_tokens:
                if not run.load or token >= run.load.end:
                    return "The request computed it"
                connector = type(run.load.connector).__name__
        elif case and not connector and not case.run.local_hit_tokens:
            return (
                "The request computed it"
                if not case.run.load
                else "The request computed or loaded it"
            )
        if connector:
            return f"Its bytes came from the KV connector {connector}"
        return (
            "Its bytes came from a hit in the prefix cache"
            if case
            else "No running request held it"
        )
