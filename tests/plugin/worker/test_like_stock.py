"""What kvscrub must leave as it is, compared with the same engine without it."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.releases import RUNNERS, selecting

PROMPT = scenarios.random_prompt(1, 15)

pytestmark = [pytest.mark.hooks, pytest.mark.parametrize("runner", RUNNERS)]


def same_in_every_mode(host, runner, scenario, *arguments, **variables):
    def run(mode):
        environment = selecting(runner) | {"KVSCRUB_MODE": mode} | variables
        return host.run(scenario, host.model("dense"), *arguments, environment=environment)

    stock = run("off")
    assert [run("allocate"), run("free")] == [stock, stock]
    return stock


def lives_in_the_runner(model, options):
    """After each step, the requests that it ran and those that the runner knows."""
    with driving(model, options, watched=False) as driver:
        runner, steps = driver.worker.model_runner, []
        known = (
            runner.req_states.req_id_to_index if hasattr(runner, "req_states") else runner.requests
        )
        execute = driver.worker.execute_model

        def record(step):
            result = execute(step)
            sets = step.num_scheduled_tokens, step.preempted_req_ids or (), known
            steps.append(["".join(sorted(name[0] for name in names)) for names in sets])
            return result

        driver.worker.execute_model = record
        # Both outgrow their first block, and there is one more.
        driver.add("a", PROMPT, 4)
        driver.add("b", PROMPT[::-1], 4)
        driver.finish()
        driver.ask([5], 1)
        return steps, driver.tokens("a"), driver.tokens("b")


def test_a_requests_life_in_the_runner(cpu_host, runner):
    options = cpu_host.engine_defaults | {"num_gpu_blocks_override": 4, "max_model_len": 32}
    options["enable_prefix_caching"] = False
    steps, *answers = same_in_every_mode(cpu_host, runner, lives_in_the_runner, options)
    ran, preempted, known = zip(*steps, strict=True)
    assert (ran[0], known[0]) == ("ab", "ab")
    assert "b" in ran[preempted.index("b") :], "unscheduled, then resumed"
    assert "b" not in known[-1]
    assert answers == cpu_host.transformers_answers("dense", [PROMPT, PROMPT[::-1]], 4)


def nans_in_logits(model, options):
    from vllm.v1.worker.gpu.metrics import logits

    with ExitStack() as stack:
        patches = stack.enter_context(pytest.MonkeyPatch.context())
        # The interpreter has no libdevice, and raises where a GPU samples from nothing but NaN.
        patches.setattr(np, "nanargmax", np.argmax)
        patches.setattr(logits, "libdevice", SimpleNamespace(isnan=lambda value: value != value))
        driver = stack.enter_context(driving(model, options, watched=False))
        driver.start("healthy", PROMPT[:3], 8)
        driver.start("victim", PROMPT[3:6], 8)
        layer = driver.layer_named("attn")
        with torch.inference_mode():
            dict(driver.checker.blocks())[layer][driver.blocks_of("victim", layer)] = 0xFF
        driver.step()
        return [request.num_nans_in_logits for request in driver.scheduler.running]


def test_with_recovery_off_vllm_still_counts_nans_in_logits(cpu_host, runner):
    settings = {"VLLM_COMPUTE_NANS_IN_LOGITS": "1", "KVSCRUB_ON_NAN": "off"}
    counts = same_in_every_mode(
        cpu_host, runner, nans_in_logits, cpu_host.engine_defaults, **settings
    )
    assert counts == [0, 1024]


def answers_around_a_reload(model, options, checkpoint):
    with driving(model, options, watched=False) as driver:
        before, _ = driver.ask(PROMPT, 1)
        cache = driver.bytes
        driver.llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint})
        assert driver.bytes == cache
        return [before, driver.ask(PROMPT, 1)[0]]


def test_weights_reload_in_place(cpu_host, runner):
    arguments = cpu_host.engine_defaults, cpu_host.model("retrained_dense")
    answers = same_in_every_mode(cpu_host, runner, answers_around_a_reload, *arguments)
    for name, answer in zip(["dense", "retrained_dense"], answers, strict=True):
        assert [answer] == cpu_host.transformers_answers(name, [PROMPT], 1)
    assert answers[0] != answers[1]
