"""Orders a worker's clears with its KV connector: stores end, the clear runs, then loads start."""

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch

from kvscrub.integration.attributes import MissingHookError
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.load_streams import streams_that_must_wait
from kvscrub.plugin.compat.protocols import KVConnector, SchedulerOutput
from kvscrub.plugin.compat.runner import request_update_method
from kvscrub.plugin.patching import call_before, replaced, wrap

P = ParamSpec("P")
R = TypeVar("R")


class _Event(Protocol):
    def record(self) -> None: ...
    def synchronize(self) -> None: ...


def finish_stores_before_clears(runner: ModelRunner, connector: KVConnector) -> None:
    """Call `handle_preemptions`, which waits for stores from reused blocks, before a step clears.

    The V2 runner calls it only after its clear until 0.35, and vLLM's CPU runner still does. A
    runner's own calls in that step do nothing, because a second call could store cleared blocks.
    """

    def execute_after_stores(
        execute_model: Callable[Concatenate[SchedulerOutput, P], R],
        scheduler_output: SchedulerOutput,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        metadata = scheduler_output.kv_connector_metadata
        if metadata is None or not scheduler_output.new_block_ids_to_zero:
            return execute_model(scheduler_output, *args, **kwargs)
        connector.handle_preemptions(metadata)
        with replaced(connector, "handle_preemptions", lambda kv_connector_metadata: None):
            return execute_model(scheduler_output, *args, **kwargs)

    wrap(runner, "execute_model", execute_after_stores)


def finish_clears_before_loads(runner: ModelRunner, connector: KVConnector) -> str | None:
    """In a step that admits a load, make the load wait for the step's clear.

    A load runs on another stream, a thread or a NIC, and would overtake a clear that is still
    queued. The wait is for an event, so that it leaves out the forward pass queued behind it.

    Returns a note for status if a private name has moved. The wait on the host needs none, so
    protection is then still full.
    """
    try:
        streams = streams_that_must_wait(connector)
    except MissingHookError as error:
        _wait_on_host(runner, connector)
        return f"loads wait for the clear on the host, because this release has no {error.hook}"
    if streams is None or runner.device.type != "cuda":
        _wait_on_host(runner, connector)
    elif streams:
        _wait_on_device(runner, streams)
    return None


def _wait_on_device(runner: ModelRunner, load_streams: Sequence[torch.Stream]) -> None:
    # Unlike `torch.cuda.Event`, this finds the current stream without running Python code.
    cleared = torch.Event(runner.device)

    def record_and_wait() -> None:
        cleared.record()
        for stream in load_streams:
            cleared.wait(stream)

    _call_after_clear_for_load(runner, record_and_wait)


def _wait_on_host(runner: ModelRunner, connector: KVConnector) -> None:
    cleared: _Event = torch.get_device_module(runner.device).Event()
    must_wait = False

    def record() -> None:
        nonlocal must_wait
        cleared.record()
        must_wait = True

    def wait(*args: object, **kwargs: object) -> None:
        nonlocal must_wait
        if must_wait:
            cleared.synchronize()
            must_wait = False

    _call_after_clear_for_load(runner, record)
    call_before(connector, "start_load_kv", wait)


def _call_after_clear_for_load(runner: ModelRunner, callback: Callable[[], None]) -> None:
    """Call `callback()` in each step that admits a load, once the step's clear is queued."""

    def update_then_call(
        update: Callable[[SchedulerOutput], R], scheduler_output: SchedulerOutput
    ) -> R:
        block_ids = scheduler_output.new_block_ids_to_zero
        result = update(scheduler_output)
        if isinstance(block_ids, StepIds) and block_ids.admits_load:
            callback()
        return result

    wrap(runner, request_update_method(runner), update_then_call)
