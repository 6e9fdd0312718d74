"""A state machine on vLLM's real engine and scheduler, over a pool that is always too small.

After each step every new block is zero, and every live or cached one is as its owner left it.
`--steps` makes the runs longer.
"""

import gc
from array import array
from dataclasses import replace

import psutil
import pytest

from kvscrub.adapters import layout, zeroer
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.runner import VllmRunnerAdapter
from kvscrub.plugin.engine import support
from kvscrub.plugin.engine.ledger import Ledger, Obstacle
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.machine import ENGINE, Machine, engine_for

MOST_GROWTH_BYTES = 16 << 20


def resident_bytes():
    gc.collect()
    return psutil.Process().memory_info().rss


def run_machine(model, options, steps, plant=None, wanted=()):
    """Returns what happened how often, and the memory's growth after the first fifth."""
    with pytest.MonkeyPatch.context() as patches:
        if plant:
            # The self-test would catch some of these faults before the machine could.
            patches.setattr(support, "require_self_test_passes", lambda engine: None)
            plant(patches)
        with driving(model, options, watched=False) as driver:
            machine = Machine(driver, seed=steps)
            machine.run_until(steps // 5)
            before = resident_bytes()
            machine.run_until(steps, wanted)
            return machine.counts, resident_bytes() - before


def slow(value, name):
    return pytest.param(value, id=name, marks=pytest.mark.slow)


@pytest.mark.hooks
@pytest.mark.parametrize("mode", ["allocate", "free"])
@pytest.mark.parametrize(
    "asynchronous", [slow(False, "in-step"), pytest.param(True, id="asynchronous")]
)
@pytest.mark.parametrize("speculates", [slow(False, "plain"), pytest.param(True, id="speculative")])
@pytest.mark.parametrize("name", ["mamba2_hybrid", "windowed"])
def test_no_stale_byte_arrives_and_no_live_one_goes(
    cpu_host, pytestconfig, name, speculates, asynchronous, mode
):
    wanted = {"requests", "aborts", "preemptions", "prefix_hits", "chunks", "resets", "lost_steps"}
    wanted |= {"accepted", "rejected"} if speculates else set()
    counts, growth = cpu_host.run(
        run_machine,
        *engine_for(cpu_host, name, speculates, asynchronous),
        pytestconfig.getoption("--steps"),
        wanted=wanted,
        environment={"KVSCRUB_MODE": mode, "KVSCRUB_BACKEND": "torch"},
    )
    print(dict(counts), f"host memory grew by {growth:,} bytes")
    assert wanted <= (+counts).keys()
    assert counts["new_blocks"] > 5 * ENGINE["num_gpu_blocks_override"]
    assert growth < MOST_GROWTH_BYTES


def test_the_same_with_the_triton_kernels(cpu_host):
    engine = engine_for(cpu_host, "mamba2_hybrid", speculates=True, asynchronous=True)
    # This back end searches a prefill's blocks, and some of the model's marks read as NaN.
    environment = {"KVSCRUB_MODE": "free", "KVSCRUB_ON_NAN": "off"}
    counts, _ = cpu_host.run(run_machine, *engine, 150, environment=environment)
    assert counts["new_blocks"] > 2 * ENGINE["num_gpu_blocks_override"]


def a_range_one_byte_short(patches):
    ranges_of = layout.ranges_of
    patches.setattr(
        layout, "ranges_of", lambda view: replace(r := ranges_of(view), lengths=r.lengths - 1)
    )


def a_dropped_group(patches):
    cache_views = VllmRunnerAdapter.cache_views
    patches.setattr(
        VllmRunnerAdapter,
        "cache_views",
        lambda runner: [group for group in cache_views(runner) if "mixer" in str(list(group))],
    )


def a_scrub_of_a_cached_block(patches):
    why_not_clear = Ledger.why_not_clear

    def ignore_hashes(*args):
        return None if (obstacle := why_not_clear(*args)) is Obstacle.CACHED else obstacle

    patches.setattr(Ledger, "why_not_clear", ignore_hashes)


def a_clear_one_step_late(patches):
    zero_block_ids, waiting = RunnerZeroer.zero_block_ids, [[]]

    def zero_the_last_ones(runner_zeroer, block_ids):
        waiting.append(block_ids)
        zero_block_ids(runner_zeroer, waiting.pop(0))

    patches.setattr(RunnerZeroer, "zero_block_ids", zero_the_last_ones)


def a_stale_id_buffer(patches):
    buffer = array("I")

    def overwrite_the_start(block_ids, num_blocks):
        buffer[: len(block_ids)] = array("I", block_ids)
        return buffer[:]

    patches.setattr(zeroer, "pack_block_ids", overwrite_the_start)


@pytest.mark.parametrize(
    ("plant", "mode", "error"),
    [
        (a_range_one_byte_short, "allocate", "StaleByteError"),
        (a_dropped_group, "allocate", "StaleByteError"),
        (a_scrub_of_a_cached_block, "free", "LiveByteError"),
        (a_clear_one_step_late, "allocate", "LiveByteError"),
        (a_stale_id_buffer, "allocate", "LiveByteError"),
        (None, "off", "StaleByteError"),
    ],
)
def test_it_catches_a_planted_fault(cpu_host, plant, mode, error):
    environment = {"KVSCRUB_MODE": mode, "KVSCRUB_BACKEND": "torch"}
    engine = engine_for(cpu_host, "mamba2_hybrid")
    with pytest.raises(HostError, match=rf"{error}: .*\n$"):
        cpu_host.run(run_machine, *engine, 500, plant, environment=environment)
