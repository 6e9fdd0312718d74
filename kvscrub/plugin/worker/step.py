"""A worker's step, in the order in which things happen.

    execute_model          follow new cache tensors, flush the connector's stores
        update_requests    vLLM calls the zeroer and copies blocks; loads wait for this point
        the model runs     and afterwards the whole list must have been cleared
    sample_tokens          check the logits, sample, and name the requests that had a NaN

Most steps list no block, and each Python call shows in a small model's speed. So a feature that is
off, or has nothing to do in a step, costs that step a test of an attribute and no call.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from kvscrub.integration.attributes import MissingHookError
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.protocols import SchedulerOutput
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.strict import StrictModeError
from kvscrub.plugin.workarounds.freed_entries import update_with_freed_entries
from kvscrub.plugin.workarounds.pooled_chunks import drop_chunks_of_resumed
from kvscrub.plugin.worker.state import WorkerState
from kvscrub.plugin.worker.zeroer import follow_new_tensors

Method = Callable[..., object]


class WorkerStep:
    """Each public method wraps one of vLLM's, and takes that as its first argument."""

    def __init__(self, state: WorkerState, runner: ModelRunner) -> None:
        self._state, self._runner = state, runner

    def execute_pipeline_stage(
        self, execute: Method, scheduler_output: SchedulerOutput, *args: object, **kwargs: object
    ) -> object:
        """A stage's worker chooses a graph before its runner does, to size what it receives."""
        if (guard := self._state.graph_guard) and guard.begin_step(scheduler_output):
            execute = partial(guard.call_as_mixed_batch, execute)
        return execute(scheduler_output, *args, **kwargs)

    def execute_model(
        self, execute: Method, scheduler_output: SchedulerOutput, *args: object, **kwargs: object
    ) -> object:
        state, runner = self._state, self._runner
        if state.strict_error:
            raise state.strict_error
        if (guard := state.graph_guard) and guard.begin_step(scheduler_output):
            execute = partial(guard.call_as_mixed_batch, execute)
        if not (block_ids := scheduler_output.new_block_ids_to_zero):
            return execute(scheduler_output, *args, **kwargs)

        if state.bindings and not state.bindings.look_unchanged():
            follow_new_tensors(state, runner)
        if state.settings.strict:
            self._stop_if_limited()
        expected_ids = state.counts.ids_from_steps + len(block_ids)
        transfers = state.transfer_order
        with transfers.flush_stores(scheduler_output) if transfers else nullcontext():
            output = execute(scheduler_output, *args, **kwargs)
        if state.counts.ids_from_steps < expected_ids and not state.step_limit:
            state.step_limit = f"{type(runner).__name__} did not clear a step's new blocks"
            state.reader = None
            logger.warning("kvscrub is NOT protecting this worker: %s.", state.step_limit)
        if state.settings.strict:
            self._stop_if_limited()
        return output

    def update_requests(self, update: Method, scheduler_output: SchedulerOutput) -> object:
        state, block_ids = self._state, scheduler_output.new_block_ids_to_zero
        if state.drops_pooled_chunks:
            drop_chunks_of_resumed(self._runner, scheduler_output)
        if state.rewinder:
            state.rewinder.rewind_resumed(scheduler_output)
        if state.rewrites_block_tables:
            result = update_with_freed_entries(self._runner, update, scheduler_output)
        else:
            result = update(scheduler_output)
        if state.transfer_order and isinstance(block_ids, StepIds) and block_ids.admits_load:
            state.transfer_order.make_loads_wait()
        return result

    def sample_tokens(self, sample: Method, grammar_output: object) -> object:
        state, check = self._state, self._state.logits_check
        if state.strict_error:
            raise state.strict_error
        if (guard := state.graph_guard) and guard.covers_drafter and guard.step_has_prefill:
            sample = partial(guard.call_as_mixed_batch, sample)
        try:
            is_checked = check is not None and check.begin_step()
        except MissingHookError as error:
            is_checked = False
            self._go_on_without_check(error)
        if state.rewinder:
            state.rewinder.save_generators()
        output = sample(grammar_output)
        if check and is_checked:
            try:
                check.report(output)
            except MissingHookError as error:
                self._go_on_without_check(error)
        return output

    def _go_on_without_check(self, error: MissingHookError) -> None:
        """Only a step shows that a port or a plugin gets its logits by a way of its own."""
        if self._state.settings.is_on_nan_set:
            raise error
        reason = f"this vLLM has no {error.hook}"
        self._state.stop_checking_for_nans(reason)
        logger.warning("kvscrub has turned NaN recovery off in this worker, because %s.", reason)

    def _stop_if_limited(self) -> None:
        """If the worker has a limit, raise, so that no token of this or a later step is served."""
        if not (limits := self._state.present_limits):
            return
        error = self._state.strict_error = StrictModeError(limits)
        if self._runner.parallel_config.world_size > 1:
            # The engine hears only one rank's errors, but it stops when any worker's process ends.
            logger.error("%s", error)
            raise SystemExit(1)
        raise error
