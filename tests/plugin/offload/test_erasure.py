"""Forget, retention and reset in vLLM's pools in host memory, and in its file tier.

On the CPU a store reads as late as it may, so most calls here meet one that is still running.
"""

import os
import threading
import time
from contextlib import contextmanager

import pytest

import kvscrub
from kvscrub.plugin.engine import forget, ledger, retention
from kvscrub.plugin.engine.offload import pools, tiers
from kvscrub.plugin.engine.startup import SCRUBBER
from kvscrub.plugin.messages.forget import tenant_of
from kvscrub.plugin.worker import offload
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host_pools import block_files, driving_with_pools, slots_with_data
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    connector_config,
    multi,
    offload_to_host_memory,
    with_files,
)
from tests.engines.releases import RELEASE

PROMPT, BLOCKS, HIT = scenarios.random_prompt(1, 36), 2, 32
LEAVES, STAYS = "the tenant that leaves", "the tenant that stays"
TORCH = {"KVSCRUB_BACKEND": "torch"}
MOST_STEPS = 5000
SMALL = {"cpu_bytes_to_use": 1 << 20}
STORES = {
    "offloading": lambda folder: connector_config(OFFLOADING, **SMALL),
    "arc": lambda folder: connector_config(OFFLOADING, eviction_policy="arc", **SMALL),
    "simple": lambda folder: connector_config(SIMPLE, **SMALL),
    "files": with_files,
    "both": lambda folder: multi(with_files(folder), connector_config(SIMPLE, **SMALL)),
}


def options_for(host, store, folder):
    options = {"kv_transfer_config": STORES[store](folder), "block_size": 16}
    options["async_scheduling"] = True
    return host.model("dense"), host.engine_defaults | options


def settle(driver, waits_for_files=True):
    """Take steps until every store has reached its last tier."""
    scrubber, ended = SCRUBBER.get(driver.core), []
    with_files = [one.connector for one in scrubber.offload.pools if one.file_tiers]
    managers = [one.connector_scheduler.manager for one in with_files if waits_for_files]
    while len(ended) < 40 or any(one._transfer_jobs for one in managers):
        count = len(ended)
        assert count < MOST_STEPS
        scrubber.steps.ask_for_step(lambda: ended.append(True))
        scrubber.steps.run_while(lambda count=count: len(ended) == count)


def ask(driver, salt, keeps_cached=False, prompt=PROMPT):
    """The answer, and the tokens that were hit. By default, only the connector can have them."""
    if not keeps_cached:
        driver.pool.evict_blocks(driver.cached - driver.held)
    name = f"asked {len(driver.outputs)}"
    driver.add(name, prompt, salt=salt)
    for _ in range(MOST_STEPS):
        driver.step()
        if name in driver.outputs and driver.outputs[name].finished:
            return driver.tokens(name), driver.outputs[name].num_cached_tokens
        time.sleep(0.001)  # A file tier looks up and loads on other threads.
    raise AssertionError("the request does not end")


def forget_expire_and_reset(model, options, folder, num_pools, has_files):
    now = 0
    with pytest.MonkeyPatch.context() as patches, driving_with_pools(model, options) as driver:
        for module in (ledger, retention, pools, tiers):
            patches.setattr(module, "monotonic", lambda: now)
        answer, _ = ask(driver, STAYS)
        settle(driver)
        slots, files = slots_with_data(), block_files(folder)
        assert (len(slots), len(files)) == (BLOCKS * num_pools, BLOCKS * has_files)

        for are_stores_running in (False, True):
            assert ask(driver, LEAVES) == (answer, 0)
            if not are_stores_running:
                settle(driver)
                assert ask(driver, LEAVES) == (answer, HIT)
            receipt = kvscrub.forget(driver.llm, LEAVES)
            assert receipt["not_reached"] == []
            assert (receipt["offloaded_blocks"], receipt["files"]) == (len(slots), len(files))
            settle(driver)
            assert (slots_with_data(), block_files(folder)) == (slots, files)
        assert ask(driver, STAYS) == (answer, HIT)

        # The retention is 100 s. A hit in the prefix cache also restarts the copies' clocks.
        assert ask(driver, LEAVES, keeps_cached=True) == (answer, 0)
        settle(driver)
        now = 60
        assert ask(driver, STAYS, keeps_cached=True) == (answer, HIT)
        now = 120
        driver.core.post_step(False)
        assert (slots_with_data(), block_files(folder)) == (slots, files)
        assert ask(driver, STAYS) == (answer, HIT)
        # This request's stores are still running when the engine falls idle.
        assert ask(driver, LEAVES) == (answer, 0)
        now = 240
        ask(driver, STAYS)
        settle(driver)
        assert (len(slots_with_data()), block_files(folder)) == (len(slots), files)

        if RELEASE == (0, 23) and SIMPLE in str(options):
            with pytest.raises(kvscrub.KVScrubError, match="does not support reset_cache"):
                kvscrub.reset(driver.llm)
            return
        assert kvscrub.reset(driver.llm) == {"connectors_not_reset": []}
        assert (slots_with_data(), block_files(folder)) == ({}, set())
        assert ask(driver, STAYS) == (answer, 0)
        settle(driver)
        assert ask(driver, STAYS) == (answer, HIT)


