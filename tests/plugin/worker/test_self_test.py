"""The self-test at start-up: it changes nothing, and a back end that is wrong does not pass it."""

import re

import pytest
import torch

import kvscrub
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.releases import RUNNERS, selecting, skip_unless_served

HYBRID = "doubled_mamba2_hybrid"
LAST = 11
WRONG_IDS = {
    f"block {LAST} of .* was not zero": lambda ids: ids if len(ids) > 32 else [],
    f"block {LAST - 2} of .* was not zero": lambda ids: ids if len(ids) <= 32 else [],
    f"neighbours changed block {LAST - 3} ": lambda ids: [ids[0], ids[0] - 1],
    "it raised ZeroDivisionError": lambda ids: 1 / 0,
}


def clear_wrong_ids(patches, change):
    zero = KVBlockZeroer.zero_block_ids
    patches.setattr(KVBlockZeroer, "zero_block_ids", lambda self, ids: zero(self, change(ids)))


def repeat_the_self_test(model, options, long_list_length):
    with driving(model, options) as engine, torch.inference_mode():
        RunnerZeroer.long_list_length = long_list_length
        kvscrub.reset(engine.llm)
        assert call_workers(engine.llm, worker_calls.self_test) == [None]
        assert engine.dirty == set()

        for _, blocks in engine.checker.blocks():
            blocks.random_(256)
        before = engine.bytes
        assert call_workers(engine.llm, worker_calls.self_test) == [None]
        assert engine.bytes == before

        for expected, change in WRONG_IDS.items():
            with pytest.MonkeyPatch.context() as patches:
                clear_wrong_ids(patches, change)
                (fault,) = call_workers(engine.llm, worker_calls.self_test)
            assert re.search(expected, fault)
            assert engine.bytes == before
        assert engine.cleared("allocate") == 0


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
def test_it_finds_each_wrong_clear_and_leaves_the_cache_as_it_was(host, runner):
    skip_unless_served(HYBRID, runner)
    arguments = host.model(HYBRID), host.engine_defaults, RunnerZeroer.long_list_length
    host.run(repeat_the_self_test, *arguments, environment=selecting(runner))
    assert "kvscrub passed its self-test" in host.last_log


def start_with_a_zeroer_that_misses_a_layer(model, options):
    from kvscrub.plugin.compat import runner

    def create_without_last_layer(groups, *arguments):
        return kvscrub.create_zeroer([list(group.values())[:-1] for group in groups], *arguments)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(runner, "create_zeroer", create_without_last_layer)
        with scenarios.engine(model, options):
            pass


def test_a_failure_stops_start_up(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    with pytest.raises(HostError, match=r"self-test failed on rank 0: block \d+ of model.layers.1"):
        cpu_host.run(start_with_a_zeroer_that_misses_a_layer, *arguments)
