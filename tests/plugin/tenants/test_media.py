"""A tenant gets answers about its own images, and a forget or a reset drops those."""

import asyncio
import json
from unittest import mock

import openai
import pytest

import kvscrub
from kvscrub.plugin.frontend import media
from kvscrub.plugin.messages.forget import NO_TENANT
from tests.engines import scenarios, vision
from tests.engines.api import client_of
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE, RUNNERS, selecting
from tests.engines.vision import ask, score

TORCH = {"KVSCRUB_BACKEND": "torch"}
MISS = "Cache miss for image"


def same(value):
    return pytest.approx(value, abs=1e-4)


def held_by(llm):
    """How many images the processor's cache, the engine, the scheduler and the worker have."""
    core = llm.llm_engine.engine_core.engine_core
    in_worker = core.model_executor.driver_worker.worker.model_runner.encoder_cache
    return [
        len(llm.renderer.mm_processor_cache._cache),
        len(core.mm_receiver_cache._cache),
        len(core.scheduler.encoder_cache_manager.cached),
        len(getattr(in_worker, "encoder_outputs", in_worker)),
    ]


def identifiers(llm, *request):
    """What stands for the image in the encoder cache and in block hashes."""
    (rendered,) = llm.renderer.render_cmpl([vision.prompt_with(*request)], skip_mm_cache=True)
    return rendered["mm_hashes"]["image"]


def check_answers_about_own_images(llm, about):
    for salt, seed in (("a", 0), ("b", 1), (None, 2)):
        assert score(ask(llm, seed, salt, "photo")) == same(about[seed])
    for salt, seed in (("a", 0), ("b", 1), (None, 2)):
        by_id = ask(llm, None, salt, "photo")
        assert (score(by_id), by_id.num_cached_tokens) == (same(about[seed]), 16)
    with pytest.raises(ValueError, match=MISS):
        ask(llm, None, "c", "photo")
    # With one salt or none, the prefix cache would give the wrong answer too.
    for salt in ("a", None):
        assert score(ask(llm, 3, salt, "photo")) == same(about[3])
        assert score(ask(llm, None, salt, "photo")) == same(about[3])


def check_ids_that_name_other_contents(llm, about):
    with mock.patch.object(media, "MOST_IDS", 0):
        for seed in (2, 3):
            assert score(ask(llm, seed, None, "dropped")) == same(about[seed])
    (hash_of_first,) = identifiers(llm, 0)
    for seed, client_id in ((1, hash_of_first), (0, None)):
        assert score(ask(llm, seed, None, client_id)) == same(about[seed])
    (key_of_tenant,) = identifiers(llm, 2, "a", "private")
    for request in ((3, None, key_of_tenant.removeprefix("uuid:")), (2, "a", "private")):
        assert score(ask(llm, *request)) == same(about[request[0]])
    key_for = media.media_of(llm.renderer).key_for
    assert key_for(NO_TENANT, "image", "1", b"a") == "1" != key_for(NO_TENANT, "video", "1", b"b")


def check_forget_and_reset(llm, about):
    kvscrub.reset(llm)
    assert held_by(llm) == [0] * 4
    for request in ((0, "a", "photo"), (1, "a"), (2, "b", "photo"), (3, "a"), (3, "b")):
        ask(llm, *request)
    assert held_by(llm) == [4] * 4

    assert kvscrub.forget(llm, "a")["not_reached"] == []
    assert held_by(llm) == [1] * 4
    with pytest.raises(ValueError, match=MISS):
        ask(llm, None, "a", "photo")
    assert score(ask(llm, None, "b", "photo")) == same(about[2])
    for request in ((3, "b"), (1, "a"), (0, "a", "photo")):
        assert score(ask(llm, *request)) == same(about[request[0]])

    identifiers(llm, 0, "only rendered", "photo")
    assert kvscrub.forget(llm, "only rendered")["not_reached"] == []
    with pytest.raises(ValueError, match=MISS):
        identifiers(llm, None, "only rendered", "photo")

    kvscrub.reset(llm)
    with pytest.raises(ValueError, match=MISS):
        ask(llm, None, "b", "photo")
    manager = llm.llm_engine.engine_core.engine_core.scheduler.encoder_cache_manager
    ask(llm, 0, "a")
    kvscrub.forget(llm, "a")
    assert manager.num_free_slots == manager.num_freeable_slots == manager.cache_size


def use_images(model, options):
    with scenarios.engine(model, options) as llm:
        about = [score(ask(llm, seed, f"cold {seed}")) for seed in range(4)]
        assert min(abs(a - b) for i, a in enumerate(about) for b in about[:i]) > 1e-3
        check_ids_that_name_other_contents(llm, about)
        check_answers_about_own_images(llm, about)
        assert identifiers(llm, 0, "a") == identifiers(llm, 0)
        for _ in range(2):
            assert identifiers(llm, 0, None, "mine") in (["mine"], ["uuid:mine"])
        check_forget_and_reset(llm, about)


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
def test_tenants_images_are_kept_apart_and_can_be_forgotten(cpu_host, runner):
    model = vision.model_in(cpu_host)
    environment = selecting(runner) | TORCH
    cpu_host.run(use_images, model, vision.options_for(cpu_host), environment=environment)