def check_store(host, store, folder, environment):
    counts = 1 + (store == "both"), store in ("files", "both")
    environment = environment | {"KVSCRUB_RETENTION": "100s", "KVSCRUB_STRICT": "on"}
    arguments = *options_for(host, store, folder), folder, *counts
    host.run(forget_expire_and_reset, *arguments, environment=environment)


@pytest.mark.parametrize(
    "store",
    [
        *(pytest.param(one, marks=pytest.mark.hooks) for one in ("offloading", "simple", "files")),
        *(pytest.param(one, marks=pytest.mark.long) for one in ("arc", "both")),
    ],
)
def test_forget_retention_and_reset_reach_every_tier(cpu_host, tmp_path, store):
    check_store(cpu_host, store, tmp_path, TORCH)


@pytest.mark.cuda
@pytest.mark.parametrize("store", ["offloading", "simple", "files"])
def test_the_same_on_a_gpu(gpu_host, tmp_path, store):
    check_store(gpu_host, store, tmp_path, {})


@contextmanager
def slow_zeroing(driver):
    """Work as in a busy loop, and keep the workers from zeroing until the `with` block ends."""
    may_go, zero = threading.Event(), offload._zero
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(SCRUBBER.get(driver.core).offload, "_waits", False)
        patches.setattr(offload, "_zero", lambda work: (may_go.wait(), zero(work)))
        try:
            yield
        finally:
            may_go.set()
        # Once `_waits` is back, a forget would take the zeroing for done.
        scrubber = SCRUBBER.get(driver.core)
        scrubber.steps.run_while(lambda: scrubber.offload.zeroing)


def serve_while_slots_are_zeroed(model, options):
    with driving_with_pools(model, options) as driver:
        answer, _ = ask(driver, LEAVES)
        settle(driver)
        # vLLM's own reset drops the entries, and leaves the bytes.
        assert driver.llm.reset_prefix_cache(reset_connector=True)
        before = slots_with_data()
        assert len(before) == BLOCKS
        with slow_zeroing(driver):
            call = forget._Call(tenant_of(LEAVES), abort=False, num_requests=0)
            receipt = SCRUBBER.get(driver.core).forgetter.start(call)
            settle(driver)
            assert driver.llm.reset_prefix_cache(reset_connector=True)
            assert ask(driver, STAYS) == (answer, 0)
            settle(driver)
            assert not receipt.done()
            others = dict(slots_with_data().items() - before.items())
            assert (len(others), others.keys() & before.keys()) == (BLOCKS, set())
        SCRUBBER.get(driver.core).steps.run_while(lambda: not receipt.done())
        assert (receipt.result()["offloaded_blocks"], slots_with_data()) == (BLOCKS, others)
        assert ask(driver, STAYS) == (answer, HIT)
        (pool,) = SCRUBBER.get(driver.core).offload.pools
        with pool.pool.locked():
            assert len(pool.pool.take(slot for _, slot in before)) == BLOCKS, "never given back"


@pytest.mark.skipif(RELEASE == (0, 23), reason="its SimpleCPUOffloadConnector has no reset")
@pytest.mark.parametrize("store", ["offloading", "simple"])
def test_others_go_on_and_no_store_gets_a_slot_that_is_being_zeroed(cpu_host, tmp_path, store):
    arguments = options_for(cpu_host, store, tmp_path)
    cpu_host.run(serve_while_slots_are_zeroed, *arguments, environment=TORCH)


def events_of_a_forget(model, options):
    from vllm.config import KVEventsConfig

    options["kv_events_config"] = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    with driving_with_pools(model, options) as driver:
        events = []
        driver.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
        ask(driver, LEAVES)
        settle(driver)
        kvscrub.forget(driver.llm, LEAVES)
        settle(driver)
        hashes = {"BlockStored": set(), "BlockRemoved": set()}
        for event in filter(lambda one: one.medium == "CPU", events):
            hashes[type(event).__name__].update(event.block_hashes)
        return hashes["BlockStored"], hashes["BlockRemoved"]


def test_a_router_is_told_that_the_copies_have_gone(cpu_host, tmp_path):
    arguments = options_for(cpu_host, "offloading", tmp_path)
    stored, removed = cpu_host.run(events_of_a_forget, *arguments, environment=TORCH)
    assert (len(removed), removed) == (BLOCKS, stored)


