"""Concludes the checks that no step's output brings: at a finish, while idle, and for an audit."""

from concurrent.futures import Future
from math import inf

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.plugin.compat.engine import has_busy_loop
from kvscrub.plugin.compat.outputs import OutputsByClient
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.checksums.checker import Checker
from kvscrub.plugin.engine.checksums.scope import Verify
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.recovery.corruption import Repair
from kvscrub.plugin.engine.recovery.restarts import Restarter
from kvscrub.plugin.engine.steps import Steps
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.messages.ranks import ranks_in_step


class Verifier:
    def __init__(
        self,
        engine: EngineCore,
        checker: Checker,
        ledger: Ledger,
        steps: Steps,
        transfers: TransferRules,
        restarter: Restarter,
    ) -> None:
        self._engine, self._checker, self._steps = engine, checker, steps
        self._restarter = restarter
        self.repair = Repair(engine, checker, ledger, steps, transfers, restarter)

    def end_step(self, outputs: OutputsByClient) -> None:
        """Hold back the last outputs that wait for a check, and add those that no longer do."""
        checker = self._checker
        checker.end_step(outputs)
        if checker.checks.pending:
            is_last_step = not self._engine.scheduler.has_unfinished_requests()
            if checker.finishes.held or is_last_step:
                self._conclude_if_no_step_is_in_flight()
            if is_last_step:
                # An in-process engine may take no other step until its next request.
                checker.checks.send()
        if checker.finishes.ready:
            checker.finishes.deliver(outputs)

    def needs_step(self) -> bool:
        """Only the end of a step can send an output."""
        finishes = self._checker.finishes
        return bool(finishes.ready or (finishes.held and not self._steps.in_flight))

    def seconds_until_idle_round(self) -> float:
        engine, background = self._engine, self._checker.background
        if not background or self._steps.in_flight or not has_busy_loop(engine):
            return inf
        # The owner of a paused engine's workers may be training in them.
        if engine.is_scheduler_paused() or engine.model_executor.is_sleeping:
            return inf
        return background.seconds_until_idle_round()

    def check_while_idle(self) -> None:
        if self.seconds_until_idle_round() <= 0:
            self._checker.add_background_round()
            self._conclude_if_no_step_is_in_flight()

    def check_request(self, request_id: str) -> bool | Future[bool]:
        """Return whether the request's blocks are sound, for a finish that the front end found."""
        checker, failed = self._checker, self._restarter.failed
        run = checker.planner.runs.get(request_id)
        if run is None or checker.scope.verify is not Verify.ON:
            return request_id not in failed
        if not run.is_released:
            checker.planner.plan_full_read(run)
        answer = Future[bool]()
        checker.checks.current().callbacks.append(
            lambda: answer.set_result(request_id not in failed)
        )
        self._conclude_if_no_step_is_in_flight()
        if has_busy_loop(self._engine):
            return answer
        self._steps.run_while(lambda: not answer.done())
        return answer.result()

    def audit(self, selected: IdArray | slice) -> tuple[int, dict[int, IdArray]]:
        """Return what `Checker.compare_now` does, and have the corrupt blocks repaired."""
        checker = self._checker
        # Under `external_launcher` the other ranks may not be here, and a hit will find the block.
        if ranks_in_step(self._engine.vllm_config):
            return checker.compare_now(selected)
        self._conclude_if_no_step_is_in_flight()
        num_verified, by_rank = checker.compare_now(selected)
        if by_rank:
            for block_id in np.unique(np.concatenate(list(by_rank.values()))).tolist():
                checker.checks.current().add("scrub", checker.table.groups[block_id], [block_id])
            self._conclude_if_no_step_is_in_flight()
        return num_verified, by_rank

    def _conclude_if_no_step_is_in_flight(self) -> None:
        """Otherwise the end of the newest step concludes every check."""
        if not self._steps.in_flight:
            found = self._checker.conclude_due(None)
            self.repair.isolate(found, None, with_nan=())
            self.repair.conclude(found)
