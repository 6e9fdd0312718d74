"""Health, the gauge and the status when an engine stops answering, by a fault or on purpose."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient
from prometheus_client import REGISTRY

import kvscrub
from tests.engines import inspector, scenarios
from tests.engines.processes import FORKED, frozen
from tests.engines.releases import RELEASE
from tests.engines.server import PATIENCE_SECONDS, serving

PROMPT = [9, 10]
SECONDS_UNTIL_SILENT = 2
ENVIRONMENT = FORKED | {"KVSCRUB_BACKEND": "torch"}


@pytest.fixture
def options(cpu_host):
    return cpu_host.engine_defaults | {
        "distributed_executor_backend": "mp",
        "worker_cls": "tests.engines.blocking.BlockingWorker",
        "worker_extension_cls": inspector.NAME,
    }


async def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS / 5
    while not await condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.05)


class Monitor:
    """Reads an `AsyncLLM`'s health route and gauges, as an operator would."""

    def __init__(self, llm, client, flag):
        self.llm, self.client, self.flag = llm, client, flag

    async def reads(self, status, *gauges):
        """Whether the route has this status, and the engines have these gauges."""
        found = [
            REGISTRY.get_sample_value("kvscrub_protected", {"engine": str(engine), "rank": "0"})
            for engine in range(len(gauges))
        ]
        return ((await self.client.get("/kvscrub/health")).status_code, *found) == (status, *gauges)

    async def comes_to(self, *reading):
        await until(lambda: self.reads(*reading))

    async def stays_at(self, *reading):
        for _ in range(SECONDS_UNTIL_SILENT * 15):
            assert await self.reads(*reading)
            await asyncio.sleep(0.1)

    async def call_worker(self, method, *args, engine=0):
        client = self.llm.engine_core
        call = "collective_rpc", method, None, args
        (answer,) = await client._call_utility_async(*call, engine=client.core_engines[engine])
        return answer

    @asynccontextmanager
    async def blocked(self, method, operation, engine=0):
        """Hold an operation in one of the worker's methods until the block ends."""
        flag = self.flag.with_suffix(f".{engine}")
        await self.call_worker("block_next_call", method, str(flag), engine=engine)
        running = asyncio.ensure_future(operation)
        await until(lambda: asyncio.to_thread(flag.exists))
        try:
            yield
        finally:
            flag.unlink()
        await running

    async def generate(self, engine=None):
        request = {"prompt_token_ids": PROMPT}, scenarios.greedy(1), "request"
        assert [output async for output in self.llm.generate(*request, data_parallel_rank=engine)]


def monitor_engines(model, options, flag, *cases):
    from kvscrub.plugin.engine import status
    from kvscrub.plugin.frontend import polling, watch
    from kvscrub.plugin.frontend.routes import Routes

    async def run():
        with scenarios.async_engine(model, options) as llm:
            Routes().attach_router(app := FastAPI())
            app.state.kvscrub_engine = llm
            async with AsyncClient(transport=ASGITransport(app), base_url="http://test") as client:
                monitor = Monitor(llm, client, flag)
                for case in cases:
                    await monitor.comes_to(200, 1)
                    await case(monitor)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(watch, "_SECONDS_UNTIL_SILENT", SECONDS_UNTIL_SILENT)
        patches.setattr(watch, "SECONDS_PER_ROUND", 0.1)
        patches.setattr(polling, "SECONDS_PER_ROUND", 0.1)
        patches.setattr(status, "_SECONDS_BETWEEN_IDLE_CALLS", 1)
        asyncio.run(run())


