"""Clears freed blocks when no step with tokens will carry them to the workers."""

from time import monotonic

from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.engine import can_queue_calls, has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.steps import Steps
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import is_one_of_launched_replicas
from kvscrub.plugin.messages.rpc import call_workers

_SECONDS_FOR_STORES = 10


class IdleClearer:
    def __init__(
        self, engine: EngineCore, ledger: Ledger, steps: Steps, transfers: TransferRules
    ) -> None:
        self._engine, self._ledger, self._steps, self._transfers = engine, ledger, steps, transfers

    def clear_after_step(self, model_executed: bool) -> None:
        # Requests can wait for a load, a grammar or free blocks through many empty steps.
        if not model_executed and self._can_clear_behind_steps_in_flight():
            self._clear_now()
        else:
            self.clear_if_idle()

    def clear_if_idle(self) -> None:
        engine = self._engine
        if not (self._ledger.due or self._ledger.flushed):
            return
        has_steps_to_finish = self._steps.in_flight and has_busy_loop(engine)
        if not has_steps_to_finish and not engine.scheduler.has_unfinished_requests():
            self._clear_now()

    def step_until_cleared(self) -> None:
        """Take the empty steps that end a connector's stores from the blocks that are due."""
        engine, deadline = self._engine, monotonic() + _SECONDS_FOR_STORES
        # Under `external_launcher`, even an empty step waits for the other data-parallel ranks,
        # which may have nothing to clear.
        if not is_one_of_launched_replicas(engine.vllm_config):
            self._steps.run_while(
                lambda: (self._ledger.due or engine.batch_queue) and monotonic() < deadline
            )
        if self._ledger.due:
            logger.warning(
                "kvscrub has not zeroed %d freed blocks yet, because the KV connector may still be "
                "storing them.",
                len(self._ledger.due),
            )

    def _can_clear_behind_steps_in_flight(self) -> bool:
        """Whether no step in flight has tokens, and a call would reach the workers after them.

        While requests wait, asynchronous scheduling always has such a step in flight.
        """
        in_flight = self._steps.in_flight
        if any(step.output.total_num_scheduled_tokens for step in in_flight):
            return False
        return not in_flight or can_queue_calls(self._engine.model_executor)

    def _clear_now(self) -> None:
        ledger = self._ledger
        # Otherwise only a step can flush the stores, and a due block makes the engine take one.
        if not self._transfers.may_be_storing_free_blocks():
            ledger.take_due(in_stores=())
        listed = ledger.append_flushed_to(StepIds())
        try:
            if not listed or all(call_workers(self._engine, worker_calls.clear_freed, listed)):
                ledger.flushed.clear()
        except Exception:
            # If fault tolerance recovers the engine, a step will take these blocks.
            ledger.mark_due(listed)
            raise
