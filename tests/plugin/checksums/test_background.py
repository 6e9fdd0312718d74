"""The background check reads every final block in turn, within its share of the device's time."""

import time

import pytest

import kvscrub
from kvscrub.plugin.engine.checksums import background
from kvscrub.plugin.engine.startup import SCRUBBER
from tests.engines import corruption, scenarios
from tests.engines.corruption import BY_DEFAULT, CheckedEngine
from tests.engines.driver import driving
from tests.engines.nan_engine import options_for
from tests.engines.processes import FORKED

PROMPT = scenarios.random_prompt(1, 35)
LAYER = "model.layers.1.self_attn.attn"
WITH_CORRUPTER = {"worker_extension_cls": f"{corruption.__name__}.Corrupter"}


def damage_an_idle_engine(model, options):
    with scenarios.engine(model, options) as llm:

        def wait_for(key):
            for _ in range(600):
                if kvscrub.status(llm)[0][key]["scrub"]:
                    return
                time.sleep(0.1)
            pytest.fail(f"no background check has counted {key}")

        clean = scenarios.answers_of(scenarios.generate(llm, [PROMPT]))
        wait_for("verified_blocks")
        while kvscrub.audit(llm)["verified_blocks"] < 2:
            time.sleep(0.1)
        llm.collective_rpc("flip_bit_in", args=(LAYER, 2, 0))
        wait_for("corrupt_blocks")
        (again,) = scenarios.generate(llm, [PROMPT])
        return clean == scenarios.answers_of([again]), again.num_cached_tokens, kvscrub.status(llm)


@pytest.mark.hooks
def test_an_idle_engine_evicts_a_corrupt_block(cpu_host):
    """On this back end, the background check also takes the checksums."""
    options = options_for(cpu_host, "dense", **WITH_CORRUPTER)
    environment = FORKED | BY_DEFAULT | {"KVSCRUB_BACKEND": "torch", "KVSCRUB_SCRUB_PERIOD": "0.2s"}
    is_right, hit, (status,) = cpu_host.run(
        damage_an_idle_engine, cpu_host.model("dense"), options, environment=environment
    )
    assert (is_right, hit, status["verify"]) == (True, 16, "background")
    assert status["cleared_by_cause"]["corrupt"]["blocks"] == 1
    line = "corrupt block 2 on rank 0, found in the background. No running request held it."
    assert line in cpu_host.last_log


def read_by_the_clock(model, options):
    """Return each round's blocks in 100 s of a made-up clock, and the time that a block takes."""
    with pytest.MonkeyPatch.context() as patches, driving(model, options, watched=False) as driver:
        engine, checker = CheckedEngine(driver), SCRUBBER.get(driver.core).checker
        engine.ask(scenarios.random_prompt(2, 4 * engine.block_size), tokens=1)
        held = driver.blocks_of(engine.start(engine.prefix, 50), engine.attention)[:2]
        now = start = checker.background.next_round = time.monotonic()
        patches.setattr(background, "monotonic", lambda: now)
        checker.background._rest_of_pass, checker.background._last_round, read = [], start, []
        while (now := max(checker.background.next_round, now + 0.01)) < start + 100:
            read += (i for span in checker.background.take_round() for i in span.block_ids)
        (worker,) = checker._workers
        return read, held, driver.cached, worker.groups[0].seconds_per_block


def test_running_requests_come_first_within_the_share(cpu_host):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense")
    read, held, cached, seconds_per_block = cpu_host.run(read_by_the_clock, *arguments)
    assert (read[:2], set(read[: len(cached)])) == (held, cached)
    assert 0 < (len(read) - 1) * seconds_per_block <= 0.003 * 100


def test_a_period_is_the_time_of_one_pass(cpu_host):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense")
    period = {"KVSCRUB_SCRUB_PERIOD": "10s"}
    read, _, cached, _ = cpu_host.run(read_by_the_clock, *arguments, environment=period)
    assert {read.count(block_id) for block_id in cached} <= {10, 11}
