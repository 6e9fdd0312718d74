"""A state machine on vLLM's real engine and scheduler, over a pool that is always too small.

After each step every new block is zero, and every live or cached one is as its owner left it.
`--steps` makes the runs longer.
"""

import gc
import random
from array import array
from dataclasses import replace

import psutil
import pytest

import kvscrub
from kvscrub.adapters import layout, zeroer
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.runner import VllmRunnerAdapter
from kvscrub.plugin.engine import free_mode
from kvscrub.plugin.workarounds import draft_groups
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.marking_model import MarkingModel, StaleByteError
from tests.engines.releases import ALIGNED_STATE, RELEASE

ENGINE = {
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "max_model_len": 160,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 6,
    "num_gpu_blocks_override": 24,
}
STOP_TOKEN = 10
MOST_GROWTH_BYTES = 16 << 20


class Machine:
    def __init__(self, driver, seed):
        self._driver, self._random = driver, random.Random(seed)
        self._front_end = driver.llm.llm_engine
        self._is_freeing = driver.status["mode"] == "free"
        self._open, self._texts = {}, [[]]
        self.model = MarkingModel(driver, self._random)
        self.counts = self.model.counts

    def run_until(self, steps):
        moves = {
            self._step: 700,
            self._arrive: 150,
            self._abort: 20,
            self._drain: 3,
            self._evict: 10,
            self._drop_hashes: 3,
            self._reset: 5,
        }
        while self.counts["steps"] < steps:
            (move,) = self._random.choices(list(moves), list(moves.values()))
            move()
            self.model.check_live_blocks()
            if self._is_freeing and not self._driver.scheduler.has_unfinished_requests():
                self._check_nothing_remains()

    def _step(self):
        for output in self._front_end.step() if self._open else ():
            if output.finished:
                text = self._open.pop(output.request_id) + list(output.outputs[0].token_ids)
                self._texts = [*self._texts[-3:], text[:100]]

    def _arrive(self):
        """Most prompts go on from some part of a recent conversation."""
        if len(self._open) < 8:
            text = self._random.choice(self._texts)
            prompt = text[: self._random.choice([0, len(text), self._random.randint(0, len(text))])]
            prompt += self._random.choices(range(30, 999), k=self._random.choice([1, 2, 9, 30]))
            self.counts["requests"] += 1
            name = str(self.counts["requests"])
            self._open[name] = prompt
            self._driver.add(name, prompt, self._random.randint(1, 28), stop_token_ids=[STOP_TOKEN])

    def _abort(self):
        if self._open:
            name = self._random.choice(list(self._open))
            self._driver.abort(name)
            del self._open[name]
            self.counts["aborts"] += 1

    def _drain(self):
        while self._open:
            self._step()

    def _evict(self):
        """As vLLM does when a connector's load has failed."""
        if cached := sorted(self._driver.cached):
            self._driver.scheduler.kv_cache_manager.evict_blocks({self._random.choice(cached)})

    def _drop_hashes(self):
        self._driver.llm.reset_prefix_cache()

    def _reset(self):
        kvscrub.reset(self._driver.llm)
        self.counts["resets"] += 1
        if left := self.model.dirty_blocks():
            raise StaleByteError(f"a reset left data in blocks {sorted(left)}")

    def _check_nothing_remains(self):
        if left := self.model.dirty_blocks() - self._driver.cached - self._driver.held:
            raise StaleByteError(f"an idle engine keeps data in free blocks {sorted(left)}")


def resident_bytes():
    gc.collect()
    return psutil.Process().memory_info().rss


def run_machine(model, options, steps, plant=None, wanted=()):
    """Returns what happened how often, and the memory's growth after the first fifth."""
    with pytest.MonkeyPatch.context() as patches:
        # Gives the drafter a prefix of its own, as MTP has. Else old releases overstate hits.
        patches.setattr(draft_groups, "_prefix", lambda layer: layer.startswith("model.layers.2."))
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            machine = Machine(driver, seed=steps)
            machine.run_until(steps // 5)
            before = resident_bytes()
            machine.run_until(steps)
            # With some releases' block sizes, a short run can end before each has happened.
            while not all(map(machine.counts.get, wanted)) and machine.counts["steps"] < 5 * steps:
                machine.run_until(machine.counts["steps"] + 1)
            return machine.counts, resident_bytes() - before


def slow(value, name):
    return pytest.param(value, id=name, marks=pytest.mark.slow)


def engine_for(host, name, speculates=False, asynchronous=False):
    options = host.engine_defaults | ENGINE | {"async_scheduling": asynchronous}
    if name == "mamba2_hybrid":
        options |= ALIGNED_STATE | ({"prefix_match_unit": 8} if RELEASE >= (0, 26) else {})
        options["num_gpu_blocks_override"] = 16
    if speculates:
        drafter = host.model("narrow_eagle")
        options["num_gpu_blocks_override"] += 8
        options["speculative_config"] = {
            "method": "eagle",
            "model": drafter,
            "num_speculative_tokens": 2,
        }
    return host.model(name), options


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
    wanted = {"requests", "aborts", "preemptions", "prefix_hits", "chunks", "resets"}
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
    counts, _ = cpu_host.run(run_machine, *engine, 150, environment={"KVSCRUB_MODE": "free"})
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
    patches.setattr(
        free_mode, "is_free_and_uncached", lambda block: block.ref_cnt == 0 and block.block_id
    )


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