def answers_about_a_photo(model, options, seed):
    with scenarios.engine(model, options) as llm:
        right = score(ask(llm, seed, "cold"))
        answers = [score(ask(llm, seed, salt, "photo")) for salt in (None, "a")]
        assert kvscrub.reset(llm)["connectors_not_reset"] == ["ECExampleConnector"]
        return answers, right


def test_servers_that_share_an_encoder_store_keep_their_ids_apart(cpu_host, tmp_path):
    model = vision.model_in(cpu_host)
    options = vision.options_for(cpu_host, ec_transfer_config=vision.encoder_store(tmp_path))
    for seed in range(2):
        answers, right = cpu_host.run(
            answers_about_a_photo, model, options, seed, environment=TORCH
        )
        assert answers == same([right] * 2)


async def score_of(llm, prompt, name="asked"):
    outputs = llm.generate(prompt, scenarios.greedy(1, logprobs=0), name)
    return score([output async for output in outputs][-1])


async def render(llm, *request):
    return (await llm.renderer.render_cmpl_async([vision.prompt_with(*request)]))[0]


async def check_that_requests_on_their_way_survive(llm):
    right = await score_of(llm, await render(llm, 0, "a"))
    for erase in (lambda: kvscrub.forget_async(llm, "a"), lambda: kvscrub.reset_async(llm)):
        on_its_way = await render(llm, 0, "b")
        await erase()
        assert await score_of(llm, on_its_way) == same(right)
        assert await score_of(llm, await render(llm, 0, "b")) == same(right)


def chat_about(image, salt, **extra):
    part = {"type": "image_url", "image_url": image and {"url": vision.data_url(image)}}
    part |= {"uuid": extra.pop("uuid")} if "uuid" in extra else {}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "what is this?"}]}]
    sampling = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    return {"messages": messages, "cache_salt": salt} | sampling | extra


def score_in(answer):
    return answer["choices"][0]["logprobs"]["content"][0]["logprob"]


async def check_routes(client, model):
    async def post(path, body):
        url = str(client.base_url.join(path))
        return json.loads(await client.post(url, body=body | {"model": model}, cast_to=str))

    async def chat(*args, **kwargs):
        return score_in(await post("/v1/chat/completions", chat_about(*args, **kwargs)))

    about = [await chat(vision.picture(seed), "cold") for seed in range(2)]
    for seed, salt in enumerate("ab"):
        image = vision.picture(seed)
        assert await chat(image, salt, uuid="photo") == same(about[seed])
        assert await chat(None, salt, uuid="photo") == same(about[seed])
        # Another server has processed the image, and the client names its hash.
        rendered = await post("/v1/chat/completions/render", chat_about(image, None))
        rendered["features"]["mm_hashes"] = {"image": ["photo"]}
        answer = await post("/inference/v1/generate", rendered | {"cache_salt": salt})
        assert score_in(answer) == same(about[seed])
    with pytest.raises(openai.BadRequestError, match=MISS):
        await chat(None, "c", uuid="photo")

    transparent = vision.picture(4, channels=4)
    on_black = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
    assert await chat(transparent, "a") != same(await chat(transparent, "b", **on_black))


def serve_images(model, options):
    async def run():
        with scenarios.async_engine(model, options) as llm:
            await check_that_requests_on_their_way_survive(llm)
            flags = ["--enable-scale-out"] * (RELEASE >= (0, 30))
            flags += ["--trust-request-mm-kwargs"] * (RELEASE >= (0, 31))
            async with client_of(llm, flags) as client:
                await check_routes(client, model)

    asyncio.run(run())


@pytest.mark.parametrize("role", [None, pytest.param("ec_consumer", marks=pytest.mark.long)])
def test_so_they_are_in_a_server(cpu_host, tmp_path, role):
    model = vision.model_in(cpu_host)
    environment = FORKED | TORCH | selecting(RUNNERS[0])
    store = vision.encoder_store(tmp_path, role) if role else None
    options = vision.options_for(cpu_host, ec_transfer_config=store)
    cpu_host.run(serve_images, model, options, environment=environment)


def forget_in_shared_memory(model, options):
    with scenarios.engine(model, options) as llm:
        ask(llm, 0, "a", "photo")
        right = score(ask(llm, 1, "b", "photo"))
        receipt = kvscrub.forget(llm, "a")
        with pytest.raises(ValueError, match=MISS):
            ask(llm, None, "a", "photo")
        assert score(ask(llm, None, "b", "photo")) == same(right)
        assert score(ask(llm, 1, "a", "photo")) == same(right)
        # The ring buffer must still be able to free the entry that was dropped.
        store = llm.renderer.mm_processor_cache._shm_cache
        store.free_unused()
        assert set(store.key_index) == set(store.id_index.values())
        return receipt["not_reached"]


def test_the_receipt_names_shared_memory_and_downloads(cpu_host, tmp_path):
    model = vision.model_in(cpu_host)
    options = vision.options_for(
        cpu_host, mm_processor_cache_type="shm", mm_processor_cache_gb=0.01
    )
    environment = TORCH | {"VLLM_MEDIA_CACHE": str(tmp_path)}
    not_reached = cpu_host.run(forget_in_shared_memory, model, options, environment=environment)
    assert not_reached == [
        "the shared memory of the multimodal processor's cache",
        "the downloaded files in VLLM_MEDIA_CACHE",
    ]
