"""The state machine with NaNs in random blocks, prompts and logits.

Besides its other rules: no client gets a token from or after a NaN, a request fails only if its
NaN came back, and in the end no block is held. `--steps` makes the runs longer.
"""

import pytest

from kvscrub.plugin.engine import scrubber
from kvscrub.plugin.engine.recovery import restarts
from tests.engines import connector_machine, nan_machine
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.machine import Machine, engine_for
from tests.engines.marking_model import MarkingModel
from tests.engines.nans import RECOVER
from tests.engines.releases import RUNNERS, skip_unless_served

SETTINGS = RECOVER | {"KVSCRUB_BACKEND": "torch"}


def run_machine(model, options, steps, plant=None):
    with pytest.MonkeyPatch.context() as patches:
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            machine_class, model_class = nan_machine.with_nans(Machine, MarkingModel)
            machine = machine_class(driver, steps, model_class)
            machine.run_until(steps, nan_machine.WANTED)
            machine._drain()
            return machine.counts, driver.held, driver.status


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.hooks
@pytest.mark.parametrize(
    ("name", "speculates", "asynchronous", "mode"),
    [
        ("mamba2_hybrid", True, True, "allocate"),
        slow("windowed", True, True, "free"),
        slow("windowed", False, False, "allocate"),
    ],
)
def test_no_wrong_token_arrives_and_no_block_leaks(
    cpu_host, pytestconfig, name, speculates, asynchronous, mode
):
    engine, steps = (
        engine_for(cpu_host, name, speculates, asynchronous),
        pytestconfig.getoption("--steps"),
    )
    counts, held, status = cpu_host.run(
        run_machine, *engine, steps, environment=SETTINGS | {"KVSCRUB_MODE": mode}
    )
    print(dict(counts), status["nan_requests"])
    assert (+counts).keys() >= nan_machine.WANTED
    assert held == set()
    assert status["nan_requests"]["failed"] >= counts["failed"]
    assert status["nan_requests"]["recovered"]


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("connector", "name", "asynchronous"),
    [
        ("offloading", "dense", True),
        slow("simple", "windowed", True),
        slow("offloading", "mamba2_hybrid", False),
        slow("unordered", "dense", True),
    ],
)
def test_the_same_beside_a_connector(cpu_host, pytestconfig, connector, name, asynchronous, runner):
    skip_unless_served(name, runner)
    choices = {
        "mode": "allocate",
        "runner": runner,
        "asynchronous": asynchronous,
        "extend": nan_machine.with_nans,
        "settings": RECOVER,
    }
    steps = pytestconfig.getoption("--steps")
    counts, _ = connector_machine.run(cpu_host, name, connector, steps, **choices)
    print(dict(counts))
    assert (+counts).keys() >= nan_machine.WANTED | {"loads", "stores"}


def later_outputs_delivered(patches):
    patches.setattr(scrubber, "drop_outputs", lambda output, request_ids: None)


def no_second_attempt(patches):
    patches.setattr(restarts, "MOST_RECOMPUTATIONS", 0)


@pytest.mark.parametrize(
    ("plant", "error"),
    [(later_outputs_delivered, "a client got a token"), (no_second_attempt, "a request failed")],
)
def test_it_catches_a_planted_fault(cpu_host, plant, error):
    engine = engine_for(cpu_host, "windowed", asynchronous=True)
    with pytest.raises(HostError, match=rf"WrongAnswerError: {error}.*\n$"):
        cpu_host.run(run_machine, *engine, 2000, plant, environment=SETTINGS)
