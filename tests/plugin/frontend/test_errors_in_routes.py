"""Each of vLLM's routes answers a request that has failed or was aborted with an error."""

import asyncio
import json
import re
import shutil
from itertools import product
from pathlib import Path

import openai
import pytest

import kvscrub
from kvscrub.plugin.messages.nan import NAN_ERROR
from kvscrub.plugin.workarounds.aborts import ABORT_ERROR
from tests.engines import nans, scenarios
from tests.engines.api import client_of
from tests.engines.nans import BAD_CHARACTER, BAD_TOKEN, RECOVER
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE, RUNNERS, selecting

SOUND, BAD, SALT = "sound", f"bad{BAD_CHARACTER}", "salt"
TOOL_TOKEN, TOOL_CALL = 8, '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
FLAGS += ["--enable-scale-out"] * (RELEASE >= (0, 30))
PATIENCE_SECONDS = 20
SOME_ERROR = "Internal server error"


class Routes:
    """Each call returns how its answer ended: an error's message, a status or a finish reason."""

    def __init__(self, llm, client):
        self.llm, self.client, self.model = llm, client, llm.model_config.model

    async def post(self, path, body):
        url = str(self.client.base_url.join(path))
        return await self.client.post(
            url, body={"model": self.model, "temperature": 0} | body, cast_to=str
        )

    async def last_reason(self, path, body, key="finish_reason"):
        text = await self.post(path, body)
        errors = re.findall(r'"error": ?\{.*?"message": ?"(.*?)"', text)
        return (errors or re.findall(f'"{key}": ?"(\\w+)"', text) or [None])[-1]

    def completion(self, text, stream=False, **options):
        body = {"prompt": text, "max_tokens": 2, "ignore_eos": True, "cache_salt": SALT}
        return self.last_reason("/v1/completions", body | {"stream": stream} | options)

    def beam_search(self, text, stream=False):
        return self.completion(text, stream, use_beam_search=True, n=2)

    def chat(self, text, stream=False, **options):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
        body |= {"stream": stream, "ignore_eos": True}
        return self.last_reason("/v1/chat/completions", body | options)

    def anthropic(self, text, stream=False):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
        return self.last_reason("/v1/messages", body | {"stream": stream}, "stop_reason")

    def tokens(self, text, stream=False):
        body = {"token_ids": [6, BAD_TOKEN if text == BAD else 7], "stream": stream}
        body["sampling_params"] = {"max_tokens": 2, "ignore_eos": True, "temperature": 0}
        return self.last_reason("/inference/v1/generate", body)

    def _respond(self, text, **options):
        asked = {"model": self.model, "input": text, "max_output_tokens": 2, "temperature": 0}
        return self.client.responses.create(**asked, **options)

    async def response(self, text, stream=False):
        answer = await self._respond(text, stream=stream)
        return [event async for event in answer][-1].response.status if stream else answer.status

    async def background(self, text, stream=False):
        if stream:
            # Not through the client's own stream, which stops reading at the error.
            body = {"input": text, "max_output_tokens": 2, "background": True, "stream": True}
            lines = await self.post("/v1/responses", body)
            events = [json.loads(one) for one in re.findall("^data: (.*)", lines, re.MULTILINE)]
            assert [one["sequence_number"] for one in events] == list(range(len(events)))
            response_id, last_status = (events[-1]["response"][key] for key in ("id", "status"))
        else:
            response_id = (await self._respond(text, background=True)).id
        while (stored := await self.client.responses.retrieve(response_id)).status == "queued":
            await asyncio.sleep(0.02)
        assert not stream or last_status == stored.status
        return stored.error.message if stored.status == "failed" else stored.status

    async def embedding(self, text, stream=False):
        answer = await self.client.embeddings.create(model=self.model, input=text)
        return len(answer.data[0].embedding)


async def ending_of(call):
    try:
        return await asyncio.wait_for(call, PATIENCE_SECONDS)
    except openai.APIStatusError as error:
        return error.body["message"] if error.status_code == 500 else str(error)
    except (openai.APIError, asyncio.TimeoutError) as error:
        return str(error) or "no end"


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def reset(llm):
    await kvscrub.reset_async(llm, abort=True)


async def abort_before_first_token(llm, call, end=reset):
    await llm.pause_generation(mode="keep", clear_cache=False)
    ending = asyncio.create_task(ending_of(call))
    await until(lambda: llm.output_processor.has_unfinished_requests() or ending.done())
    await end(llm)
    await llm.resume_generation()
    return await ending


async def try_route(routes, name, stream):
    call, llm = getattr(routes, name), routes.llm
    sound, bad = [await ending_of(call(text, stream)) for text in (SOUND, BAD)]
    return sound, bad, await abort_before_first_token(llm, call(SOUND, stream))


async def abort_a_tool_call(routes, stream):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    options = {"tools": tools, "allowed_token_ids": [TOOL_TOKEN], "max_tokens": 55}
    ending = asyncio.create_task(ending_of(routes.chat(SOUND, stream, **options)))
    states = routes.llm.output_processor.request_states.values()
    await until(
        lambda: any(one.detokenizer.num_output_tokens() > 1 for one in states) or ending.done()
    )
    await kvscrub.reset_async(routes.llm, abort=True)
    return await ending


