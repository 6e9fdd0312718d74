"""A sound load is no alarm, although it can differ by rounding from what this engine computed."""

import os
import time
from contextlib import contextmanager
from functools import partial

import pytest

from kvscrub.plugin.compat.connector_files import FolderClaim
from kvscrub.plugin.engine.checksums import loads
from kvscrub.plugin.engine.checksums.stored import StoredChecksums
from tests.engines import scenarios
from tests.engines.cold import TOKENS
from tests.engines.offloading import (
    THIRD_PARTY,
    connector_config,
    with_files,
)
from tests.plugin.checksums.stores import (
    BY_DEFAULT,
    FLIPPED,
    LENGTH,
    MIXED_UP,
    NEEDS_0_26,
    SLOW,
    STORES,
    damage,
    edit_files,
    engine,
    files_of,
    offloading,
    options_for,
    prompts_of,
    third_party,
)


def load_at_once_into_cached_blocks(model, options, folder, prompts):
    with engine(model, options, folder) as one:
        for prompt in prompts:
            one.ask(prompt)
        driver = one.driver
        driver.start("keeps a step in flight", prompts[1][:2], 12)
        # A round of the background check is now due, and the load starts before it is sent.
        time.sleep(0.2)
        driver.step()
        driver.add("loads", prompts[0], TOKENS, logprobs=0)
        driver.finish()
        return driver.answer("loads"), driver.outputs["loads"].num_cached_tokens


def test_a_load_that_overtakes_the_background_check_is_no_alarm(cpu_host, cold, tmp_path):
    prompts, connector = prompts_of(LENGTH), connector_config("LoadsAtOnce", THIRD_PARTY)
    options = options_for(cpu_host, "dense", kv_transfer_config=connector, async_scheduling=True)
    arguments = cpu_host.model("dense"), options | {"num_gpu_blocks_override": 5}, tmp_path, prompts
    environment = {"KVSCRUB_SCRUB_PERIOD": "0.001"}
    result = cpu_host.run(load_at_once_into_cached_blocks, *arguments, environment=environment)
    assert result == (cold(prompts)[0], 32)


@contextmanager
def other_rounding(driver):
    """Change the last bits of every value, as another batch size can."""
    embedding = driver.worker.model_runner.model.model.embed_tokens
    with embedding.register_forward_hook(lambda _, __, output: output + output.abs() * 1e-6):
        yield