async def a_frozen_engine_is_reported(monitor):
    _, engine = await monitor.call_worker("process_ids")
    with frozen(engine):
        # The first request is made before the engine counts as silent, and the second after.
        for _ in range(2):
            answer = await asyncio.wait_for(monitor.client.get("/v1/kvscrub/status"), 60)
            (worker,) = answer.json()["workers"]
            assert (worker["protected"], worker["cached_blocks"]) == (False, None)
            assert worker["limits"] == ["engine 0 has not answered for 2 s or more"]
        assert await monitor.reads(503, 0)
        assert REGISTRY.get_sample_value("kvscrub_cached_blocks", {"engine": "0"}) is None
        unanswered = monitor.llm.engine_core.utility_results
        assert len(unanswered) == 3, "a poll, a heartbeat and the first request"
    await monitor.comes_to(200, 1)
    assert (await kvscrub.status_async(monitor.llm))[0]["protected"]


async def an_idle_frozen_worker_is_reported(monitor):
    worker, _ = await monitor.call_worker("process_ids")
    # Polling asks the workers once after any other call to them.
    await asyncio.sleep(0.5)
    with frozen(worker):
        await monitor.comes_to(503, 0)


async def a_hung_step_is_reported(monitor):
    async with monitor.blocked("execute_model", monitor.generate()):
        await monitor.comes_to(503, 0)


async def a_long_update_is_not_reported(monitor):
    async with monitor.blocked("process_ids", monitor.llm.collective_rpc("process_ids")):
        await monitor.stays_at(200, 1)


async def an_engine_that_freezes_during_an_update_is_reported(monitor):
    _, engine = await monitor.call_worker("process_ids")
    async with monitor.blocked("process_ids", monitor.llm.collective_rpc("process_ids")):
        with frozen(engine):
            await monitor.comes_to(503, 0)
        await monitor.comes_to(200, 1)


async def a_pause_grows_older_while_the_engine_is_blocked(monitor):
    def gauge(name):
        return REGISTRY.get_sample_value(f"kvscrub_{name}", {"engine": "0"})

    async def comes_to(condition):
        await until(lambda: asyncio.to_thread(condition))

    async with kvscrub.empty_cache_async(monitor.llm):
        await comes_to(lambda: gauge("pauses") == 1)
        async with monitor.blocked("process_ids", monitor.llm.collective_rpc("process_ids")):
            age = gauge("oldest_pause_seconds")
            await comes_to(lambda: gauge("oldest_pause_seconds") > age + 1)
    await comes_to(lambda: gauge("pauses") == gauge("oldest_pause_seconds") == 0)


async def a_slow_sleep_and_wake_up_are_not_reported(monitor):
    for method in ("sleep", "wake_up"):
        async with monitor.blocked(method, getattr(monitor.llm, method)()):
            await monitor.stays_at(200, 1)


@pytest.mark.hooks
def test_an_engine_answers_heartbeats_during_a_long_update(cpu_host, options, tmp_path):
    arguments = cpu_host.model("dense"), options, tmp_path / "blocked"
    cpu_host.run(
        monitor_engines, *arguments, a_long_update_is_not_reported, environment=ENVIRONMENT
    )


def test_health_follows_an_engine_and_its_worker(cpu_host, options, tmp_path):
    """One test, because an engine is slow to start."""
    cases = (
        a_frozen_engine_is_reported,
        an_engine_that_freezes_during_an_update_is_reported,
        an_idle_frozen_worker_is_reported,
        a_pause_grows_older_while_the_engine_is_blocked,
        a_slow_sleep_and_wake_up_are_not_reported,
        a_hung_step_is_reported,
    )
    arguments = cpu_host.model("dense"), options, tmp_path / "blocked", *cases
    cpu_host.run(monitor_engines, *arguments, environment=ENVIRONMENT)
    assert cpu_host.last_log.count("reports engine 0 as NOT protected") >= 4
    assert "engine 0 answers again" in cpu_host.last_log
    assert "never retrieved" not in cpu_host.last_log


def probe_until_the_engine_ends(model, options):
    from kvscrub.plugin.frontend.routes import Routes

    async def run():
        routes, app = Routes(), FastAPI()
        routes.attach_router(app)
        async with AsyncClient(transport=ASGITransport(app), base_url="http://test") as client:

            async def status(route):
                return (await client.get(f"/kvscrub/{route}")).status_code

            with scenarios.async_engine(model, options) as llm:
                await routes.init_state(llm, app.state, None)
                while_alive = await status("ready"), await status("health")
            return *while_alive, await status("ready")

    return asyncio.run(run())


