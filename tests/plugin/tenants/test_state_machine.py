"""The state machine with tenants, forgetting and a clock.

Besides its other rules: after a forget, no mark of that tenant is anywhere in the cache, and no
other tenant's has changed. A cached block expires neither early nor late.
"""

import pytest

from kvscrub.plugin.engine import forget
from kvscrub.plugin.engine.ledger import Ledger
from tests.engines import connector_machine
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.machine import Machine, engine_for
from tests.engines.marking_model import MarkingModel
from tests.engines.releases import RUNNERS, skip_unless_served
from tests.engines.tenant_machine import RETENTION, WANTED, with_tenants

TORCH = {"KVSCRUB_BACKEND": "torch"}


def run_machine(model, options, steps, plant=None):
    with pytest.MonkeyPatch.context() as patches:
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            machine_class, model_class = with_tenants(Machine, MarkingModel)
            machine = machine_class(driver, steps, model_class)
            # A forget waits for a step only if one is in flight.
            lost = "lost_in_forget" if options["async_scheduling"] else "lost_steps"
            machine.run_until(steps, {"prefix_hits", lost})
            machine._drain()
            assert machine.counts[lost]
            return machine.counts, driver.status


def check_counts(counts, status, settings):
    print(dict(counts), status["cleared_by_cause"])
    assert (+counts).keys() >= WANTED
    assert status["cleared_by_cause"]["forget"]["blocks"]
    expired = counts["expired"], status["cleared_by_cause"]["retention"]["blocks"]
    assert list(map(bool, expired)) == [settings == RETENTION] * 2


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.hooks
@pytest.mark.parametrize(
    ("name", "speculates", "asynchronous", "settings"),
    [
        ("mamba2_hybrid", True, True, {}),
        ("windowed", False, True, RETENTION),
        slow("mamba2_hybrid", False, False, RETENTION),
    ],
)
def test_a_tenants_marks_go_and_no_other_does(
    cpu_host, pytestconfig, name, speculates, asynchronous, settings
):
    engine = engine_for(cpu_host, name, speculates, asynchronous)
    steps = pytestconfig.getoption("--steps")
    check_counts(*cpu_host.run(run_machine, *engine, steps, environment=TORCH | settings), settings)


@pytest.mark.hooks
@pytest.mark.parametrize(
    ("connector", "name", "asynchronous", "settings"),
    [
        ("offloading", "dense", False, {}),
        ("simple", "windowed", True, RETENTION),
        slow("offloading", "mamba2_hybrid", True, RETENTION),
    ],
)
def test_the_same_beside_a_connector(
    cpu_host, pytestconfig, connector, name, asynchronous, settings
):
    skip_unless_served(name, RUNNERS[0])
    choices = {"mode": "allocate", "runner": RUNNERS[0], "asynchronous": asynchronous}
    steps = pytestconfig.getoption("--steps")
    counts, status = connector_machine.run(
        cpu_host, name, connector, steps, **choices, extend=with_tenants, settings=settings
    )
    check_counts(counts, status, settings)
    assert (+counts).keys() >= {"loads", "stores"}


def only_hashed_blocks(patches):
    clear = forget.Forgetter._clear

    def clear_the_hashed(forgetter, call, block_ids):
        return clear(
            forgetter, call, [i for i in block_ids if forgetter._ledger.pool.blocks[i].block_hash]
        )

    patches.setattr(forget.Forgetter, "_clear", clear_the_hashed)


def a_tenant_kept_after_reuse(patches):
    note_allocated = Ledger.note_allocated

    def keep_some_tenants(ledger, blocks, owner):
        before = {block.block_id: ledger._tenants[block.block_id] for block in blocks}
        note_allocated(ledger, blocks, owner)
        for block_id, tenant in before.items():
            if block_id % 2 and not ledger._tenants[block_id]:
                ledger._tenants[block_id] = tenant

    patches.setattr(Ledger, "note_allocated", keep_some_tenants)


def a_hit_that_keeps_the_age(patches):
    patches.setattr(Ledger, "note_hit", lambda ledger, blocks: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "error"),
    [
        (only_hashed_blocks, "StaleByteError: a forget left"),
        (a_tenant_kept_after_reuse, "LiveByteError: a forget changed"),
        (a_hit_that_keeps_the_age, "AssertionError"),
    ],
)
def test_it_catches_a_planted_fault(cpu_host, plant, error):
    with pytest.raises(HostError, match=rf"{error}.*\n$"):
        cpu_host.run(run_machine, *engine_for(cpu_host, "dense"), 2000, plant, environment=TORCH)


@pytest.mark.slow
def test_it_catches_a_forget_that_does_not_wait_for_stores(cpu_host):
    choices = {"mode": "allocate", "runner": RUNNERS[0], "extend": with_tenants}
    plant = connector_machine.no_flush_for_freed_blocks
    with pytest.raises(HostError, match=r"LiveByteError: a store read a page.*\n$"):
        connector_machine.run(cpu_host, "dense", "offloading", 2000, **choices, plant=plant)