async def end_a_beam_search_between_tokens(routes, end):
    """Hold up its first output, so that the engine has none of its requests when `end` runs."""
    llm, is_between, may_go_on = routes.llm, asyncio.Event(), asyncio.Event()
    generate = llm.generate

    async def generate_then_wait(*args, **kwargs):
        async for output in generate(*args, **kwargs):
            yield output
        is_between.set()
        await may_go_on.wait()

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(llm, "generate", generate_then_wait)
        ending = asyncio.create_task(ending_of(routes.beam_search(SOUND * 4)))
        await is_between.wait()
        result = await end(llm)
        may_go_on.set()
        return (
            result,
            await ending,
            (await kvscrub.audit_async(llm, cache_salt=SALT))["cached_blocks"],
        )


async def forget(llm):
    assert (await kvscrub.forget_async(llm, "another", abort=True))["aborted_requests"] == 0
    (refusal,) = await asyncio.gather(kvscrub.forget_async(llm, SALT), return_exceptions=True)
    receipt = await kvscrub.forget_async(llm, SALT, abort=True)
    return "1 request with that salt is unfinished" in str(refusal), receipt["aborted_requests"]


async def end_three_completions(llm):
    async def finish_reasons(token):
        prompt, sampling = (
            scenarios.salted([6, token], SALT),
            scenarios.greedy(2, temperature=1, n=3),
        )
        outputs = [output async for output in llm.generate(prompt, sampling, "three")]
        return [one.finish_reason for output in outputs for one in output.outputs]

    reasons = [await finish_reasons(BAD_TOKEN)]
    for end in (reset, lambda llm: kvscrub.forget_async(llm, SALT, abort=True)):
        reasons.append(await abort_before_first_token(llm, finish_reasons(7), end))
    return reasons, list(llm.output_processor.parent_requests)


def tokenizer_with_tool_call(model):
    folder = Path(f"{model}-tools")
    shutil.copytree(model, folder, dirs_exist_ok=True)
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace(f'"<{TOOL_TOKEN}>"', json.dumps(TOOL_CALL)))
    return str(folder)


def try_generating_routes(model, options, cases):
    async def try_each(llm):
        async with client_of(llm, FLAGS) as client:
            routes, endings = Routes(llm, client), {}
            for name, stream in cases:
                endings[name, stream] = await try_route(routes, name, stream)
            for stream in (False, True):
                endings["tool call", stream] = await abort_a_tool_call(routes, stream)
            for end in (forget, reset):
                endings[end.__name__] = await end_a_beam_search_between_tokens(routes, end)
            return endings | {"three": await end_three_completions(llm)}

    async def run():
        folder = tokenizer_with_tool_call(nans.with_bad_token(model))
        with scenarios.async_engine(folder, options | {"skip_tokenizer_init": False}) as llm:
            return await try_each(llm)

    return asyncio.run(run())


# How a sound request, one with a NaN, and an aborted one end.
ENDINGS = {
    "completion": ("length", SOME_ERROR, "abort"),
    "chat": ("length", SOME_ERROR, "abort"),
    "tokens": ("length", NAN_ERROR if RELEASE < (0, 33) else SOME_ERROR, "abort"),
    "beam_search": ("length", NAN_ERROR, ABORT_ERROR),
    "anthropic": ("max_tokens", NAN_ERROR, ABORT_ERROR),
    "response": ("incomplete", NAN_ERROR, ABORT_ERROR),
    "background": ("incomplete", NAN_ERROR, ABORT_ERROR),
}
# vLLM does not stream a beam search.
CASES = [case for case in product(ENDINGS, (False, True)) if case != ("beam_search", True)]


@pytest.fixture(scope="module")
def endings(cpu_host):
    environment = RECOVER | FORKED | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    environment |= {"KVSCRUB_BACKEND": "torch"}
    # The V2 runner of 0.26 cannot sample at random under Triton's interpreter.
    environment |= selecting(RUNNERS[0])
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, CASES
    endings = cpu_host.run(try_generating_routes, *arguments, environment=environment)
    return endings | {"log": cpu_host.last_log}


@pytest.mark.parametrize(("name", "stream"), CASES)
def test_a_route_shows_a_nan_and_an_abort(endings, name, stream):
    assert endings[name, stream] == ENDINGS[name]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_an_aborted_tool_call_does_not_look_complete(endings, stream):
    assert endings["tool call", stream] == "abort"


@pytest.mark.parametrize(("end", "result"), [("forget", (True, 1)), ("reset", None)])
def test_a_beam_search_between_two_tokens_is_ended_and_caches_nothing_more(endings, end, result):
    assert endings[end] == (result, ABORT_ERROR, 0)


def test_no_request_with_several_completions_is_left_behind(endings):
    assert endings["three"] == ([["error"] * 3, ["abort"] * 3, ["abort"] * 3], [])


def test_no_exception_escapes_a_route_and_no_patch_is_missed(endings):
    signs = "Exception in ASGI application", "was never retrieved", "this vLLM has no"
    assert [sign for sign in signs if sign in endings["log"]] == []


def try_embedding_route(model, options):
    async def run():
        pooling = {"runner": "pooling", "skip_tokenizer_init": False}
        with scenarios.async_engine(nans.with_bad_token(model), options | pooling) as llm:
            async with client_of(llm) as client:
                embed = Routes(llm, client).embedding
                sound, bad = [await ending_of(embed([6, token, 7])) for token in (8, BAD_TOKEN)]
                return sound, bad, await abort_before_first_token(llm, embed([6, 7]))

    return asyncio.run(run())


def test_so_does_a_pooling_route(cpu_host):
    arguments = cpu_host.model("encoder"), cpu_host.engine_defaults
    endings = cpu_host.run(try_embedding_route, *arguments, environment=RECOVER | FORKED)
    assert endings == (64, NAN_ERROR, ABORT_ERROR)
