"""`KVSCRUB_RETENTION` on real engines. The state machine checks the exact times."""

import asyncio
import time

import pytest

import kvscrub
from kvscrub.plugin.engine import ledger, retention
from tests.engines import inspector, scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    THIRD_PARTY,
    connector_config,
    offload_to_host_memory,
)
from tests.engines.processes import FORKED
from tests.public_keys import EMPTY_AUDIT

PROMPT = scenarios.random_prompt(1, 40)
_PATIENCE_SECONDS = 60


def expire_in_process(model, options):
    now = 0
    with pytest.MonkeyPatch.context() as patches, driving(model, options) as engine:
        for module in (ledger, retention):
            patches.setattr(module, "monotonic", lambda: now)
        answer, _ = engine.ask(PROMPT)
        assert engine.dirty == engine.cached != set(), "blocks with no hash go as in free mode"
        for now in (299, 598):  # noqa: B007
            assert engine.ask(PROMPT) == (answer, 32), "a hit starts the time again"

        now = 899
        status = engine.status
        assert (status["retention_seconds"], status["oldest_cached_seconds"]) == (300, 301)
        assert "has no loop" in status["details"]["retention"]
        engine.add("late", PROMPT)
        assert engine.dirty == engine.cached == set()
        assert engine.cleared("retention") == 2
        engine.finish()
        assert (engine.tokens("late"), engine.outputs["late"].num_cached_tokens) == (answer, 0)


@pytest.mark.hooks
def test_an_in_process_engine_expires_blocks_before_it_takes_a_request(host):
    environment = {"KVSCRUB_RETENTION": "5m"}
    host.run(expire_in_process, host.model("dense"), host.engine_defaults, environment=environment)
    assert "KVSCRUB_RETENTION is set, but this engine" in host.last_log


def expire_while_a_request_waits(model, options):
    now = 0
    with pytest.MonkeyPatch.context() as patches, driving(model, options, watched=False) as engine:
        for module in (ledger, retention):
            patches.setattr(module, "monotonic", lambda: now)
        engine.ask(PROMPT)
        # As leases do, this leaves too few blocks for the next request.
        engine.pool.get_new_blocks(engine.pool.get_num_free_blocks() - 3)
        engine.add("waits", scenarios.random_prompt(2, 60))
        engine.step()
        assert engine.dirty == engine.cached != set()
        now = 301
        for _ in range(3):
            engine.step()
        assert not engine.scheduler.running
        assert engine.dirty == engine.cached == set()


@pytest.mark.hooks
@pytest.mark.parametrize("asynchronous", [False, True])
def test_blocks_are_zeroed_while_no_request_can_be_scheduled(cpu_host, asynchronous):
    options = cpu_host.engine_defaults | {"async_scheduling": asynchronous}
    environment = {"KVSCRUB_RETENTION": "5m", "KVSCRUB_BACKEND": "torch"}
    arguments = cpu_host.model("dense"), options
    cpu_host.run(expire_while_a_request_waits, *arguments, environment=environment)


def expire_many_at_once(model, options):
    now = 0
    with pytest.MonkeyPatch.context() as patches, driving(model, options, watched=False) as engine:
        for module in (ledger, retention):
            patches.setattr(module, "monotonic", lambda: now)
        patches.setattr(retention, "MOST_BLOCKS_BETWEEN_STEPS", 2)
        for seed in range(4):
            engine.ask(scenarios.random_prompt(seed, 33), 1)
        now, left = 301, []
        for _ in range(2):
            engine.step()
            left.append(len(engine.cached))
        engine.add("late", [5])
        return [*left, len(engine.cached | engine.dirty)]


def test_each_step_waits_for_one_batch_and_a_new_request_for_all(cpu_host):
    environment = {"KVSCRUB_RETENTION": "5m", "KVSCRUB_BACKEND": "torch"}
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(expire_many_at_once, *arguments, environment=environment) == [6, 4, 0]


def hit_then_load_past_the_window(model, options):
    long_prompt = scenarios.random_prompt(1, 130)
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches).is_hurried = True
        with driving(model, options, watched=False) as engine:
            engine.ask(long_prompt, 1, salt="tenant")
            engine.pool.evict_blocks(engine.cached)
            engine.ask(long_prompt[:33], 1, salt="tenant")
            assert engine.ask(long_prompt, 1, salt="tenant")[1] == 128
            assert engine.status["cached_blocks"] == len(engine.cached - engine.held)


