"""Freed blocks wait for a step that ends their stores. An engine takes one, though it is idle."""

import asyncio

import pytest

from tests.engines import inspector, scenarios
from tests.engines.offloading import OFFLOADING, SIMPLE, connector_config, offload_to_host_memory
from tests.engines.processes import FORKED
from tests.engines.releases import needs_0_36
from tests.plugin.workarounds.test_aborts import Session

pytestmark = pytest.mark.hooks

PROMPT = {"prompt_token_ids": scenarios.random_prompt(1, 36)}
FREE_MODE, RETENTION = {"KVSCRUB_MODE": "free"}, {"KVSCRUB_RETENTION": "0.2s"}
_PATIENCE_SECONDS = 20


async def dirty_blocks(llm):
    (count,) = await llm.collective_rpc("count_dirty_blocks")
    return count


async def start_request(llm, tokens):
    stream = llm.generate(PROMPT, scenarios.greedy(tokens), "request")
    await anext(stream)
    return stream


async def end_a_request_while_a_session_is_idle(llm, blocks_left):
    session = Session(llm, 1)
    await session.send({"prompt_token_ids": [5]})
    await session.first_output
    # This one fills no block, so it leaves no store that would keep the engine stepping.
    await anext(llm.generate({"prompt_token_ids": [6]}, scenarios.greedy(1), "short"))
    await wait_until_dirty(llm, 1)
    await start_request(llm, 1)
    await wait_until_dirty(llm, blocks_left)


async def wait_until_dirty(llm, blocks_left):
    for _ in range(20 * _PATIENCE_SECONDS):
        if await dirty_blocks(llm) == blocks_left:
            return
        await asyncio.sleep(0.05)
    raise AssertionError(f"{await dirty_blocks(llm)} blocks keep their data")


async def pause_and_clear_the_cache(llm):
    stream = await start_request(llm, 100)
    await llm.pause_generation(mode="keep", clear_cache=True)
    assert await dirty_blocks(llm) == 0
    await llm.resume_generation()
    await anext(stream)


async def sleep(llm):
    """This worker's sleep only counts the blocks with data."""
    stream = await start_request(llm, 100)
    await llm.sleep(mode="keep")
    assert await llm.collective_rpc("dirty_blocks_at_sleep") == [0]
    await llm.wake_up()
    await anext(stream)


async def ask_during_the_pause(llm):
    """While the engine waits for a step, vLLM puts aside any call that arrives."""
    for _ in range(5):
        stream = await start_request(llm, 100)
        await llm.pause_generation(mode="keep", clear_cache=False)
        pause, calls = asyncio.ensure_future(llm.pause_generation(mode="keep")), []
        while not pause.done():
            calls.append(asyncio.ensure_future(llm.is_sleeping()))
            await asyncio.sleep(0.002)
        await asyncio.wait_for(asyncio.gather(pause, *calls), _PATIENCE_SECONDS)
        await llm.resume_generation()
        await stream.aclose()


def operate(model, options, scenario, arguments):
    async def with_engine():
        with scenarios.async_engine(model, options) as llm:
            await scenario(llm, *arguments)

    with pytest.MonkeyPatch.context() as patches:
        # A forked engine has these patches too.
        offload_to_host_memory(patches)
        asyncio.run(with_engine())


def run(host, connector, settings, scenario, *arguments, **options):
    options |= host.engine_defaults | {
        "kv_transfer_config": connector_config(connector),
        "worker_extension_cls": inspector.NAME,
        "worker_cls": "tests.engines.sleeper.CountingWorker",
    }
    environment = FORKED | settings | {"KVSCRUB_BACKEND": "torch"}
    host.run(operate, host.model("dense"), options, scenario, arguments, environment=environment)


@pytest.mark.parametrize(
    ("connector", "settings", "blocks_left"),
    [
        # The session keeps one block, and without a retention two more stay cached.
        (OFFLOADING, FREE_MODE, 3),
        (OFFLOADING, RETENTION, 1),
        pytest.param(SIMPLE, RETENTION, 1, marks=pytest.mark.slow),
    ],
)
def test_an_idle_session_delays_no_clear(cpu_host, connector, settings, blocks_left):
    run(cpu_host, connector, settings, end_a_request_while_a_session_is_idle, blocks_left)


@pytest.mark.parametrize("scenario", [pause_and_clear_the_cache, sleep])
@pytest.mark.parametrize("settings", [FREE_MODE, pytest.param(RETENTION, marks=pytest.mark.slow)])
def test_the_blocks_of_kept_requests_are_zeroed_before_the_call_returns(
    cpu_host, scenario, settings
):
    run(cpu_host, OFFLOADING, settings, scenario)


@pytest.mark.slow
@needs_0_36
def test_calls_that_arrive_during_those_steps_are_answered(cpu_host):
    settings = FREE_MODE | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    run(cpu_host, OFFLOADING, settings, ask_during_the_pause, distributed_executor_backend="mp")
