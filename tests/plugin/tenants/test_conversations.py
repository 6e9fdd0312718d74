"""A forget drops conversations from the Responses API's store, in every API server."""

import asyncio
import json
import re
from concurrent.futures import Future
from http.client import HTTPConnection

import openai
import psutil
import pytest

import kvscrub
from kvscrub.plugin.engine import relay
from kvscrub.plugin.frontend.conversations import _STORES
from kvscrub.plugin.frontend.errors.series import Series
from tests.engines import nans, scenarios, vision
from tests.engines.api import client_of
from tests.engines.processes import FORKED, frozen
from tests.engines.releases import RELEASE, RUNNERS, selecting
from tests.engines.server import serving
from tests.plugin.tenants.test_media import chat_about

STORE = FORKED | {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "KVSCRUB_BACKEND": "torch"}


class Conversations:
    def __init__(self, llm, client):
        self._llm, self._responses = llm, client.responses

    async def say(self, salt=None, **options):
        asked = {"model": self._llm.model_config.model, "input": "hi", "max_output_tokens": 2}
        asked |= {"temperature": 0, "extra_body": {"cache_salt": salt}}
        return (await self._responses.create(**asked | options)).id

    async def get(self, response_id):
        try:
            return await self._responses.retrieve(response_id)
        except openai.NotFoundError:
            return None

    def stored(self):
        """The ids in any of vLLM's tables."""
        (route,) = [one for one in _STORES if one.model_config is self._llm.model_config]
        return {*route.response_store, *route.msg_store, *route.event_store}

    async def while_paused(self, starting, erase):
        """Call `erase` while the request that `starting` sends waits in the engine."""
        llm = self._llm
        await llm.pause_generation(mode="keep", clear_cache=False)
        task = asyncio.create_task(starting)
        while not llm.output_processor.has_unfinished_requests():
            await asyncio.sleep(0.002)
        await erase()
        await llm.resume_generation()
        (result,) = await asyncio.gather(task, return_exceptions=True)
        while any(one.get_name().startswith("create_") for one in asyncio.all_tasks()):
            await asyncio.sleep(0.002)
        return result


async def check_forget(llm, talk):
    first, stays, unsalted = await talk.say("leaves"), await talk.say("stays"), await talk.say()
    continued = await talk.say(previous_response_id=first)
    assert talk.stored() == {first, stays, unsalted, continued}

    assert (await kvscrub.forget_async(llm, "leaves"))["not_reached"] == []
    assert talk.stored() == {stays, unsalted}
    assert await talk.get(first) is None
    with pytest.raises(openai.NotFoundError):
        await talk.say("leaves", previous_response_id=first)
    assert await talk.get(await talk.say("stays", previous_response_id=stays))

    before = talk.stored()
    for background in (False, True):
        saying = talk.say("leaves", background=background)
        await talk.while_paused(saying, lambda: kvscrub.forget_async(llm, "leaves", abort=True))
        assert talk.stored() == before


async def check_that_a_reset_keeps_them(llm, talk):
    kept = await talk.say("stays")
    await kvscrub.reset_async(llm)
    assert (await talk.get(kept)).output


async def check_that_a_later_turn_keeps_the_salt(llm):
    series, prompt = Series(llm), scenarios.random_prompt(1, 17)
    for turn, salt in enumerate(["with tools", None]):
        outputs = series.generate(scenarios.salted(prompt, salt), scenarios.greedy(1), str(turn))
        hits = [output.num_cached_tokens async for output in outputs]
    assert hits == [16]


def converse(model, options):
    async def run():
        with scenarios.async_engine(nans.with_bad_token(model), options) as llm:
            async with client_of(llm) as client:
                await check_forget(llm, Conversations(llm, client))
                await check_that_a_reset_keeps_them(llm, Conversations(llm, client))
            await check_that_a_later_turn_keeps_the_salt(llm)

    asyncio.run(asyncio.wait_for(run(), 120))


def test_conversations_go_with_their_tenant_and_do_not_come_back(cpu_host):
    options = cpu_host.engine_defaults | {"skip_tokenizer_init": False}
    options |= {"enable_prefix_caching": True}
    environment = STORE | selecting(RUNNERS[0])
    cpu_host.run(converse, cpu_host.model("dense"), options, environment=environment)
    assert "never retrieved" not in cpu_host.last_log


