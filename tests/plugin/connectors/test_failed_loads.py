"""A synchronous load fails after its step has computed from the blocks, and has hashed them."""

import pytest

import kvscrub
from tests.engines.cold import TOKENS, cold_answers, like
from tests.engines.driver import driving
from tests.engines.offloading import (
    OFFLOADING,
    THIRD_PARTY,
    connector_config,
    multi,
    offload_to_host_memory,
)
from tests.engines.releases import RUNNERS, selecting
from tests.engines.scenarios import random_prompt

pytestmark = pytest.mark.hooks

VOUCHED = {"KVSCRUB_ORDERED_CONNECTORS": f"{THIRD_PARTY}.LoadsInStep"}
PROMPTS = {name: random_prompt(seed, 53) for seed, name in enumerate(["none", "half", "aborted"])}
"""The step that loads a prompt's first two blocks computes a third from them."""


def result_of(driver, name):
    has_failed = driver.outputs[name].outputs[0].finish_reason == "error"
    return "error" if has_failed else driver.answer(name)


def fail_loads(model, options):
    """By prompt, the results of the requests that met the failure, of a later hit, and cold."""
    from tests.engines.third_party import NeverFlushes, Shared

    shared = Shared(is_async=False)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", shared, raising=False)
        with driving(model, options, watched=False) as driver:
            for prompt in PROMPTS.values():
                driver.ask(prompt[:33], 1)
            for _, store in shared.stores:
                store.synchronize()
            patches.setattr(NeverFlushes, "request_finished", lambda *args: (False, None))

            def fail(name, blocks_filled, sharers):
                (cold,), prompt = cold_answers(driver, [PROMPTS[name]]), PROMPTS[name]
                shared.blocks_filled = blocks_filled
                names = [f"{name} {at}" for at in range(sharers)]
                for one in names:
                    driver.add(one, prompt, TOKENS, logprobs=0)
                if name == "aborted":
                    driver.add("bystander", [5], 3)
                    driver.step()
                    driver.abort(names.pop())
                driver.finish()
                # A sound copy of the first two blocks makes the third reachable.
                shared.blocks_filled = None
                driver.ask(prompt[:33], 1)
                driver.add(f"after {name}", prompt, TOKENS, logprobs=0)
                driver.finish()
                results = [result_of(driver, one) for one in names]
                return results, driver.answer(f"after {name}"), cold

            failures = [fail("none", 0, sharers=1), fail("half", 1, sharers=2)]
            if options["async_scheduling"]:
                failures.append(fail("aborted", 1, sharers=1))
            return failures


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("policy", "asynchronous"), [("recompute", False), ("recompute", True), ("fail", True)]
)
def test_nothing_that_was_computed_from_it_is_used(cpu_host, runner, policy, asynchronous):
    transfer = connector_config("LoadsInStep", THIRD_PARTY) | {"kv_load_failure_policy": policy}
    options = cpu_host.engine_defaults | {
        "enable_prefix_caching": True,
        "num_gpu_blocks_override": 24,
        "kv_transfer_config": transfer,
        "async_scheduling": asynchronous,
    }
    environment = selecting(runner) | VOUCHED
    failures = cpu_host.run(fail_loads, cpu_host.model("dense"), options, environment=environment)
    for results, later, cold in failures:
        (right,) = like([cold], cpu_host)
        assert results == ["error" if policy == "fail" else right] * len(results)
        assert later == right


def fail_beside_a_second_store(model, options):
    """The `OffloadingConnector` stores the empty blocks, and the client has gone by then."""
    from tests.engines.third_party import NeverFlushes, Shared

    shared, later = Shared(is_async=False), [*PROMPTS["aborted"][:32], 6, 7]
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", shared, raising=False)
        memory = offload_to_host_memory(patches)
        memory.is_hurried = memory.is_discarding = True
        with driving(model, options, watched=False) as driver:
            cold = cold_answers(driver, [later])
            driver.ask(later, 1)
            for _, store in shared.stores:
                store.synchronize()
            kvscrub.reset(driver.llm)

            shared.blocks_filled = 0
            driver.add("aborted", PROMPTS["aborted"])
            driver.add("bystander", [5], 8)
            driver.step()
            driver.abort("aborted")
            driver.finish()
            shared.memory = type(shared.memory)()
            driver.add("later", later, TOKENS, logprobs=0)
            driver.finish()
            return [driver.answer("later")], cold


def test_its_blocks_are_not_loaded_from_another_connector(cpu_host):
    members = connector_config("LoadsInStep", THIRD_PARTY), connector_config(OFFLOADING)
    options = cpu_host.engine_defaults | {"enable_prefix_caching": True, "async_scheduling": True}
    options |= {"kv_transfer_config": multi(*members), "num_gpu_blocks_override": 24}
    model = cpu_host.model("dense")
    answers, cold = cpu_host.run(fail_beside_a_second_store, model, options, environment=VOUCHED)
    assert answers == like(cold, cpu_host)


def sample_with_a_seed(model, options):
    from tests.engines.third_party import NeverFlushes, Shared

    shared, prompt = Shared(is_async=False, blocks_filled=0), PROMPTS["none"]
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", shared, raising=False)
        with driving(model, options, watched=False) as driver:
            for name in ("cold", "failed"):
                driver.add(name, prompt, TOKENS, temperature=1, seed=1)
                driver.finish()
                for _, store in shared.stores:
                    store.synchronize()
            return driver.tokens("failed"), driver.tokens("cold")


@pytest.mark.skipif("V1" not in RUNNERS, reason="V2's seeds depend only on a token's position")
def test_the_dropped_tokens_do_not_advance_a_seeded_generator(cpu_host):
    transfer = connector_config("LoadsInStep", THIRD_PARTY)
    transfer["kv_load_failure_policy"] = "recompute"
    options = cpu_host.engine_defaults | {"enable_prefix_caching": False}
    arguments = cpu_host.model("dense"), options | {"kv_transfer_config": transfer}
    failed, cold = cpu_host.run(
        sample_with_a_seed, *arguments, environment=VOUCHED | selecting("V1")
    )
    assert failed == cold
