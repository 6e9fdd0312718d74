"""A connector's store serves a request only what the same weights and settings have computed."""

import shutil
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from kvscrub.plugin.compat.connector_table import KNOWN_CONNECTORS
from tests.engines import scenarios
from tests.engines.adapters import LORA, save_adapter
from tests.engines.driver import driving
from tests.engines.models import INTERPRETED
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    THIRD_PARTY,
    connector_config,
    multi,
    offload_to_host_memory,
    use_primary_tier,
    with_files,
)
from tests.engines.releases import RELEASE
from tests.engines.weights import KEEP, NEW, OLD, Checkpoints, ask, load, step_until

PROMPT = scenarios.random_prompt(1, 34)
SEEDED = {"PYTHONHASHSEED": "0"}
"""Without this, some releases give each run other hashes."""


def example(folder):
    """Its key has only the tokens and the images."""
    return connector_config("ExampleConnector", shared_storage_path=str(folder))


def options_with(host, connector, **options):
    cache = {"enable_prefix_caching": True, "num_gpu_blocks_override": 20}
    return host.engine_defaults | cache | {"kv_transfer_config": connector} | options


@contextmanager
def serving(model, options):
    with pytest.MonkeyPatch.context() as patches:
        if INTERPRETED:
            memory = offload_to_host_memory(patches)
            memory.is_hurried = True
        with driving(model, options, watched=False) as driver:
            if INTERPRETED and "secondary_tiers" in str(options):
                use_primary_tier(memory, driver)
            yield driver


def ask_the_store(driver, prompt, salt=None):
    """Leave the prompt in the store, and not in the prefix cache."""
    output = ask(driver, prompt, salt)
    # A connector starts its stores, and learns of their end, in later steps.
    ask(driver, prompt[:2])
    ask(driver, prompt[:2])
    step_until(driver, lambda: not driver.held)
    assert driver.llm.reset_prefix_cache()
    return output


def update_and_roll_back(model, options, serving=serving):
    checkpoints, results = Checkpoints(model), []
    with serving(model, options) as driver:
        for name in (OLD, NEW, NEW, OLD):
            load(driver, checkpoints.tensors(name))
            output = ask_the_store(driver, PROMPT)
            results.append((output.num_cached_tokens, checkpoints.is_answer_of(name, output)))

        # This prompt's second block is computed after an update, from a first of the old weights.
        spanning = PROMPT[::-1]
        driver.add("spanning", spanning)
        step_until(driver, lambda: any(r.num_computed_tokens for r in driver.scheduler.running))
        load(driver, checkpoints.tensors(NEW))
        step_until(driver, lambda: not driver.llm.llm_engine.has_unfinished_requests())
        for name in (NEW, OLD):
            load(driver, checkpoints.tensors(name))
            results.append(checkpoints.is_answer_of(name, ask_the_store(driver, spanning)))
    return results


AFTER_UPDATES = [(0, True), (0, True), (32, True), (32, True), True, True]
IN_CHUNKS = {"enable_chunked_prefill": True, "max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(OFFLOADING, marks=pytest.mark.hooks),
        pytest.param(SIMPLE, marks=pytest.mark.slow),
    ],
)
def test_an_offloading_connector_has_each_versions_blocks_apart(host, name):
    options = options_with(host, connector_config(name), **IN_CHUNKS)
    assert host.run(update_and_roll_back, host.model(OLD), options) == AFTER_UPDATES


def update_with_a_key_of_tokens_and_salt(model, options):
    from tests.engines.third_party import NeverFlushes, Shared

    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_host_memory(patches)
        memory.is_hurried = True
        patches.setattr(NeverFlushes, "shared", Shared(memory, True), raising=False)
        (like_dynamo,) = (row for name, row in KNOWN_CONNECTORS.items() if "Dynamo" in name)
        patches.setitem(KNOWN_CONNECTORS, f"{THIRD_PARTY}.KeysBySalt", like_dynamo)
        return update_and_roll_back(model, options, partial(driving, watched=False))


