"""Loads that fail or are cut short, and blocks that change hands while a transfer runs."""

from contextlib import contextmanager

import pytest
import torch

from kvscrub.integration.connectors import Stores, Transfers
from kvscrub.plugin.compat.connector_table import KNOWN_CONNECTORS
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.offloading import THIRD_PARTY, connector_config
from tests.engines.releases import RUNNERS, selecting
from tests.plugin.checksums.test_loads import BY_DEFAULT

pytestmark = pytest.mark.parametrize("runner", RUNNERS)

PROMPT = scenarios.random_prompt(1, 37)
"""Two full blocks, which the connector can load, and a part of a third."""
OTHERS = [scenarios.random_prompt(seed, 15 + seed % 2) for seed in range(2, 6)]
VOUCHED = {"KVSCRUB_ORDERED_CONNECTORS": f"{THIRD_PARTY}.LoadsInStep,{THIRD_PARTY}.UnlistsItsLoads"}
LONG_PROMPT = scenarios.random_prompt(7, 100)
FULL_POOL = {
    "scheduling_policy": "priority",
    "num_gpu_blocks_override": 9,
    "max_model_len": 112,
    "long_prefill_token_threshold": 32,
}


@pytest.fixture
def run(cpu_host, runner):
    def run(function, connector, *args, mode="allocate", settings=None, **options):
        transfer = connector_config(connector, THIRD_PARTY)
        transfer["kv_load_failure_policy"] = "recompute"
        options = cpu_host.engine_defaults | {"enable_prefix_caching": False} | options
        arguments = cpu_host.model("dense"), options | {"kv_transfer_config": transfer}, *args
        environment = VOUCHED | selecting(runner) | {"KVSCRUB_MODE": mode} | (settings or {})
        return cpu_host.run(function, *arguments, environment=environment)

    return run


@contextmanager
def engine_that_has_stored(model, options):
    """The connector has `PROMPT`'s blocks, and the whole cache is poisoned."""
    from tests.engines.third_party import NeverFlushes, Shared

    shared = Shared()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", shared, raising=False)
        with driving(model, options, watched=False) as driver:
            driver.ask(PROMPT)
            for _, store in shared.stores:
                store.synchronize()
            driver.checker.poison()
            yield driver, shared


def poisoned_places(driver, name):
    """The places, in a request's block table, of the blocks with poison in them."""
    table = driver.blocks_of(name, driver.checker.report.layers[0])
    return {table.index(block) for _, block in driver.poisoned if block in table}


def load_in_each_way(model, options, ways):
    """For each way, the poisoned places when the request first runs, and its answer."""
    seen = []
    with engine_that_has_stored(model, options) as (driver, shared):
        for name, way in enumerate(ways):
            shared.is_async, shared.blocks_filled, shared.reports_failures = way
            shared.stores.clear()
            driver.checker.poison()
            driver.start(str(name), PROMPT, scenarios.ANSWER_TOKENS)
            poison = poisoned_places(driver, str(name))
            driver.finish()
            seen.append((poison, driver.tokens(str(name))))
    return seen


# Whether a load is asynchronous, how many of its two blocks it fills, and whether it says so.
WHOLE, WHOLE_IN_STEP = (True, None, True), (False, None, True)
HALF_FAILS, HALF_IN_SILENCE = (True, 1, True), (True, 1, False)


def test_what_an_ordered_load_does_not_fill_is_zero(cpu_host, run):
    ways = [WHOLE, WHOLE_IN_STEP, HALF_FAILS, HALF_IN_SILENCE]
    seen = run(load_in_each_way, "LoadsInStep", ways, settings=BY_DEFAULT)
    assert cpu_host.last_log.count("kvscrub: corrupt block") == 1
    (right,) = cpu_host.transformers_answers("dense", [PROMPT])
    assert seen == [(set(), right)] * len(ways)


def test_an_unordered_load_arrives_intact_and_the_requests_other_blocks_are_zero(cpu_host, run):
    seen = run(load_in_each_way, "LoadsAtOnce", [WHOLE, WHOLE_IN_STEP, HALF_FAILS])
    (right,) = cpu_host.transformers_answers("dense", [PROMPT])
    assert seen == [(set(), right)] * 3


def start_half_a_load(model, options):
    with engine_that_has_stored(model, options) as (driver, shared):
        shared.is_async, shared.blocks_filled, shared.reports_failures = HALF_IN_SILENCE
        driver.add("half", PROMPT)
        driver.step()
        return poisoned_places(driver, "half"), driver.status["protected"]


def test_what_an_unordered_load_leaves_in_silence_stays_stale_and_status_admits_it(run):
    assert run(start_half_a_load, "LoadsAtOnce") == ({1}, False)


def test_an_ordered_loads_blocks_are_cleared_even_if_the_connector_unlists_them(run):
    assert run(start_half_a_load, "UnlistsItsLoads") == (set(), True)


