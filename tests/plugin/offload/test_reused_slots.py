"""A slot that has changed hands keeps nothing of its first tenant, even if a copy is smaller."""

import os
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

import kvscrub
from kvscrub.plugin.worker import slot_gaps
from kvscrub.plugin.worker.state import STATE
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host_copies import unreported_transfers, vllms_own_copier
from tests.engines.host_pools import block_files, slots_with_data
from tests.engines.nan_engine import options_for
from tests.engines.offloading import OFFLOADING, connector_config, with_files
from tests.engines.releases import RELEASE
from tests.plugin.offload import test_erasure
from tests.plugin.offload.test_erasure import LEAVES, STAYS, TORCH, ask, settle

PROMPT = scenarios.random_prompt(2, 70)
GAPS = {
    "a padded page": ("mamba2_hybrid", {"cpu_bytes_to_use": 48 << 10}),
    "a group with fewer layers": ("uneven_windows", {"cpu_bytes_to_use": 256 << 10}),
    "a part of a chunk": ("sliding_window", {"cpu_bytes_to_use": 64 << 10, "block_size": 64}),
}


def engine_for(host, name, connector, **changes):
    options = options_for(host, name, kv_transfer_config=connector, block_size=16, **changes)
    return host.model(name), options


def fill_the_pool(driver):
    for seed in range(3, 6):
        ask(driver, LEAVES, prompt=scenarios.random_prompt(seed, len(PROMPT)))
        settle(driver)


def copies_of_the_second_tenant(driver, folder, reuses_slots):
    """Returns what is left in the pool and in files once the first tenant has been forgotten."""
    kvscrub.reset(driver.llm)
    if reuses_slots:
        fill_the_pool(driver)
    # After a hit, a sliding window lacks the first blocks of its chunk.
    for prompt in (PROMPT[:40], PROMPT):
        ask(driver, STAYS, keeps_cached=True, prompt=prompt)
        settle(driver)
    assert kvscrub.forget(driver.llm, LEAVES)["not_reached"] == []
    files = sorted(path.read_bytes() for path in block_files(folder))
    return sorted(slots_with_data().values()), files


@contextmanager
def slow_zeroing(wait):
    zero = slot_gaps._zero
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(slot_gaps, "_zero", lambda gaps: (wait(), zero(gaps)))
        yield


def reuse_slots(model, options, folder, has_gaps):
    with vllms_own_copier(), driving(model, options, watched=False) as driver:
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(slot_gaps, "_zero", lambda gaps: None)
            clean = copies_of_the_second_tenant(driver, folder, reuses_slots=False)
            with_vllm_alone = copies_of_the_second_tenant(driver, folder, reuses_slots=True)
        assert all(clean), "nothing was stored"
        assert (with_vllm_alone != clean) == has_gaps, "the scenario does not meet a gap"
        # The file tier would overtake this zeroing if nothing waited for it.
        with slow_zeroing(lambda: time.sleep(0.05)):
            slots, files = copies_of_the_second_tenant(driver, folder, reuses_slots=True)
        assert (slots == clean[0], files == clean[1]) == (True, True), "the copies differ"


def check_gap(host, gap, folder, environment):
    name, settings = GAPS[gap]
    # From 0.34, vLLM fills the rest of a chunk from the null block.
    has_gaps = "block_size" not in settings or RELEASE < (0, 34)
    arguments = *engine_for(host, name, with_files(folder, **settings)), folder, has_gaps
    host.run(reuse_slots, *arguments, environment=environment)


@pytest.mark.parametrize(
    "gap",
    [
        pytest.param("a padded page", marks=pytest.mark.long),
        pytest.param("a group with fewer layers", marks=pytest.mark.hooks),
        "a part of a chunk",
    ],
)
def test_a_copy_in_a_reused_slot_is_the_same_as_in_a_new_one(cpu_host, tmp_path, gap):
    check_gap(cpu_host, gap, tmp_path, TORCH)


@pytest.mark.cuda
@pytest.mark.parametrize("gap", GAPS)
def test_the_same_on_a_gpu(gpu_host, tmp_path, gap):
    check_gap(gpu_host, gap, tmp_path, {})


def reuse_the_slots_of_running_stores(model, options):
    with vllms_own_copier(), driving(model, options, watched=False) as driver:
        driver.ask(PROMPT, salt=STAYS)
        settle(driver)
        clean = slots_with_data()
        # After each of these resets, vLLM hands out the slots from the first again.
        assert driver.llm.reset_prefix_cache(reset_connector=True)
        has_stored = threading.Event()
        with unreported_transfers(), slow_zeroing(lambda: has_stored.wait(3)):
            # These short copies have gaps in slots that the longer prompt's copies fill.
            for start in range(2):
                driver.ask(PROMPT[start : start + 20], salt=LEAVES)
            assert driver.llm.reset_prefix_cache(reset_connector=True)
            driver.ask(PROMPT, salt=STAYS)
            has_stored.set()
        settle(driver)
        assert slots_with_data() == clean, "the copies differ"


@pytest.mark.long
def test_a_store_that_vllms_reset_has_dropped_zeroes_no_later_copy(cpu_host):
    connector = connector_config(OFFLOADING, cpu_bytes_to_use=1 << 20)
    arguments = engine_for(cpu_host, "uneven_windows", connector)
    cpu_host.run(reuse_the_slots_of_running_stores, *arguments, environment=TORCH)


def defer_the_release_of_failed_reads(tier):
    """vLLM's tier for peers does this after a timeout."""
    get_finished, has_ended = tier.get_finished_jobs, threading.Event()
    has_ended.set()
    tier.get_finished_jobs = lambda: [
        job if job.success else replace(job, deferred_release=has_ended) for job in get_finished()
    ]


def fail_to_read_files(model, options, folder, is_deferred):
    with vllms_own_copier(), driving(model, options, watched=False) as driver:
        # This model's copies fill their slots, so its stores cost nothing more.
        assert not STATE.get(driver.core.model_executor.driver_worker).gap_zeroers
        answer, _ = ask(driver, STAYS)
        settle(driver)
        files = block_files(folder)
        fill_the_pool(driver)
        first_tenants = set(slots_with_data().values())
        # Another replica deletes the files after the request has found them, and it is aborted.
        (tier,) = driver.scheduler.connector.connector_scheduler.manager.secondary_tiers
        submit_load, is_loading = tier.submit_load, threading.Event()

        def delete_then_load(job):
            for path in files & block_files(folder):
                os.remove(path)
            submit_load(job)
            is_loading.set()

        tier.submit_load = delete_then_load
        if is_deferred:
            defer_the_release_of_failed_reads(tier)
        driver.pool.evict_blocks(driver.cached)
        driver.add("loads", test_erasure.PROMPT, salt=STAYS)
        driver.step_until(lambda: is_loading.wait(0.1))
        driver.abort("loads")
        settle(driver)
        assert kvscrub.forget(driver.llm, LEAVES)["not_reached"] == []
        assert not first_tenants.intersection(slots_with_data().values()), "a forget left a copy"
        assert ask(driver, STAYS) == (answer, 0)


@pytest.mark.parametrize("is_deferred", [False, *[True] * (RELEASE >= (0, 34))])
def test_a_forget_reaches_a_slot_whose_next_write_has_failed(cpu_host, tmp_path, is_deferred):
    connector = with_files(tmp_path, cpu_bytes_to_use=64 << 10)
    arguments = *engine_for(cpu_host, "dense", connector), tmp_path, is_deferred
    cpu_host.run(fail_to_read_files, *arguments, environment=TORCH)
