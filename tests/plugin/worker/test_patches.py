"""The worker's table of patches: when it is installed, what it costs, and how it comes off."""

import sys
from functools import partial

import pytest

from kvscrub.plugin.worker.patches import run_as_stock
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.nans import RECOVER, UNCHECKED
from tests.engines.offloading import OFFLOADING, connector_config, offload_to_host_memory
from tests.engines.releases import RUNNERS, selecting, skip_unless_served

PROMPT = scenarios.random_prompt(1, 18)
HYBRID = "mamba2_hybrid"
every_runner = pytest.mark.parametrize("runner", RUNNERS)


def patches_on(*owners):
    return {
        name: value
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, partial)
    }


def calls_during(action):
    """The module and the name of each Python function that runs."""
    calls = []

    def note(frame, event, argument):
        if event == "call":
            calls.append((frame.f_globals.get("__name__") or "", frame.f_code.co_name))

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def in_the_worker(calls):
    return [name for module, name in calls if module.startswith("kvscrub.plugin.worker")]


def serve_and_shut_down(model, options):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        with driving(model, options, watched=False) as engine:
            runner = engine.worker.model_runner
            owners = engine.worker, runner, runner.model, get_kv_transfer_group()
            at_start = patches_on(*owners)
            assert at_start.keys() >= {"execute_model", "sample_tokens", "start_load_kv"}
            engine.ask(PROMPT, salt="tenant")
            assert patches_on(*owners) == at_start
    return patches_on(*owners).keys() & at_start.keys()


@pytest.mark.hooks
@every_runner
def test_traffic_adds_no_patch_and_shutdown_removes_them_all(cpu_host, runner):
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector_config(OFFLOADING)}
    arguments = serve_and_shut_down, cpu_host.model("dense"), options
    assert not cpu_host.run(*arguments, environment=selecting(runner) | RECOVER)


def calls_in_a_decode_step(model, options):
    with driving(model, options, watched=False) as engine:
        engine.start("running", [5, 6], 8)
        return in_the_worker(calls_during(engine.step))


@pytest.mark.parametrize(("settings", "most_calls"), [(UNCHECKED, 1), ({}, 6)])
@every_runner
def test_a_step_that_lists_no_block_makes_few_calls(cpu_host, runner, settings, most_calls):
    arguments = calls_in_a_decode_step, cpu_host.model("dense"), cpu_host.engine_defaults
    calls = cpu_host.run(*arguments, environment=selecting(runner) | settings)
    # With V1, recovery also needs the wrapper of the request update.
    assert 0 < len(calls) <= most_calls + (runner == "V1" and not settings)


def wrap_during_warm_up(model, options):
    scenarios.prepare_vllm()
    from kvscrub.harness.interpreter.worker import InterpreterWorker

    warm_up, steps = InterpreterWorker.compile_or_warm_up_model, []

    def count_then_sample(sample_tokens, grammar_output):
        steps.append(None)
        return sample_tokens(grammar_output)

    def warm_up_then_wrap(worker):
        result, runner = warm_up(worker), worker.model_runner
        runner.sample_tokens = partial(count_then_sample, runner.sample_tokens)
        return result

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(InterpreterWorker, "compile_or_warm_up_model", warm_up_then_wrap)
        with driving(model, options, watched=False) as engine:
            engine.ask(PROMPT)
    return len(steps)


def test_a_wrapper_that_another_plugin_adds_during_start_up_stays(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(wrap_during_warm_up, *arguments, environment=RECOVER)


def switch_back_and_forth(model, options):
    with driving(model, options, watched=False) as engine:
        for is_stock in (True, True, False, True, False):
            engine.llm.collective_rpc(run_as_stock, args=(is_stock,))
            calls = calls_during(partial(engine.ask, PROMPT[:3], 1))
            zeroers = {module.split(".")[0] for module, name in calls if "zero_block_ids" in name}
            assert zeroers == {"vllm" if is_stock else "kvscrub"}
            assert ("execute_model" in in_the_worker(calls)) != is_stock
        assert engine.status["protected"]


@pytest.mark.hooks
@every_runner
def test_a_benchmark_can_switch_to_vllms_own_step_and_zeroer(cpu_host, runner):
    skip_unless_served(HYBRID, runner)
    arguments = switch_back_and_forth, cpu_host.model(HYBRID), cpu_host.engine_defaults
    cpu_host.run(*arguments, environment=selecting(runner))