def test_an_erasure_is_confirmed_when_every_other_server_has_done_it(monkeypatch):
    monkeypatch.setattr(relay, "_MOST_QUEUED", 2)
    engine = relay.Relay()
    waiting = engine.next_erasure(1, False)
    forget, reset = engine.announce(7, [1, 2]), engine.announce(None, [1, 2])
    assert engine.announce(8, [1, 2]) is False
    # The second server starts late.
    assert (waiting.result(0), engine.next_erasure(2, False)) == (7, 7)
    assert (engine.next_erasure(1, True), forget.done()) == (None, False)
    assert (engine.next_erasure(2, True), forget.result(0), reset.done()) == (None, True, False)
    assert all(isinstance(engine.next_erasure(server, True), Future) for server in (1, 2))
    assert reset.result(0)


class ApiServer:
    """One connection, which stays with the process that has accepted it."""

    def __init__(self, server):
        self._connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
        self.call("GET", "/health")
        own = self._connection.sock.getsockname()
        pids = map(int, re.findall(r"Started server process \[(\d+)", server.log))
        (self.pid,) = [
            pid
            for pid in pids
            if any(one.raddr == own for one in psutil.Process(pid).net_connections())
        ]

    def call(self, method, path, body=None):
        headers = {"Content-Type": "application/json", "X-Kvscrub-Key": "key"}
        self._connection.request(method, path, body and json.dumps(body), headers)
        response = self._connection.getresponse()
        return response.status, json.loads(response.read() or "{}")

    def chat(self, image, salt):
        return self.call("POST", "/v1/chat/completions", chat_about(image, salt, uuid="photo"))[0]

    def use(self, salt):
        assert self.chat(vision.picture(0), salt) == 200
        body = {"input": "hi", "max_output_tokens": 1, "temperature": 0, "cache_salt": salt}
        return self.call("POST", "/v1/responses", body)[1]["id"]

    def is_served(self, salt, response_id):
        status, _ = self.call("GET", f"/v1/responses/{response_id}")
        return self.chat(None, salt) == 200, status == 200

    def forget(self, salt):
        body = {"cache_salt": salt, "reason": "ticket 7"}
        return self.call("POST", "/v1/kvscrub/forget", body)[1]


def connect_to_each_api_server(server):
    by_process = {}

    def has_both():
        one = ApiServer(server)
        by_process[one.pid] = one
        return len(by_process) == 2

    server.wait_until(has_both)
    return by_process.values()


@pytest.mark.long
@pytest.mark.skipif(RELEASE < (0, 26), reason="this release has no endpoint plugins")
def test_a_forget_reaches_every_api_server_or_says_so(cpu_host, cpu_environment, tmp_path):
    environment = (cpu_environment | STORE | selecting(RUNNERS[0])) | {
        "VLLM_PLUGINS": "kvscrub,kvscrub_routes,kvscrub_interpreter",
        "KVSCRUB_ADMIN_KEY": "key",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "300",
        "VLLM_LOGGING_LEVEL": "WARNING",
    }
    model = vision.model_in(cpu_host)
    options = vision.options_for(cpu_host, api_server_count=2)
    with serving(model, options, environment, tmp_path) as server:
        server.wait_until(lambda: server.log.count("Application startup complete") == 2)
        first, second = connect_to_each_api_server(server)
        ids = {(one, salt): one.use(salt) for one in (first, second) for salt in "ab"}

        def is_served():
            return [one.is_served(salt, name) for (one, salt), name in ids.items()]

        assert is_served() == [(True, True)] * 4
        receipt = first.forget("a")
        assert (receipt["not_reached"], receipt["reason"]) == ([], "ticket 7")
        assert is_served() == [(False, False), (True, True)] * 2

        with frozen(first.pid):
            (place,) = second.forget("b")["not_reached"]
        assert "another API server" in place
        assert second.forget("b")["not_reached"] == []
        assert is_served() == [(False, False)] * 4

        ids = {(one, "c"): one.use("c") for one in (first, second)}
        assert second.call("POST", "/v1/kvscrub/reset")[0] == 200
        assert is_served() == [(False, True)] * 2
        assert server.log.count("kvscrub event: ") == 4
