"""Real LMCache, whose keys are made from tokens, in the engine's process and in its own."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

import kvscrub
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.engine.keys.hashes import STOCK, key_of
from kvscrub.plugin.engine.transfers.keys import LMCACHE_TAG
from kvscrub.plugin.worker import weights as watcher
from tests.engines import scenarios
from tests.engines.adapters import LORA, save_adapter
from tests.engines.driver import driving
from tests.engines.offloading import connector_config
from tests.engines.weights import NEW, OLD, Checkpoints, ask, load, step_until
from tests.plugin.connectors.test_lmcache import (
    HostCopier,
    environment,
    host,
    pytestmark,
    server_connector,
)
from tests.plugin.keys import test_stores
from tests.plugin.keys.test_stores import AFTER_UPDATES, IN_CHUNKS, ask_the_store

__all__ = ["environment", "host", "pytestmark", "server_connector"]


@contextmanager
def serving(model, options):
    from lmcache.v1 import gpu_connector

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(gpu_connector, "CreateGPUConnector", lambda *_, **__: HostCopier())
        with driving(model, options, watched=False) as driver:
            yield driver


def update_and_roll_back(model, options):
    return test_stores.update_and_roll_back(model, options, serving)


@pytest.fixture(params=["in the engine", "in a server"])
def connector(request):
    if request.param == "in a server":
        return request.getfixturevalue("server_connector")
    return connector_config("LMCacheConnectorV1")


@pytest.mark.long
def test_each_versions_chunks_are_apart(host, connector):
    options = test_stores.options_with(host, connector, **IN_CHUNKS)
    assert host.run(update_and_roll_back, host.model(OLD), options) == AFTER_UPDATES


def hits_of_each_kind(model, options, folder):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("policy", 1, save_adapter(folder, seed=0))
    prompt, other = scenarios.random_prompt(7, 18), scenarios.random_prompt(8, 18)
    statistics = {"kv_transfer_params": {"cached_token_stats": True}}

    def with_adapter(tokens):
        sampling = scenarios.greedy(1, extra_args=statistics)
        (output,) = driver.llm.generate(
            scenarios.salted(tokens, None), sampling, lora_request=adapter
        )
        return output.num_cached_tokens

    with serving(model, options) as driver:
        hits = [ask_the_store(driver, prompt, salt).num_cached_tokens for salt in (None, None, "a")]
        hits += [with_adapter(prompt), with_adapter(other)]
        return [*hits, ask_the_store(driver, other).num_cached_tokens]


@pytest.mark.long
def test_a_salt_or_an_adapter_shares_nothing_with_a_plain_request(host, connector, tmp_path):
    options = test_stores.options_with(host, connector, **LORA)
    assert host.run(hits_of_each_kind, host.model(OLD), options, tmp_path) == [0, 16, 0, 0, 0, 0]


def local_store():
    storage = worker_connector()._lmcache_engine.lmcache_engine.storage_manager
    return storage.storage_backends["LocalCPUBackend"]


def stored_chunks():
    return local_store().hot_cache


def forget_a_tenant(model, options):
    with serving(model, options) as driver:
        chunks = stored_chunks()
        # LMCache keeps its store for as long as the process lives.
        before = set(chunks)
        ask(driver, scenarios.random_prompt(9, 34), "a")
        return len(chunks.keys() - before), kvscrub.forget(driver.llm, "a")["not_reached"]


@pytest.mark.long
def test_a_local_store_has_nothing_of_a_tenant_so_the_receipt_does_not_name_it(host):
    options = test_stores.options_with(host, connector_config("LMCacheConnectorV1"))
    assert host.run(forget_a_tenant, host.model(OLD), options) == (0, [])


@contextmanager
def serving_with_the_row_for_prefill_and_decode(model, options, role="receiver"):
    """LMCache's transfer needs a GPU, so its local store receives the chunks in its place."""
    from lmcache.v1.config import LMCacheEngineConfig

    settings, with_pd = LMCacheEngineConfig.to_dict, {"enable_pd": True, "pd_role": role}
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(LMCacheEngineConfig, "to_dict", lambda one: settings(one) | with_pd)
        with serving(model, options) as driver:
            yield driver


def hits_with_the_row_for_prefill_and_decode(model, options, folder):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("policy", 1, save_adapter(folder, seed=0))
    prompt = test_stores.PROMPT[:18]

    def twice(salt=None, extra=None, **arguments):
        hits = []
        for _ in range(2):
            request = scenarios.salted(prompt, salt), scenarios.greedy(1, extra_args=extra)
            hits += [one.num_cached_tokens for one in driver.llm.generate(*request, **arguments)]
            assert driver.llm.reset_prefix_cache()
        return hits

    with serving_with_the_row_for_prefill_and_decode(model, options) as driver:
        hits = [twice("a"), twice("b"), twice(lora_request=adapter)]
        tag_of_adapter = list(stored_chunks())[-1].tags[0][1]
        # This request is stored as a plain one, whatever tag its client has chosen.
        hits.append(twice(extra={"kv_transfer_params": {LMCACHE_TAG: tag_of_adapter}}))
        driver.llm.apply_model(lambda model: model.model.norm.weight.data.mul_(2))
        return [*hits, twice(), twice("a")]