def compute_twice_then_load(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        one.ask(prompt)
        with other_rounding(one.driver):
            assert one.ask(prompt, skip_reading_prefix_cache=True).hit_tokens == 0
        return one.ask(prompt)


@NEEDS_0_26
def test_a_hash_that_is_computed_again_with_other_rounding_is_no_alarm(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=offloading(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    assert cpu_host.run(compute_twice_then_load, *arguments) == (cold(prompts)[0], 32, 2, 0, 0)


def load_over_a_hit_with_other_rounding(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        one.ask(prompt)
        with other_rounding(one.driver):
            one.ask(prompt[:18])
        return [one.ask(prompt, keeps_hits=True) for _ in range(2)]


@SLOW
def test_a_load_that_writes_over_a_local_hit_is_no_alarm(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=STORES["example"].config(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    for result in cpu_host.run(load_over_a_hit_with_other_rounding, *arguments):
        assert (result.answer, result.hit_tokens, result.corrupt) == (cold(prompts)[0], 32, 0)


def load_a_peers_copy_from_a_shared_store(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        one.ask(prompt)
        damage(one.pages(), [], FLIPPED)
        return one.ask(prompt)


def test_a_store_that_peers_may_write_can_return_other_rounding(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=third_party(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    result = cpu_host.run(load_a_peers_copy_from_a_shared_store, *arguments)
    assert result == (cold(prompts)[0], 32, 1, 0, 1)


def load_an_earlier_runs_files(model, options, folder, prompts):
    with engine(model, options, folder) as earlier:
        with other_rounding(earlier.driver):
            earlier.ask(prompts[0])
        theirs = files_of(earlier, 2)
    time.sleep(1.1)
    with engine(model, options, folder) as one:
        # It computes the same blocks, and vLLM keeps the files that are there.
        assert one.ask(prompts[0], skip_reading_prefix_cache=True).hit_tokens == 0
        one.ask(prompts[1])
        ours = files_of(one, 4)[2:]
        sound = one.ask(prompts[0])
        times = [os.path.getmtime(path) for path in theirs]
        edit_files(theirs, ours, MIXED_UP)
        for path, seconds in zip(theirs, times, strict=True):
            os.utime(path, (seconds, seconds))
        files_of(one, 4)
        return sound, one.ask(prompts[0])


@SLOW
@NEEDS_0_26
def test_an_earlier_runs_file_may_have_other_rounding_but_not_another_prompt(
    cpu_host, cold, tmp_path
):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=with_files(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts
    # Without this, some releases give each run other hashes.
    environment = BY_DEFAULT | {"PYTHONHASHSEED": "0"}
    sound, mixed_up = cpu_host.run(load_an_earlier_runs_files, *arguments, environment=environment)
    assert sound == (cold(prompts)[0], 32, 0, 0, 1)
    assert (mixed_up.answer, mixed_up.corrupt) == (cold(prompts)[0], 2)


def load_a_peers_newer_files(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        one.ask(prompt)
        paths = files_of(one, 2)
        # A peer starts on the same folder, and its copy replaces ours.
        (settings,) = folder.rglob("config.json")
        FolderClaim(settings.parent, must_be_empty=False)
        edit_files(paths, paths, FLIPPED)
        return one.ask(prompt)


@NEEDS_0_26
def test_a_peer_may_replace_a_file_that_this_engine_has_written(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=with_files(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    assert cpu_host.run(load_a_peers_newer_files, *arguments) == (cold(prompts)[0], 32, 1, 0, 1)


def test_engines_that_overlap_in_a_folder_see_each_other(tmp_path):
    first = FolderClaim(tmp_path, must_be_empty=True)
    assert not first.is_shared()
    second = FolderClaim(tmp_path, must_be_empty=True)
    assert [first.is_shared(), second.is_shared()] == [True, True]
    del first, second
    (tmp_path / "an earlier run's block").touch()
    assert not FolderClaim(tmp_path, must_be_empty=False).is_shared()
    assert FolderClaim(tmp_path, must_be_empty=True).is_shared()
    assert FolderClaim(tmp_path / "an earlier run's block", must_be_empty=False).is_shared()


def load_a_copy_that_equals_another_salts(model, options, folder, prompt):
    with engine(model, options, folder) as one:
        with other_rounding(one.driver):
            one.ask(prompt, salt="second")
        # The store gets a copy with the first salt's rounding, as it could from a peer.
        one.memory.saved.clear()
        one.ask(prompt, salt="first")
        return one.ask(prompt, salt="second")


def test_two_salts_may_share_a_prompt_in_a_shared_store(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=third_party(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    result = cpu_host.run(load_a_copy_that_equals_another_salts, *arguments)
    assert result == (cold(prompts)[0], 32, 0, 0, 1)


def hit_while_the_ring_turns(model, options, folder, prompt):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(loads, "StoredChecksums", partial(StoredChecksums, capacity=12))
        with engine(model, options, folder) as one:
            one.ask(prompt)
            for seed in range(10, 17):
                one.ask(scenarios.random_prompt(seed, LENGTH), keeps_hits=True)
                one.ask(prompt, keeps_hits=True)
            with other_rounding(one.driver):
                one.ask(prompt, skip_reading_prefix_cache=True)
            return one.ask(prompt)


@NEEDS_0_26
def test_a_popular_prefix_outlasts_the_table_of_stored_checksums(cpu_host, cold, tmp_path):
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=offloading(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[0]
    assert cpu_host.run(hit_while_the_ring_turns, *arguments) == (cold(prompts)[0], 32, 2, 0, 0)
