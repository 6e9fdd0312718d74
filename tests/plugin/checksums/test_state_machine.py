"""The state machine with every feature on, with and without finite damage.

Besides its other rules: no request finishes with a token from wrong bytes, and a sound engine finds
no corrupt block. `--steps` makes the runs longer.
"""

import pytest

from kvscrub.plugin.engine.checksums.finishes import Finishes
from tests.engines import connector_machine, corruption_machine
from tests.engines.corruption import VERIFY
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.machine import Machine, engine_for
from tests.engines.marking_model import MarkingModel
from tests.engines.nan_machine import with_nans
from tests.engines.nans import RECOVER
from tests.engines.releases import RUNNERS, skip_unless_served
from tests.engines.tenant_machine import RETENTION, with_tenants

SETTINGS = RECOVER | VERIFY | {"KVSCRUB_BACKEND": "torch", "KVSCRUB_SCRUB_PERIOD": "20s"}


def with_everything(*classes):
    return corruption_machine.with_corruption(*with_nans(*with_tenants(*classes)))


def run_machine(model, options, steps, extend, plant=None):
    with pytest.MonkeyPatch.context() as patches:
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            machine_class, model_class = extend(Machine, MarkingModel)
            machine = machine_class(driver, steps, model_class)
            machine.run_until(steps, corruption_machine.WANTED if extend is with_everything else ())
            machine._drain()
            return machine.counts, driver.held, driver.status


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "speculates", "asynchronous", "settings"),
    [
        ("mamba2_hybrid", True, True, {}),
        slow("windowed", True, True, RETENTION),
        slow("dense", False, False, {}),
    ],
)
def test_no_request_finishes_with_a_wrong_token(
    cpu_host, pytestconfig, name, speculates, asynchronous, settings
):
    engine = engine_for(cpu_host, name, speculates, asynchronous)
    steps, environment = pytestconfig.getoption("--steps"), SETTINGS | settings
    counts, held, status = cpu_host.run(
        run_machine, *engine, steps, with_everything, environment=environment
    )
    print(dict(counts), status["verified_blocks"], status["corrupt_blocks"])
    assert (+counts).keys() >= corruption_machine.WANTED
    assert held == set()


@pytest.mark.parametrize(
    ("connector", "name"), [("offloading", "dense"), slow("simple", "windowed")]
)
def test_the_same_with_a_damaged_store(cpu_host, pytestconfig, connector, name):
    choices = {"mode": "allocate", "runner": RUNNERS[0], "settings": SETTINGS}
    steps = pytestconfig.getoption("--steps")
    counts, status = connector_machine.run(
        cpu_host, name, connector, steps, **choices, extend=with_everything
    )
    print(dict(counts), status["verified_blocks"], status["corrupt_blocks"])
    assert (+counts).keys() >= {"corrupted", "corrupted_in_store", "loads"}


@pytest.mark.parametrize(
    ("name", "connector"),
    [
        ("mamba2_hybrid", None),
        ("mamba2_hybrid", "offloading"),
        slow("windowed", "simple"),
    ],
)
def test_a_sound_engine_finds_nothing(cpu_host, pytestconfig, name, connector):
    steps, settings = pytestconfig.getoption("--steps"), SETTINGS | {"KVSCRUB_MODE": "free"}
    if connector:
        skip_unless_served(name, RUNNERS[0])
        choices = {"mode": "allocate", "runner": RUNNERS[0], "settings": settings}
        _, status = connector_machine.run(
            cpu_host, name, connector, steps, **choices, extend=with_tenants
        )
    else:
        engine = engine_for(cpu_host, name, speculates=True, asynchronous=True)
        *_, status = cpu_host.run(run_machine, *engine, steps, with_tenants, environment=settings)
    print(status["verified_blocks"], status["unverified_loads"])
    assert not any(status["corrupt_blocks"].values()), cpu_host.last_log[-3000:]
    assert status["verified_blocks"]["hit"]
    assert status["verified_blocks"]["finish"]


def last_outputs_not_held(patches):
    patches.setattr(Finishes, "hold", lambda *args, **kwargs: None)


@pytest.mark.slow
def test_it_catches_a_planted_fault(cpu_host):
    arguments = *engine_for(cpu_host, "dense", asynchronous=True), 5000, with_everything
    with pytest.raises(HostError, match=r"WrongAnswerError: a request finished with.*\n$"):
        cpu_host.run(run_machine, *arguments, last_outputs_not_held, environment=SETTINGS)