@pytest.mark.long
def test_with_prefill_and_decode_every_request_is_stored_under_a_key_of_its_own(host, tmp_path):
    options = test_stores.options_with(host, connector_config("LMCacheConnectorV1"), **LORA)
    arguments = host.model(OLD), options, tmp_path
    assert host.run(hits_with_the_row_for_prefill_and_decode, *arguments) == [[0, 16]] * 6


def receive(sent):
    for key, (tensor, layout) in sent.items():
        chunk = local_store().allocate(tensor.shape, tensor.dtype, layout)
        chunk.tensor.copy_(tensor)
        local_store().submit_put_task(key, chunk)
        chunk.ref_count_down()


def start_from_each_checkpoint(model, options, folder):
    """Each engine receives the earlier ones' chunks.

    LMCache's key has the model's path, so every checkpoint is copied to the same one.
    """
    checkpoints, prompt = Checkpoints(model), scenarios.random_prompt(10, 34)
    sent, results = {}, []
    for name in (OLD, NEW, OLD):
        source = checkpoints.folder(name)
        shutil.copytree(source, folder, copy_function=shutil.copy, dirs_exist_ok=True)
        with serving_with_the_row_for_prefill_and_decode(str(folder), options) as driver:
            receive(sent)
            output = ask(driver, prompt)
            sent = {key: (one.tensor.clone(), one.meta.fmt) for key, one in stored_chunks().items()}
            driver.add("keyed", prompt)
            assert [key_of(one) for one in driver.scheduler.requests.values()] == [STOCK]
        results.append((output.num_cached_tokens, checkpoints.is_answer_of(name, output)))
    return results


@pytest.mark.long
def test_a_decode_server_loads_only_what_the_same_checkpoint_has_computed(host, tmp_path):
    options = test_stores.options_with(host, connector_config("LMCacheConnectorV1"))
    arguments = host.model(OLD), options, tmp_path
    results = host.run(start_from_each_checkpoint, *arguments, environment=test_stores.SEEDED)
    assert results == [(0, True), (0, True), (32, True)]


def pause_with_unread_weights(model, options, role):
    prompt = scenarios.random_prompt(13, 34)
    with (
        mock.patch.object(watcher, "_DEVICES_READ_IN_FULL", ()),
        serving_with_the_row_for_prefill_and_decode(model, options, role) as driver,
    ):
        ask(driver, prompt)
        sent = set(stored_chunks())
        driver.llm.apply_model(lambda model: None)
        driver.add("after", prompt)
        assert [key_of(one) for one in driver.scheduler.requests.values()] != [STOCK]
        driver.finish()
        return driver.outputs["after"].num_cached_tokens, set(stored_chunks()) == sent


@pytest.mark.long
@pytest.mark.parametrize(("role", "hit"), [("receiver", 32), ("sender", 0)])
def test_with_unread_weights_a_pair_still_matches_but_the_prefill_server_loads_nothing(
    host, role, hit
):
    options = test_stores.options_with(host, connector_config("LMCacheConnectorV1"))
    assert host.run(pause_with_unread_weights, host.model(OLD), options, role) == (hit, True)


def update_during_a_prefill(model, options):
    checkpoints, prompt = Checkpoints(model), scenarios.random_prompt(11, 34)
    with serving_with_the_row_for_prefill_and_decode(model, options) as driver:
        driver.add("spanning", prompt)
        step_until(driver, lambda: any(r.num_computed_tokens for r in driver.scheduler.running))
        load(driver, checkpoints.tensors(NEW))
        driver.finish()
        hits = []
        for name in (NEW, OLD):
            load(driver, checkpoints.tensors(name))
            assert driver.llm.reset_prefix_cache()
            hits.append(ask(driver, prompt).num_cached_tokens)
        return hits


@pytest.mark.long
def test_what_a_prefill_sends_after_an_update_is_never_loaded(host):
    options = test_stores.options_with(host, connector_config("LMCacheConnectorV1"), **IN_CHUNKS)
    assert host.run(update_during_a_prefill, host.model(OLD), options) == [0, 16]


def update_after_a_lookup(model, options):
    checkpoints, prompt = Checkpoints(model), scenarios.random_prompt(12, 34)
    with serving_with_the_row_for_prefill_and_decode(model, options) as driver:
        ask_the_store(driver, prompt)
        driver.add("waiting", prompt, 2, logprobs=0)
        # LMCache looks the request up, and then vLLM has no block for it.
        all_blocks = driver.pool.get_new_blocks(driver.pool.get_num_free_blocks())
        driver.step()
        driver.pool.free_blocks(all_blocks)
        load(driver, checkpoints.tensors(NEW))
        driver.finish()
        output = driver.outputs["waiting"]
        assert output.outputs[0].finish_reason == "length"
        return output.num_cached_tokens, checkpoints.is_answer_of(NEW, output)


@pytest.mark.long
def test_a_request_that_waits_through_an_update_is_looked_up_again(host):
    options = test_stores.options_with(host, connector_config("LMCacheConnectorV1"))
    assert host.run(update_after_a_lookup, host.model(OLD), options) == (0, True)