def fail_then_compute(model, options):
    with engine_that_has_stored(model, options) as (driver, shared):
        shared.blocks_filled = 0
        driver.add("fails", PROMPT)
        driver.step()
        # Else it would find the same hit again, and fail for ever.
        shared.memory = type(shared.memory)()
        driver.step_until(lambda: driver.tokens("fails"))
        poison = poisoned_places(driver, "fails")
        driver.finish()
        return poison, driver.tokens("fails")


@pytest.mark.parametrize("connector", ["LoadsInStep", "LoadsAtOnce"])
def test_a_load_that_fails_wholly(cpu_host, run, connector):
    (right,) = cpu_host.transformers_answers("dense", [PROMPT])
    assert run(fail_then_compute, connector) == (set(), right)


def abort_during_a_load(model, options):
    with engine_that_has_stored(model, options) as (driver, shared):
        shared.is_stalled = True
        driver.add("aborted", PROMPT)
        driver.step()
        loading = sorted(driver.held)

        def loaded_bytes():
            return torch.cat([blocks[loading] for _, blocks in driver.checker.snapshot()])

        before = loaded_bytes()
        driver.abort("aborted")
        driver.ask(OTHERS[0])
        assert len(loading) == 2
        assert before.any()
        assert loaded_bytes().equal(before)

        shared.is_stalled = False
        driver.step_until(lambda: not driver.held)
        return driver.ask(OTHERS[1]), driver.status


@pytest.mark.parametrize("connector", ["LoadsInStep", "LoadsAtOnce"])
def test_an_aborted_loads_blocks_are_left_until_it_ends(run, connector):
    _, status = run(abort_during_a_load, connector, mode="free")
    assert status["cleared_by_cause"]["free"]["blocks"] == 0
    assert "freed blocks wait until they are reused" in status["details"]["free_mode"]
    assert connector in status["details"]["free_mode"]
    assert status["settings"]["mode"] == "allocate"


def fill_the_pool(driver):
    """In the next step, a chunked prefill receives the last two blocks and is then preempted."""
    # vLLM 0.35 does not cut a prompt into chunks when it is the only request.
    driver.add("bystander", OTHERS[0][:4], 8, priority=0)
    driver.add("victim", LONG_PROMPT, priority=9)
    driver.step()
    driver.add("winner", OTHERS[1], 4, priority=0)
    driver.step()
    assert driver.pool.get_num_free_blocks() == 2


def preempt_with_a_full_pool(model, options):
    """Returns the one block that the step's winner receives, and the step's list."""
    with engine_that_has_stored(model, options) as (driver, _):
        fill_the_pool(driver)
        step = driver.scheduler.schedule()
        assert [name.partition("-")[0] for name in step.preempted_req_ids] == ["victim"]
        ((reused,),) = next(filter(None, step.scheduled_cached_reqs.new_block_ids))
        return reused, step.new_block_ids_to_zero


@pytest.mark.hooks
def test_a_block_given_out_and_taken_back_in_one_step_is_not_cleared(run):
    reused, listed = run(preempt_with_a_full_pool, "LoadsInStep", **FULL_POOL)
    assert listed == [reused]


def preempt_beside_a_pushed_load(model, options):
    """The connector gets the row of a consumer whose peer writes into its blocks."""
    with pytest.MonkeyPatch.context() as patches:
        row = Transfers(stores=Stores.HOLD_BLOCKS)
        patches.setitem(KNOWN_CONNECTORS, f"{THIRD_PARTY}.LoadsAtOnce", row)
        return preempt_with_a_full_pool(model, options)


def test_nor_is_it_cleared_where_only_the_loads_are_unordered(run):
    reused, listed = run(preempt_beside_a_pushed_load, "LoadsAtOnce", **FULL_POOL)
    assert listed == [reused]


def preempt_and_finish(model, options):
    with engine_that_has_stored(model, options) as (driver, _):
        fill_the_pool(driver)
        driver.finish()
        return driver.tokens("victim")


@pytest.mark.hooks
def test_a_block_that_was_taken_back_uncleared_gives_no_prefix_hit(cpu_host, run):
    answer = run(preempt_and_finish, "LoadsInStep", enable_prefix_caching=True, **FULL_POOL)
    assert [answer] == cpu_host.transformers_answers("dense", [LONG_PROMPT])


def test_a_preempted_requests_blocks_are_spared_if_nothing_flushes_their_stores(run):
    _, listed = run(preempt_with_a_full_pool, "NeverFlushes", **FULL_POOL)
    assert not listed


def release_early_then_reuse(model, options):
    """Returns the lists of the steps that give one early-released block to its next two owners."""
    with engine_that_has_stored(model, options) as (driver, _):
        pool = driver.pool
        released, *_ = pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks([released])
        driver.scheduler.schedule()
        lists = []
        for name in ("first", "second"):
            driver.add(name, OTHERS[0][:4])
            lists.append(driver.scheduler.schedule().new_block_ids_to_zero)
            driver.abort(name)
        return released.block_id, lists


def test_an_early_release_is_spared_for_its_next_owner_and_no_later_one(run):
    block_id, lists = run(release_early_then_reuse, "NeverFlushes")
    assert lists == [None, [block_id]]
