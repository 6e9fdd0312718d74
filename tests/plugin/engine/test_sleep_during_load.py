"""A request that waits with blocks while only the workers sleep is recomputed."""

import pytest

from kvscrub.plugin.compat.engine import waits_for_load
from tests.engines import scenarios
from tests.engines.driver import driving

PROMPT = scenarios.random_prompt(1, 20)
OPTIONS = {
    "worker_cls": "tests.engines.sleeper.SleepingWorker",
    "kv_transfer_config": {
        "kv_connector": "SlowLoader",
        "kv_connector_module_path": "tests.engines.slow_loader",
        "kv_role": "kv_consumer",
    },
}


def sleep_during_a_load(model, options, has_load_ended):
    from tests.engines.slow_loader import SlowLoader

    with driving(model, options, watched=False) as engine, pytest.MonkeyPatch.context() as patches:
        engine.add("loading", PROMPT, salt="loading", logprobs=0)
        engine.step_until(lambda: engine.held)
        patches.setattr(SlowLoader, "is_load_stalled", False)
        patches.setattr(SlowLoader, "get_num_new_matched_tokens", lambda *request: (0, False))
        # With no block for the rest of its prompt, it goes on waiting after its load.
        others = engine.pool.get_new_blocks(engine.pool.get_num_free_blocks())
        (request,) = engine.scheduler.requests.values()
        engine.step_until(lambda: waits_for_load(request) != has_load_ended)
        engine.llm.collective_rpc("sleep")
        engine.llm.collective_rpc("wake_up")

        engine.pool.free_blocks(others)
        engine.finish()
        engine.add("cold", PROMPT, logprobs=0)
        engine.finish()
        return engine.answer("loading"), engine.answer("cold")


@pytest.mark.parametrize("has_load_ended", [False, True])
def test_a_request_whose_load_lost_its_blocks_gets_the_right_answer(cpu_host, has_load_ended):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | OPTIONS, has_load_ended
    (tokens, logprobs), cold = cpu_host.run(
        sleep_during_a_load, *arguments, environment={"KVSCRUB_ON_NAN": "off"}
    )
    assert (tokens, pytest.approx(logprobs, abs=1e-4)) == cold