@pytest.mark.hooks
def test_a_block_that_is_hit_but_lies_before_the_window_keeps_its_age(cpu_host):
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector_config(OFFLOADING)}
    options |= {"max_model_len": 144, "num_gpu_blocks_override": 48}
    environment = {"KVSCRUB_BACKEND": "torch"}
    arguments = cpu_host.model("windowed"), options
    cpu_host.run(hit_then_load_past_the_window, *arguments, environment=environment)


def wait_until_nothing_remains(llm):
    """These calls make the engine neither step nor look at the time."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while llm.collective_rpc("count_dirty_blocks") != [0]:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert kvscrub.audit(llm) == EMPTY_AUDIT


def expire_while_idle(model, options):
    with pytest.MonkeyPatch.context() as patches:
        # A forked engine has these patches too. Its stores end only after 30 steps.
        offload_to_host_memory(patches)
        with scenarios.engine(model, options) as llm:
            scenarios.generate(llm, [PROMPT])
            wait_until_nothing_remains(llm)
            (status,) = kvscrub.status(llm)
            assert status["cleared_by_cause"]["retention"]["blocks"] == 2
            assert "retention" not in status["details"]


@pytest.mark.hooks
@pytest.mark.parametrize("connector", [None, pytest.param(SIMPLE, marks=pytest.mark.slow)])
def test_an_idle_engine_expires_blocks_by_itself(cpu_host, connector):
    options = cpu_host.engine_defaults | {
        "worker_extension_cls": inspector.NAME,
        "kv_transfer_config": connector and connector_config(connector),
    }
    environment = FORKED | {"KVSCRUB_RETENTION": "0.2s", "KVSCRUB_BACKEND": "torch"}
    cpu_host.run(expire_while_idle, cpu_host.model("dense"), options, environment=environment)


def expire_across_a_pause_and_sleep(model, options):
    async def generate(llm):
        stream = llm.generate(scenarios.salted(PROMPT, "tenant"), scenarios.greedy(), "request")
        return [output async for output in stream][-1].outputs[0].token_ids

    async def operate():
        with scenarios.async_engine(model, options) as llm:
            answer = await generate(llm)
            await llm.pause_generation(mode="keep", clear_cache=False)
            for _ in range(20 * _PATIENCE_SECONDS):
                if await llm.collective_rpc("count_dirty_blocks") != [0]:
                    await asyncio.sleep(0.05)
            assert await kvscrub.audit_async(llm) == EMPTY_AUDIT
            await llm.resume_generation()

            # The worker sleeps without the engine's knowledge, and any write would end it.
            assert await generate(llm) == answer
            await llm.collective_rpc("sleep")
            with pytest.raises(kvscrub.KVScrubError, match="asleep"):
                await kvscrub.forget_async(llm, "tenant")
            while (await kvscrub.status_async(llm))[0]["cached_blocks"]:
                await asyncio.sleep(0.05)
            await llm.collective_rpc("wake_up")
            assert await generate(llm) == answer

    asyncio.run(operate())


@pytest.mark.slow
def test_blocks_expire_in_a_pause_and_nothing_touches_a_sleeping_cache(cpu_host):
    options = cpu_host.engine_defaults | {
        "worker_cls": "tests.engines.sleeper.SleepingWorker",
        "worker_extension_cls": inspector.NAME,
    }
    environment = FORKED | {"KVSCRUB_RETENTION": "0.5s", "KVSCRUB_BACKEND": "torch"}
    arguments = cpu_host.model("dense"), options
    cpu_host.run(expire_across_a_pause_and_sleep, *arguments, environment=environment)


def start(model, options):
    from tests.engines.third_party import NeverFlushes, Shared

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", Shared(offload_to_host_memory(patches)), False)
        with scenarios.engine(model, options):
            pass


@pytest.mark.parametrize(
    ("connector", "reason"),
    [
        (connector_config("DecodeBenchConnector"), "fills the cache with dummy values"),
        (connector_config("LoadsAtOnce", THIRD_PARTY), "may be using any free block"),
    ],
)
def test_start_up_stops_where_an_expired_block_could_not_be_cleared(cpu_host, connector, reason):
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    with pytest.raises(HostError, match=rf"KVSCRUB_RETENTION cannot work in this .*{reason}"):
        cpu_host.run(
            start, cpu_host.model("dense"), options, environment={"KVSCRUB_RETENTION": "5m"}
        )
