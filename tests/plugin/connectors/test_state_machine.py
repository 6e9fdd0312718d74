"""No clear erases a pending store or a loaded block, in the state machine beside a connector."""

from contextlib import nullcontext

import pytest

from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.worker.connector import TransferOrder
from tests.engines.connector_machine import WANTED, no_flush_for_freed_blocks, run
from tests.engines.host import HostError
from tests.engines.releases import RELEASE, RUNNERS, needs_0_36, skip_unless_served


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("connector", "name", "mode", "asynchronous"),
    [
        ("offloading", "mamba2_hybrid", "free", True),
        ("simple", "windowed", "free", True),
        ("multi", "dense", "allocate", False),
        ("unordered", "dense", "allocate", True),
        pytest.param("on_preemption", "dense", "free", True, marks=needs_0_36),
        slow("offloading", "windowed", "free", False),
        slow("offloading", "mla", "allocate", True),
        slow("simple", "mamba2_hybrid", "allocate", False),
        slow("simple", "mla", "free", True),
        slow("subclass", "mamba2_hybrid", "allocate", True),
    ],
)
def test_no_store_reads_a_cleared_page_and_no_clear_lands_on_a_loaded_one(
    cpu_host, pytestconfig, connector, name, mode, asynchronous, runner
):
    skip_unless_served(name, runner)
    steps = pytestconfig.getoption("--steps")
    counts, status = run(
        cpu_host, name, connector, steps, mode=mode, runner=runner, asynchronous=asynchronous
    )
    print(dict(counts))
    assert (+counts).keys() >= WANTED
    assert status["protected"] == (connector not in ("unordered", "subclass"))
    assert bool(status["cleared_by_cause"]["free"]["blocks"]) == (mode == "free")


def a_missing_fence(patches):
    patches.setattr(TransferOrder, "flush_stores", lambda order, step: nullcontext())


def a_missing_wait(patches):
    patches.setattr(TransferOrder, "make_loads_wait", lambda order: None)


def no_clear_skipped(patches):
    patches.setattr(TransferRules, "skip_unsafe_clears", lambda rules, step: None)


@pytest.mark.parametrize(
    ("plant", "connector", "name", "mode", "error"),
    [
        pytest.param(
            *(a_missing_fence, "offloading", "dense", "allocate", "a store read a page"),
            marks=pytest.mark.skipif(RELEASE >= (0, 36), reason="this runner has the safe order"),
        ),
        (a_missing_wait, "offloading", "dense", "allocate", "blocks .* lost what was written"),
        (no_clear_skipped, "unordered", "dense", "allocate", "blocks .* lost what was written"),
        (no_flush_for_freed_blocks, "offloading", "windowed", "free", "a store read a page"),
    ],
)
def test_it_catches_a_planted_fault(cpu_host, plant, connector, name, mode, error):
    with pytest.raises(HostError, match=rf"LiveByteError: {error}.*\n$"):
        run(cpu_host, name, connector, 2000, mode=mode, plant=plant)
