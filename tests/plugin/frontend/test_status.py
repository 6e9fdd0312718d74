"""An engine and a worker in processes of their own are protected, and report their status."""

import asyncio

import pytest

import kvscrub
from kvscrub.plugin.patching import wrap
from tests.engines import inspector, scenarios
from tests.engines.processes import FORKED, SPAWNED
from tests.engines.server import serving

MODEL = "mamba2_hybrid"
PROMPT = [9, 10]
# One attention block and one state block.
TWO_CLEAN_BLOCKS = {"used": 2, "stale": 0}


@pytest.fixture
def options(cpu_host):
    return cpu_host.engine_defaults | {"worker_extension_cls": inspector.NAME}


def assert_protected(host, answer, blocks, status):
    assert blocks == TWO_CLEAN_BLOCKS
    assert [answer] == host.transformers_answers(MODEL, [PROMPT])
    assert (status["protected"], status["backend"], status["blocks_cleared"]) == (True, "cuda", 2)


def use_llm(model, options):
    with scenarios.engine(model, options) as llm:
        assert type(llm.llm_engine.engine_core).__name__ == "SyncMPClient"
        llm.collective_rpc("poison_cache")
        (answer,) = scenarios.answers_of(scenarios.generate(llm, [PROMPT]))
        return answer, *llm.collective_rpc("count_used_blocks"), *kvscrub.status(llm)


def test_a_multi_process_llm(cpu_host, options):
    outcome = cpu_host.run(use_llm, cpu_host.model(MODEL), options, environment=FORKED)
    assert_protected(cpu_host, *outcome)


def use_async_llm(model, options):
    async def use():
        with scenarios.async_engine(model, options) as llm:
            await llm.collective_rpc("poison_cache")
            stream = llm.generate({"prompt_token_ids": PROMPT}, scenarios.greedy(), "request")
            answer = scenarios.answers_of([output async for output in stream])[-1]
            with pytest.raises(TypeError, match="status_async"):
                kvscrub.status(llm)
            (blocks,) = await llm.collective_rpc("count_used_blocks")
            return answer, blocks, *await kvscrub.status_async(llm)

    return asyncio.run(use())


def test_an_async_llm(cpu_host, options):
    outcome = cpu_host.run(use_async_llm, cpu_host.model(MODEL), options, environment=FORKED)
    assert_protected(cpu_host, *outcome)


def metrics(server):
    return server.call("GET", "/metrics")[1]


@pytest.mark.slow
def test_vllm_serve_loads_the_plugin_in_each_process(cpu_host, cpu_environment, options, tmp_path):
    environment = cpu_environment | SPAWNED | {"VLLM_SERVER_DEV_MODE": "1"}
    with serving(cpu_host.model(MODEL), options, environment, tmp_path) as server:

        def rpc(method):
            return server.json("POST", "/collective_rpc", {"method": method})["results"][0]

        rpc("poison_cache")
        answer = server.complete(PROMPT)
        assert_protected(cpu_host, answer, rpc("count_used_blocks"), rpc("kvscrub_status"))
        assert server.call("POST", "/v1/kvscrub/reset")[0] == 404, "routes are off unless named"
        server.wait_until(lambda: 'cause="allocate",engine="0",rank="0"} 2.0' in metrics(server))
        assert 'kvscrub_protected{engine="0",rank="0"} 1.0' in metrics(server)
        assert server.run_status_command() == (0, "metrics")


def poll_while_steps_are_in_flight(model, options):
    with scenarios.engine(model, options) as llm:
        front_end = llm.llm_engine
        core = front_end.engine_core.engine_core
        executor, calls = core.model_executor, []

        def note_then_call(collective_rpc, method, *args, **kwargs):
            calls.append(method)
            return collective_rpc(method, *args, **kwargs)

        wrap(executor, "collective_rpc", note_then_call)

        def poll():
            (worker,) = core.kvscrub_recent_status()
            return worker["blocks_cleared"]

        assert poll() == 0
        calls.clear()
        assert (poll(), calls) == (0, []), "idle workers are left alone"

        front_end.add_request("running", {"prompt_token_ids": PROMPT}, scenarios.greedy(6))
        counts = []
        while front_end.has_unfinished_requests():
            front_end.step()
            unanswered = [future for future, *_ in core.batch_queue if not future.done()]
            counts += [(poll(), poll(), len(unanswered))]
            assert not any(future.done() for future in unanswered), "the poll waited for a step"
        assert (counts[0], counts[-1][0]) == ((0, 0, 1), 1)

        kvscrub.reset(llm)
        front_end.step()
        poll()
        assert poll() == kvscrub.status(llm)[0]["blocks_cleared"] > 1


@pytest.mark.hooks
def test_polling_for_metrics_waits_for_no_step(cpu_host):
    options = {"distributed_executor_backend": "mp", "async_scheduling": True}
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | options
    forked_worker = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    cpu_host.run(poll_while_steps_are_in_flight, *arguments, environment=forked_worker)
