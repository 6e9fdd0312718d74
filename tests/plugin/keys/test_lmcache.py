"""Real LMCache, whose keys are made from tokens, in the engine's process and in its own."""

from contextlib import contextmanager

import pytest

import kvscrub
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.engine.transfers.keys import LMCACHE_TAG
from tests.engines import scenarios
from tests.engines.adapters import LORA, save_adapter
from tests.engines.driver import driving
from tests.engines.offloading import connector_config
from tests.engines.weights import OLD, ask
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


def stored_chunks():
    storage = worker_connector()._lmcache_engine.lmcache_engine.storage_manager
    return storage.storage_backends["LocalCPUBackend"].hot_cache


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


def hits_with_the_row_for_prefill_and_decode(model, options, folder):
    """LMCache's transfer needs a GPU, so its local store receives the chunks in its place."""
    from lmcache.v1.config import LMCacheEngineConfig
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("policy", 1, save_adapter(folder, seed=0))
    prompt, settings = test_stores.PROMPT[:18], LMCacheEngineConfig.to_dict

    def twice(salt=None, extra=None, **arguments):
        hits = []
        for _ in range(2):
            request = scenarios.salted(prompt, salt), scenarios.greedy(1, extra_args=extra)
            hits += [one.num_cached_tokens for one in driver.llm.generate(*request, **arguments)]
            assert driver.llm.reset_prefix_cache()
        return hits

    with pytest.MonkeyPatch.context() as patches:
        with_pd = {"enable_pd": True}
        patches.setattr(LMCacheEngineConfig, "to_dict", lambda one: settings(one) | with_pd)
        with serving(model, options) as driver:
            hits = [twice(), twice("a"), twice("b"), twice(lora_request=adapter)]
            tag_of_adapter = list(stored_chunks())[-1].tags[0][1]
            hits.append(twice(extra={"kv_transfer_params": {LMCACHE_TAG: tag_of_adapter}}))
            driver.llm.apply_model(lambda model: model.model.norm.weight.data.mul_(2))
            return [*hits, twice(), twice("a")]


@pytest.mark.long
def test_with_prefill_and_decode_every_request_is_stored_under_a_key_of_its_own(host, tmp_path):
    options = test_stores.options_with(host, connector_config("LMCacheConnectorV1"), **LORA)
    arguments = host.model(OLD), options, tmp_path
    assert host.run(hits_with_the_row_for_prefill_and_decode, *arguments) == [[0, 16]] * 7
