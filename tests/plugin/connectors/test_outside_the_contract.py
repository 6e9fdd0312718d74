"""Plugins that write to blocks, or hand them out, in ways that vLLM's interfaces do not show."""

from functools import partialmethod
from importlib import import_module
from types import FunctionType, MethodType

import pytest

import kvscrub
from kvscrub.plugin.compat.connector_patches import methods_patched_by
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.nans import UNCHECKED
from tests.engines.offloading import THIRD_PARTY, connector_config
from tests.engines.releases import RUNNERS, needs_0_35, selecting

PROMPT = scenarios.random_prompt(1, 37)
RUNNER_MODULES = {"V1": "vllm.v1.worker.gpu_model_runner", "V2": "vllm.v1.worker.gpu.model_runner"}


def refusals_of(driver):
    """Why a reset and a forget are refused."""
    refusals = []
    for call, arguments in [(kvscrub.reset, ()), (kvscrub.forget, ("tenant",))]:
        with pytest.raises(kvscrub.KVScrubError) as refusal:
            call(driver.llm, *arguments)
        refusals.append(str(refusal.value))
    return refusals


def check_disabled(host, status, refusals, reason):
    (limit,) = status["limits"]
    assert reason in limit
    assert (status["protected"], status["backend"], status["blocks_cleared"]) == (False, None, 0)
    assert all(limit in refusal for refusal in refusals)
    assert "self-test" not in host.last_log


def ask_twice(model, options, runner=None):
    """Returns both answers, the loads, the status, and the refusals. `runner` is to be patched."""
    from tests.engines.third_party import NeverFlushes, Shared, load_before_each_step

    shared = Shared(is_async=False)
    shared.memory.is_hurried = True
    scenarios.prepare_vllm()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", shared, raising=False)
        if runner:
            load_before_each_step(patches, import_module(RUNNER_MODULES[runner]).GPUModelRunner)
        with driving(model, options, watched=False) as driver:
            answers = []
            for name in ("stores", "loads"):
                driver.add(name, PROMPT, logprobs=0)
                driver.finish()
                for _, store in shared.stores:
                    store.synchronize()
                answers.append(driver.answer(name))
            (tokens, log_probabilities), loaded = answers
            assert loaded == (tokens, pytest.approx(log_probabilities, abs=1e-4))
            return shared.memory.counts["loads"], driver.status, refusals_of(driver)


def serve_with(host, name, runner=None):
    """Vouching for the connector must change nothing."""
    connector = connector_config(name, THIRD_PARTY)
    options = {"kv_transfer_config": connector, "enable_prefix_caching": False}
    environment = {"KVSCRUB_ORDERED_CONNECTORS": f"{THIRD_PARTY}.{name}"}
    environment |= selecting(runner) if runner else {}
    arguments = host.model("dense"), host.engine_defaults | options, runner
    return host.run(ask_twice, *arguments, environment=environment)


@pytest.mark.hooks
def test_a_connector_that_patches_the_runner_keeps_its_loads(cpu_host):
    loads, status, refusals = serve_with(cpu_host, "LoadsUnasked", RUNNERS[0])
    assert loads == 2
    check_disabled(cpu_host, status, refusals, "GPUModelRunner.execute_model")


def execute_through_a_global(runner, *args, **kwargs):
    """It runs with the globals of another package, which has wrapped the connector's patch."""
    return _original(runner, *args, **kwargs)  # noqa: F821


def methods_found_after_each_kind_of_patch(model, options):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    from tests.engines.third_party import NeverFlushes, Shared

    def patch(*args):
        """This module is in the connector's package."""

    code, profilers = (
        execute_through_a_global.__code__,
        {"__name__": "profiler", "_original": patch},
    )
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", Shared(), raising=False)
        with driving(model, options, watched=False) as driver:
            runner, found = driver.worker.model_runner, []
            for owner, name, method in [
                (runner, "sample_tokens", MethodType(patch, runner)),
                (type(runner), "sample_tokens", partialmethod(patch)),
                (type(runner), "sample_tokens", FunctionType(code, profilers)),
                (type(runner), "load_model", patch),
            ]:
                with pytest.MonkeyPatch.context() as patched:
                    patched.setattr(owner, name, method)
                    found.append(methods_patched_by(get_kv_transfer_group(), driver.worker))
                vars(runner).pop(name, None)
            return found


@needs_0_35
def test_any_patch_that_runs_in_a_step_is_found_and_no_other(cpu_host):
    connector = {"kv_transfer_config": connector_config("LoadsInStep", THIRD_PARTY)}
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | connector
    found = cpu_host.run(methods_found_after_each_kind_of_patch, *arguments, environment=UNCHECKED)
    assert found == [*[["CPUModelRunner.sample_tokens"]] * 3, []]


def test_a_connector_with_a_second_way_to_start_loads_disables_kvscrub(cpu_host):
    _, status, refusals = serve_with(cpu_host, "HasASecondWayToLoad")
    check_disabled(cpu_host, status, refusals, "start_load_kv_before_update")


def serve_with_another_pool(model, options):
    from vllm.v1.core import kv_cache_coordinator

    class PoolOfAPlugin(kv_cache_coordinator.BlockPool):
        pass

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(kv_cache_coordinator, "BlockPool", PoolOfAPlugin)
        with driving(model, options, watched=False) as driver:
            answer, _ = driver.ask(PROMPT)
            return answer, driver.status, refusals_of(driver)


@pytest.mark.hooks
def test_a_plugins_own_block_pool_disables_kvscrub(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    environment = {"KVSCRUB_MODE": "free"}
    answer, *rest = cpu_host.run(serve_with_another_pool, *arguments, environment=environment)
    check_disabled(cpu_host, *rest, "PoolOfAPlugin")
    assert [answer] == cpu_host.transformers_answers("dense", [PROMPT])