def forget_during_a_write(model, options, folder):
    with driving_with_pools(model, options) as driver, pytest.MonkeyPatch.context() as patches:
        (tier,) = driver.scheduler.connector.connector_scheduler.manager.secondary_tiers
        disk_is_free = threading.Event()
        enqueue = tier._pool.enqueue_store

        def enqueue_slowly(job_id, count, tasks):
            enqueue(job_id, count, [lambda t=t: (disk_is_free.wait(), t())[1] for t in tasks])

        patches.setattr(tier._pool, "enqueue_store", enqueue_slowly)
        patches.setattr(forget, "SECONDS_FOR_TRANSFERS", 0.2)
        try:
            ask(driver, LEAVES)
            settle(driver, waits_for_files=False)
            before = slots_with_data()
            with pytest.raises(kvscrub.KVScrubError, match="a KV transfer holds 2 of its copies"):
                kvscrub.forget(driver.llm, LEAVES)
            assert slots_with_data() == before != {}
        finally:
            disk_is_free.set()
        patches.undo()
        receipt = kvscrub.forget(driver.llm, LEAVES)
        assert (receipt["files"], slots_with_data(), block_files(folder)) == (BLOCKS, {}, set())


def test_a_slot_that_is_being_written_to_a_file_is_not_zeroed(cpu_host, tmp_path):
    arguments = *options_for(cpu_host, "files", tmp_path), tmp_path
    cpu_host.run(forget_during_a_write, *arguments, environment=TORCH)


def reset_during_stores(model, options, folder):
    with driving_with_pools(model, options) as driver:
        answer, _ = ask(driver, STAYS)
        assert kvscrub.reset(driver.llm) == {"connectors_not_reset": []}
        # The connector has dropped these stores, but the worker still runs them.
        driver.memory.is_discarding = True
        settle(driver)
        assert (slots_with_data(), block_files(folder)) == ({}, set())
        assert ask(driver, STAYS) == (answer, 0)
        settle(driver)
        assert ask(driver, STAYS) == (answer, HIT)


@pytest.mark.hooks
def test_a_store_that_a_reset_interrupts_leaves_nothing(cpu_host, tmp_path):
    arguments = *options_for(cpu_host, "files", tmp_path), tmp_path
    cpu_host.run(reset_during_stores, *arguments, environment=TORCH)


def forget_an_earlier_runs_files(model, options, folder):
    with driving_with_pools(model, options) as driver:
        answer, _ = ask(driver, STAYS)
        settle(driver)
        files = block_files(folder)
        ask(driver, LEAVES)
        settle(driver)
    with driving_with_pools(model, options) as driver:
        receipt = kvscrub.forget(driver.llm, LEAVES)
        assert (receipt["files"], receipt["not_reached"]) == (BLOCKS, [])
        assert block_files(folder) == files
        assert ask(driver, STAYS) == (answer, HIT)
        # What came from a file is the tenant's too.
        assert kvscrub.forget(driver.llm, STAYS)["offloaded_blocks"] == BLOCKS
        assert (slots_with_data(), block_files(folder)) == ({}, set())

        # Another replica deletes the files, after a request here has found them.
        ask(driver, LEAVES)
        settle(driver)
        assert driver.llm.reset_prefix_cache(reset_connector=True)
        (tier,) = driver.scheduler.connector.connector_scheduler.manager.secondary_tiers
        submit_load, deleted = tier.submit_load, block_files(folder)
        tier.submit_load = lambda job: ([*map(os.remove, block_files(folder))], submit_load(job))
        assert (len(deleted), ask(driver, LEAVES)) == (BLOCKS, (answer, 0))


@pytest.mark.hooks
def test_a_later_run_forgets_the_files_and_a_request_survives_their_deletion(cpu_host, tmp_path):
    # Without this, some releases give each run other hashes.
    environment = TORCH | {"PYTHONHASHSEED": "0"}
    arguments = *options_for(cpu_host, "files", tmp_path), tmp_path
    cpu_host.run(forget_an_earlier_runs_files, *arguments, environment=environment)


def forget_and_reset_out_of_reach(model, options):
    """These workers keep the bytes where kvscrub does not look, as a vendor's would."""
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        with driving(model, options, watched=False) as driver:
            ask(driver, LEAVES)
            not_reached = kvscrub.forget(driver.llm, LEAVES)["not_reached"]
            try:
                return not_reached, kvscrub.reset(driver.llm)["connectors_not_reset"]
            except kvscrub.KVScrubError as error:
                return not_reached, str(error)


@pytest.mark.parametrize("strict", ["off", pytest.param("on", marks=pytest.mark.slow)])
def test_what_is_out_of_reach_is_named(cpu_host, tmp_path, strict):
    model, options = options_for(cpu_host, "files", tmp_path)
    extra = options["kv_transfer_config"]["kv_connector_extra_config"]
    extra["secondary_tiers"].append({"type": "example"})
    not_reached, not_reset = cpu_host.run(
        forget_and_reset_out_of_reach,
        model,
        options,
        environment=TORCH | {"KVSCRUB_STRICT": strict},
    )
    connector = f"the KV connector {OFFLOADING}"
    assert not_reached == [
        f"the bytes in the pool of {connector}, which can no longer be loaded",
        f"the unfilled parts of other tenants' copies in {connector}",
        f"the example tier of {connector}",
    ]
    if strict == "on":
        assert f"{connector} is not known to empty all of its store" in not_reset
    else:
        assert not_reset == [OFFLOADING]
