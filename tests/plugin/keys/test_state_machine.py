"""The state machine with updates. Besides its other rules, no newer request reads an older mark."""

import pytest

from kvscrub.plugin.engine.keys.requests import RequestKeys
from tests.engines import connector_machine
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.machine import Machine, engine_for
from tests.engines.marking_model import MarkingModel
from tests.engines.releases import RUNNERS
from tests.engines.update_machine import WANTED, with_updates
from tests.engines.weights import KEEP

TORCH = {"KVSCRUB_BACKEND": "torch"}


def run_machine(model, options, steps, plant=None):
    with pytest.MonkeyPatch.context() as patches:
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            machine_class, model_class = with_updates(Machine, MarkingModel)
            machine = machine_class(driver, steps, model_class)
            machine.run_until(steps)
            return machine.counts


@pytest.mark.parametrize(
    ("name", "speculates", "asynchronous"),
    [
        pytest.param("windowed", False, True, marks=pytest.mark.hooks),
        pytest.param("mamba2_hybrid", True, False, marks=pytest.mark.long),
    ],
)
def test_no_request_begins_with_other_weights_marks(
    cpu_host, pytestconfig, name, speculates, asynchronous
):
    engine = engine_for(cpu_host, name, speculates, asynchronous)
    counts = cpu_host.run(
        run_machine, *engine, pytestconfig.getoption("--steps"), environment=TORCH
    )
    assert (+counts).keys() >= WANTED


@pytest.mark.parametrize(
    "connector",
    [
        pytest.param("offloading", marks=pytest.mark.hooks),
        pytest.param("simple", marks=pytest.mark.long),
    ],
)
def test_the_same_with_a_connector(cpu_host, pytestconfig, connector):
    choices = {"mode": "allocate", "runner": RUNNERS[0], "extend": with_updates}
    steps = pytestconfig.getoption("--steps")
    counts, _ = connector_machine.run(cpu_host, "dense", connector, steps, **choices)
    assert (+counts).keys() >= WANTED | {"loads", "stores"}


def run_machine_with_events(model, options, steps):
    from vllm.config import KVEventsConfig

    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    return run_machine(model, options | {"kv_events_config": events}, steps)


@pytest.mark.long
def test_the_same_when_an_update_evicts_for_routers_in_free_mode(cpu_host, pytestconfig):
    arguments = *engine_for(cpu_host, "dense", asynchronous=True), pytestconfig.getoption("--steps")
    environment = TORCH | {"KVSCRUB_MODE": "free"}
    counts = cpu_host.run(run_machine_with_events, *arguments, environment=environment)
    assert (+counts).keys() >= WANTED


def running_requests_keep_their_key(patches):
    update_key = RequestKeys._update_key

    def update_only_waiting(keys, request, is_anything_new):
        if not keys._has_begun(request):
            update_key(keys, request, is_anything_new)

    patches.setattr(RequestKeys, "_update_key", update_only_waiting)


@pytest.mark.long
@pytest.mark.parametrize(
    ("plant", "settings"), [(None, KEEP), (running_requests_keep_their_key, {})]
)
def test_it_catches_stock_vllm_and_a_planted_fault(cpu_host, plant, settings):
    arguments = *engine_for(cpu_host, "dense"), 5000, plant
    with pytest.raises(HostError, match=r"StaleByteError: a request of version.*\n$"):
        cpu_host.run(run_machine, *arguments, environment=TORCH | settings)
