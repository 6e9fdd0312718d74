"""Checks, in each step that lists blocks to clear, that the worker protects what it says."""

import weakref
from collections.abc import Callable
from typing import NoReturn, cast

from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat.protocols import SchedulerOutput
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.strict import StrictModeError
from kvscrub.plugin.patching import hold_original
from kvscrub.plugin.worker.bindings import follow_new_tensors
from kvscrub.plugin.worker.state import WorkerState


def check_steps(state: WorkerState, runner: ModelRunner) -> None:
    """Hook the runner's steps that list blocks to clear.

    Before one, switch the zeroer to any new cache tensors. After it, record a limit if the zeroer
    did not receive the whole list. In strict mode, any limit then stops the worker.
    """
    counts, is_strict = state.counts, state.settings.strict
    originals, get_self = hold_original(runner, "execute_model")
    get_runner = cast("Callable[[], ModelRunner]", weakref.ref(runner))

    # Not `wrap`: most steps list no block, and each call shows in a small model's speed.
    def execute_and_check(
        scheduler_output: SchedulerOutput, *args: object, **kwargs: object
    ) -> object:
        if not (block_ids := scheduler_output.new_block_ids_to_zero):
            return originals.execute_model(get_self(), scheduler_output, *args, **kwargs)
        runner = get_runner()
        if state.bindings and not state.bindings.look_unchanged():
            follow_new_tensors(state, runner)
        if is_strict:
            _stop_if_limited(state, runner)
        expected_ids = counts.ids_from_steps + len(block_ids)
        output = originals.execute_model(get_self(), scheduler_output, *args, **kwargs)
        if counts.ids_from_steps < expected_ids and not state.step_limit:
            state.step_limit = f"{type(runner).__name__} did not clear a step's new blocks"
            logger.warning("kvscrub is NOT protecting this worker: %s.", state.step_limit)
        if is_strict:
            _stop_if_limited(state, runner)
        return output

    vars(runner)["execute_model"] = execute_and_check


def _stop_if_limited(state: WorkerState, runner: ModelRunner) -> None:
    """If the worker has a limit, raise, so that no token of this step or a later one is served."""
    if not (limits := state.present_limits):
        return
    error = StrictModeError(limits)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise error

    # An engine that has queued the sampling does not look at the result of `execute_model`.
    vars(runner).update(execute_model=refuse, sample_tokens=refuse)
    if runner.parallel_config.world_size > 1:
        # The engine hears only one rank's errors, but it stops when any worker's process ends.
        logger.error("%s", error)
        raise SystemExit(1)
    raise error
