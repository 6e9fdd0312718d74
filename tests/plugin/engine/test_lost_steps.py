"""A step that vLLM drops gives back what it carried. The state machines lose steps at random."""

from contextlib import suppress

import pytest

import kvscrub
from tests.engines import scenarios
from tests.engines.driver import driving

pytestmark = [pytest.mark.hooks, pytest.mark.parametrize("asynchronous", [False, True])]

FIRST, SECOND = scenarios.random_prompt(1, 20), scenarios.random_prompt(2, 20)


def lose_the_next_step(engine, action):
    """The worker fails, and the engine ends its requests and its queue as fault tolerance does."""

    def fail(step):
        raise ConnectionError

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(engine.worker, "execute_model", fail)
        with suppress(ConnectionError):
            action()
            pytest.fail("no step was taken")
    engine.llm.llm_engine.abort_request(list(engine.scheduler.requests), internal=True)
    if engine.core.batch_queue:
        engine.core.batch_queue.clear()


def step_as_a_busy_loop_would(engine):
    engine.step_until(lambda: not (engine.scheduler.has_requests() or engine.core.batch_queue))


def run(host, scenario, asynchronous, blocks, **settings):
    options = {"async_scheduling": asynchronous, "num_gpu_blocks_override": blocks}
    options = host.engine_defaults | options | {"max_model_len": 32}
    environment = settings | {"KVSCRUB_BACKEND": "torch"}
    host.run(scenario, host.model("dense"), options, environment=environment)


def lose_the_clear_of_a_tenants_blocks(model, options):
    with driving(model, options, watched=False) as engine:
        engine.ask(FIRST, 1, salt="first")
        step_as_a_busy_loop_would(engine)
        assert engine.dirty == {1, 2}
        engine.add("second", SECOND, 1, salt="second")
        lose_the_next_step(engine, engine.step)
        kvscrub.forget(engine.llm, "first")
        assert engine.dirty == set()
        assert engine.cached == set(), "no step wrote the blocks that the lost one hashed"


def test_blocks_that_a_lost_step_gave_to_another_tenant_are_cleared(cpu_host, asynchronous):
    run(cpu_host, lose_the_clear_of_a_tenants_blocks, asynchronous, blocks=3)


def lose_the_clear_of_freed_blocks(model, options):
    with driving(model, options, watched=False) as engine:
        engine.start("stays", FIRST[:2], 10)
        engine.start("leaves", SECOND[:2], 10)
        engine.abort("leaves")
        lose_the_next_step(engine, engine.step)
        step_as_a_busy_loop_would(engine)
        assert engine.dirty == set()


def test_freed_blocks_on_a_lost_step_are_cleared(cpu_host, asynchronous):
    run(cpu_host, lose_the_clear_of_freed_blocks, asynchronous, blocks=8, KVSCRUB_MODE="free")


def lose_the_step_that_a_forget_waits_for(model, options):
    with driving(model, options, watched=False) as engine:
        engine.ask(FIRST, 1, salt="leaves")
        # With a step in flight, even one that is lost, the forget must wait for another.
        for _ in range(2):
            engine.add("stays", SECOND[:2], 10)
            lose_the_next_step(engine, engine.step)
        lose_the_next_step(engine, lambda: kvscrub.forget(engine.llm, "leaves"))
        assert engine.cached
        step_as_a_busy_loop_would(engine)
        assert engine.dirty == engine.cached == set(), "the first call has gone on"
        assert kvscrub.forget(engine.llm, "leaves")["blocks"] == 0


def test_a_forget_outlives_the_step_that_it_waits_for(cpu_host, asynchronous):
    run(cpu_host, lose_the_step_that_a_forget_waits_for, asynchronous, blocks=8)