def test_the_weights_go_into_the_salt_that_such_a_connector_sees(cpu_host):
    options = options_with(cpu_host, connector_config("KeysBySalt", THIRD_PARTY), **IN_CHUNKS)
    results = cpu_host.run(update_with_a_key_of_tokens_and_salt, cpu_host.model(OLD), options)
    assert results == AFTER_UPDATES


def count_files(folder):
    return sum(path.suffix in (".bin", ".safetensors") for path in Path(folder, "store").rglob("*"))


def serve_once(model, options, weights, folder):
    """Start from `weights`, under the path that every run has."""
    checkpoints, path = Checkpoints(model), Path(folder, "latest")
    shutil.copytree(checkpoints.folder(weights), path, dirs_exist_ok=True)
    with serving(str(path), options) as driver:
        # The stand-in for the copies learns the size of a page from its first store.
        before = count_files(folder)
        ask_the_store(driver, scenarios.random_prompt(before + 2, 18))
        output = ask_the_store(driver, PROMPT)
        deadline, wanted = time.monotonic() + 20, before + (1 if output.num_cached_tokens else 3)
        while count_files(folder) < wanted and time.monotonic() < deadline:
            ask(driver, PROMPT[:2])
    return output.num_cached_tokens, checkpoints.is_answer_of(weights, output)


@pytest.mark.parametrize(
    "connector", [with_files, pytest.param(example, marks=pytest.mark.slow)], ids=["tier", "own"]
)
def test_a_later_run_shares_a_store_only_with_the_same_weights_and_settings(
    cpu_host, tmp_path, connector
):
    if connector is with_files and RELEASE < (0, 26):
        pytest.skip("the file tier is tested from 0.26")

    def run(weights, environment=SEEDED, **changes):
        options = options_with(cpu_host, connector(tmp_path / "store"), **changes)
        arguments = cpu_host.model(OLD), options, weights, tmp_path
        return cpu_host.run(serve_once, *arguments, environment=environment)

    assert [run(OLD), run(NEW), run(OLD)] == [(0, True), (0, True), (32, True)]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    assert run(OLD, hf_overrides=rope) == (0, False)


@pytest.mark.long
def test_keep_lets_a_later_run_load_other_weights_blocks(cpu_host, tmp_path):
    options = options_with(cpu_host, example(tmp_path / "store"))
    results = [
        cpu_host.run(serve_once, cpu_host.model(OLD), options, name, tmp_path, environment=KEEP)
        for name in (OLD, NEW)
    ]
    assert results == [(0, True), (32, False)]


def ask_with_what_the_key_omits(model, options, folder):
    """For each kind of request: its hit on a stored prompt, and what it adds to the store."""
    import torch
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("policy", 1, save_adapter(folder / "adapter", seed=0))
    with serving(model, options) as driver:

        def serve(prompt, **arguments):
            before = len(list((folder / "store").glob("*")))
            (output,) = driver.llm.generate(prompt, scenarios.greedy(1), **arguments)
            assert driver.llm.reset_prefix_cache()
            return output.num_cached_tokens, len(list((folder / "store").glob("*"))) - before

        plain, other = scenarios.salted(PROMPT[:18], None), scenarios.salted(PROMPT[9:27], None)
        return {
            "plain": [serve(plain), serve(plain)],
            "salt": [serve(one | {"cache_salt": "a"}) for one in (plain, other)],
            "adapter": [serve(one, lora_request=adapter) for one in (plain, other)],
            "embeddings": [serve({"prompt_embeds": torch.randn(18, 64)}) for _ in range(2)],
        }


@pytest.mark.parametrize("wrap", [dict, pytest.param(multi, marks=pytest.mark.long)])
@pytest.mark.skipif(RELEASE < (0, 35), reason="it is tested from 0.35")
def test_a_key_that_omits_something_neither_loads_nor_stores_it(cpu_host, tmp_path, wrap):
    connector = wrap(example(tmp_path / "store"))
    options = options_with(cpu_host, connector, enable_prompt_embeds=True, **LORA)
    assert cpu_host.run(ask_with_what_the_key_omits, cpu_host.model(OLD), options, tmp_path) == {
        "plain": [(0, 1), (16, 0)],
        **{kind: [(0, 0), (0, 0)] for kind in ("salt", "adapter", "embeddings")},
    }