def test_a_strict_engine_that_is_switched_off_is_ready_while_it_lives(cpu_host):
    """`test_restarts.py` rolls back a real server."""
    environment = FORKED | {"KVSCRUB_MODE": "off", "KVSCRUB_STRICT": "on"}
    arguments = probe_until_the_engine_ends, cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(*arguments, environment=environment) == (200, 503, 503)


async def an_engine_may_wait_for_the_long_call_of_another(monitor):
    await monitor.comes_to(200, 1, 1)
    async with monitor.blocked("execute_model", monitor.generate(1), engine=1):
        async with monitor.blocked("process_ids", monitor.call_worker("process_ids")):
            await monitor.stays_at(200, 1, 1)
        await monitor.comes_to(503, 1, 0)


async def only_the_frozen_engine_is_reported_until_it_is_scaled_away(monitor):
    _, engine = await monitor.call_worker("process_ids", engine=1)
    with frozen(engine):
        await monitor.comes_to(503, 1, 0)
        workers = await kvscrub.status_async(monitor.llm)
        assert [worker["protected"] for worker in workers] == [True, False]
        # Elastic scaling needs GPUs. This is the change that it makes in the front end.
        del monitor.llm.engine_core.core_engines[1:]
        await monitor.comes_to(200, 1, None)
        assert len(await kvscrub.status_async(monitor.llm)) == 1


@pytest.mark.slow
def test_health_follows_each_data_parallel_engine(cpu_host, options, tmp_path):
    cases = (
        an_engine_may_wait_for_the_long_call_of_another,
        only_the_frozen_engine_is_reported_until_it_is_scaled_away,
    )
    arguments = cpu_host.model("dense"), options | {"data_parallel_size": 2}, tmp_path / "blocked"
    # vLLM's CPU workers would each want a NUMA node.
    environment = ENVIRONMENT | {"VLLM_CPU_SIM_MULTI_NUMA": "1"}
    cpu_host.run(monitor_engines, *arguments, *cases, environment=environment)


@pytest.mark.long
@pytest.mark.skipif(RELEASE < (0, 26), reason="this release has no endpoint plugins")
def test_a_real_minute_with_two_api_servers(cpu_host, cpu_environment, options, tmp_path):
    environment = (cpu_environment | ENVIRONMENT) | {
        "VLLM_PLUGINS": "kvscrub,kvscrub_routes,kvscrub_interpreter",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    options |= {"api_server_count": 2}
    with serving(cpu_host.model("dense"), options, environment, tmp_path) as server:

        def rpc(method, *args):
            return server.json("POST", "/collective_rpc", {"method": method, "args": args})

        def reads(status, gauge):
            # Each connection goes to either server.
            statuses = {server.call("GET", "/kvscrub/health")[0] for _ in range(10)}
            line = f'kvscrub_protected{{engine="0",rank="0"}} {gauge}'
            return statuses == {status} and line in server.call("GET", "/metrics")[1]

        server.wait_until(lambda: server.log.count("Application startup complete") == 2)
        ((_, engine),), flag = rpc("process_ids")["results"], tmp_path / "blocked"
        with ThreadPoolExecutor() as pool:
            update = pool.submit(rpc, "block_while_file_exists", str(flag))
            server.wait_until(flag.exists)
            time.sleep(70)
            was_healthy = reads(200, 1)
            flag.unlink()
            update.result()
        assert was_healthy
        assert "NOT protected" not in server.log

        with frozen(engine):
            time.sleep(50)
            assert reads(200, 1)
            server.wait_until(lambda: server.log.count("has not answered for 60 s") == 2)
            assert reads(503, 0)
            assert server.run_status_command() == (1, "routes")
        server.wait_until(lambda: server.log.count("engine 0 answers again") == 2)
        assert reads(200, 1)
        assert server.run_status_command() == (0, "routes")
        assert server.complete(PROMPT)
