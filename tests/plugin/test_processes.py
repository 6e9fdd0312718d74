"""vLLM loads the plugin by itself, in an engine and a worker that are processes of their own."""

import asyncio
import json
import socket
import sys
import time
import urllib.request

import pytest

import kvscrub
from tests.engines import inspector, scenarios
from tests.engines.host import process_group

MODEL = "mamba2_hybrid"
PROMPT = [9, 10]
APART = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
START_UP_SECONDS = 300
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
    outcome = cpu_host.run(use_llm, cpu_host.model(MODEL), options, environment=APART)
    assert_protected(cpu_host, *outcome)


def use_async_llm(model, options):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def use():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model, skip_tokenizer_init=True, **options))
        try:
            await llm.collective_rpc("poison_cache")
            stream = llm.generate({"prompt_token_ids": PROMPT}, scenarios.greedy(), "request")
            answer = scenarios.answers_of([output async for output in stream])[-1]
            with pytest.raises(TypeError, match="status_async"):
                kvscrub.status(llm)
            (blocks,) = await llm.collective_rpc("count_used_blocks")
            return answer, blocks, *await kvscrub.status_async(llm)
        finally:
            llm.shutdown()

    scenarios.prepare_vllm()
    return asyncio.run(use())


def test_an_async_llm(cpu_host, options):
    outcome = cpu_host.run(use_async_llm, cpu_host.model(MODEL), options, environment=APART)
    assert_protected(cpu_host, *outcome)


def test_vllm_serve(cpu_host, cpu_environment, options):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    flags = options | {"skip_tokenizer_init": True, "host": "127.0.0.1", "port": port}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", cpu_host.model(MODEL)]
    for name, value in flags.items():
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    environment = cpu_environment | APART | {"VLLM_SERVER_DEV_MODE": "1"}
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with without_proxy.open(request, timeout=START_UP_SECONDS) as response:
            return json.load(response)

    def rpc(method):
        return post("/collective_rpc", method=method)["results"][0]

    with process_group(command, env=environment) as server:
        wait_until_listening(server, port)
        rpc("poison_cache")
        completion = post(
            "/v1/completions",
            prompt=PROMPT,
            temperature=0,
            max_tokens=scenarios.ANSWER_TOKENS,
            return_token_ids=True,
        )
        answer = completion["choices"][0]["token_ids"]
        assert_protected(cpu_host, answer, rpc("count_used_blocks"), rpc("kvscrub_status"))


def wait_until_listening(server, port):
    deadline = time.monotonic() + START_UP_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    pytest.fail("the server did not start")
