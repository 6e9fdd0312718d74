"""Where some weights cannot be read, whatever may have written to them counts as an update."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvscrub.plugin.compat import weights
from kvscrub.plugin.engine.startup import SCRUBBER
from kvscrub.plugin.worker import weights as watcher
from tests.engines.driver import driving
from tests.engines.weights import NEW, OLD, ask
from tests.examples.support import with_a_store_that_stays
from tests.plugin.keys.test_updates import CACHING, PROMPT

CAUSES = [
    "has_experts_in_other_engines",
    "has_no_readable_weight",
    "has_weights_outside_parameters",
]


@contextmanager
def sampling_the_weights(model, options):
    """The CPU stands for a device from which only each tensor's first rows are read."""
    with (
        mock.patch.object(watcher, "_DEVICES_READ_IN_FULL", ()),
        driving(model, options, watched=False) as driver,
    ):
        yield driver


def hit_and_score(driver):
    output = ask(driver, PROMPT)
    return output.num_cached_tokens, output.outputs[0].cumulative_logprob


@torch.inference_mode()
def change_the_last_rows(driver):
    driver.core.pause_scheduler("keep", clear_cache=False)
    driver.worker.get_model().model.layers[0].self_attn.qkv_proj.weight[-16:] *= -4
    driver.core.resume_scheduler()


def answers_around_a_write_to_unread_rows(model, options):
    with sampling_the_weights(model, options) as driver:
        old = hit_and_score(driver)
        change_the_last_rows(driver)
        new, again = hit_and_score(driver), hit_and_score(driver)
        cold = ask(driver, PROMPT, salt="cold").outputs[0].cumulative_logprob
        return old, new, again, cold


@pytest.fixture(params=["alone", "with a store"])
def options(request, cpu_host, tmp_path):
    options = cpu_host.engine_defaults | CACHING
    if request.param == "alone":
        return options
    return options | with_a_store_that_stays(tmp_path)


def test_a_write_in_a_pause_to_rows_that_are_not_read(cpu_host, options):
    arguments = cpu_host.model(OLD), options
    old, new, again, cold = cpu_host.run(answers_around_a_write_to_unread_rows, *arguments)
    assert (new, again) == (pytest.approx((0, cold), abs=1e-4), pytest.approx((32, cold), abs=1e-4))
    assert abs(old[1] - cold) > 1e-2


def hits_around_a_call(model, options, cause):
    """The CPU can run neither the offloader nor the kernels for which these stand."""
    with (
        mock.patch.object(weights, cause, return_value=True),
        driving(model, options, watched=False) as driver,
    ):
        hits = [ask(driver, PROMPT[:18]).num_cached_tokens for _ in range(2)]
        driver.llm.apply_model(type)
        return [*hits, ask(driver, PROMPT[:18]).num_cached_tokens]


@pytest.mark.parametrize("cause", CAUSES)
def test_any_call_to_the_workers_counts(cpu_host, cause):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING, cause
    assert cpu_host.run(hits_around_a_call, *arguments) == [0, 16, 0]


def readable_digests_with_no_readable_weight(model, options):
    with (
        mock.patch.object(weights, "has_no_readable_weight", return_value=True),
        driving(model, options, watched=False) as driver,
    ):
        return SCRUBBER.get(driver.core).keys.versions.readable_digests_for(None)


def test_peers_that_can_read_no_weight_still_tell_checkpoints_apart(cpu_host):
    options = cpu_host.engine_defaults | CACHING
    old, again, new = (
        cpu_host.run(readable_digests_with_no_readable_weight, cpu_host.model(name), options)
        for name in (OLD, OLD, NEW)
    )
    assert old == again != new


def hashes_around_resets(model, options):
    def first_hash():
        driver.add(f"request {len(driver.outputs)}", PROMPT[:18], 1)
        (request,) = driver.scheduler.requests.values()
        driver.finish()
        return request.block_hashes[0]

    with sampling_the_weights(model, options) as driver:
        hashes = [first_hash()]
        for call in (driver.llm.reset_prefix_cache, lambda: driver.llm.apply_model(type)) * 2:
            call()
            hashes.append(first_hash())
        return [one == hashes[0] for one in hashes[1:]]


def test_an_engine_that_is_left_with_nothing_to_hit_keeps_vllms_hashes(cpu_host, options):
    are_stock = cpu_host.run(hashes_around_resets, cpu_host.model(OLD), options)
    assert are_stock == ["kv_transfer_config" not in options, False] * 2


def keys_of_two_checkpoints(model, options, folder):
    """They differ only in a row that is not read, and lie under one path in turn."""
    shutil.copytree(model, folder)
    keys = []
    for change in (0, 0, 1):
        if change:
            tensors = load_file(folder / "model.safetensors")
            tensors["model.embed_tokens.weight"][-1] += change
            save_file(tensors, folder / "model.safetensors")
        with sampling_the_weights(str(folder), options) as driver:
            ask(driver, PROMPT[:2])
            keys.append(SCRUBBER.get(driver.core).keys.versions.key_between_engines(None))
    return keys


def test_replicas_agree_only_if_they_have_started_from_the_same_files(cpu_host, tmp_path):
    arguments = cpu_host.model(OLD), cpu_host.engine_defaults | CACHING, tmp_path / "latest"
    first, again, changed = cpu_host.run(keys_of_two_checkpoints, *arguments)
    assert first == again != changed
