"""A step's list of ids: what it costs, and what happens when clearing it fails."""

import sys

import pytest

from kvscrub.adapters.torch_backend import TorchZeroer
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.releases import RUNNERS, selecting

TORCH = {"KVSCRUB_BACKEND": "torch"}
every_runner = pytest.mark.parametrize("runner", RUNNERS)


def allocate_without_tokens(model, options, allocations):
    with driving(model, options, watched=False) as driver:
        driver.checker.poison()
        listed = 0
        for _ in range(allocations // 10):
            blocks = driver.pool.get_new_blocks(10)
            step = driver.scheduler.schedule()
            assert not step.total_num_scheduled_tokens
            driver.worker.execute_model(step)
            listed += len(step.new_block_ids_to_zero)
            assert driver.dirty.isdisjoint(block.block_id for block in blocks)
            driver.checker.poison()
            driver.pool.free_blocks(blocks)
        return listed, driver.scheduler.schedule().new_block_ids_to_zero


@pytest.mark.hooks
@every_runner
def test_a_step_with_ids_and_no_tokens_clears_them_and_keeps_none(cpu_host, runner):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, 10_000
    listed, left = cpu_host.run(
        allocate_without_tokens, *arguments, environment=selecting(runner) | TORCH
    )
    assert listed == 10_000
    assert not left


def step_with_a_failing_clear(model, options):
    def fail(*args):
        raise OSError("the device is gone")

    with driving(model, options, watched=False) as driver, pytest.MonkeyPatch.context() as patches:
        driver.checker.poison()
        before = driver.bytes
        patches.setattr(TorchZeroer, "_zero_blocks", fail)
        driver.add("unprotected", [5, 6])
        with pytest.raises(OSError, match="the device is gone"):
            driver.finish()
        return driver.outputs, driver.bytes == before


@pytest.mark.hooks
@every_runner
def test_a_failed_clear_stops_the_step_before_any_layer_runs(cpu_host, runner):
    arguments = step_with_a_failing_clear, cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(*arguments, environment=selecting(runner) | TORCH) == ({}, True)


def lines_that_the_plugin_runs(model, options):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count if frame.f_globals.get("__name__", "").startswith("kvscrub.plugin") else None

    with driving(model, options, watched=False) as driver:
        sys.settrace(count)
        try:
            driver.ask(scenarios.random_prompt(1, 16), 2)
        finally:
            sys.settrace(None)
    return lines


@pytest.mark.parametrize("mode", ["allocate", "free"])
def test_no_work_in_a_step_grows_with_the_pool(cpu_host, mode):
    small, large = (
        cpu_host.run(
            lines_that_the_plugin_runs,
            cpu_host.model("dense"),
            cpu_host.engine_defaults | {"num_gpu_blocks_override": blocks},
            environment=TORCH | {"KVSCRUB_MODE": mode},
        )
        for blocks in (12, 1200)
    )
    assert 0 < small == large
