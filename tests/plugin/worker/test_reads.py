"""What a worker reads of its blocks, and when it says that their checksums no longer hold."""

import numpy as np
import pytest
import torch

import kvscrub
from tests.engines.driver import driving
from tests.engines.reads import prepare, read
from tests.engines.releases import RUNNERS, selecting, skip_unless_served

HYBRID = "mamba2_hybrid"
BLOCK = 5


def rows_of_block(tensor, engine):
    rows = len(tensor) // engine.pool.num_gpu_blocks
    return tensor[BLOCK * rows : (BLOCK + 1) * rows]


def assert_each_group_is_read_through_its_own_layers(engine):
    for _, blocks in engine.checker.blocks():
        blocks.random_(256)
    before, coverage = engine.bytes, prepare(engine)
    assert (engine.bytes, coverage.fault) == (before, None)
    assert coverage.description == "2 of 2 layers"
    assert all(group.has_checksums for group in coverage.groups.values())
    assert all(0 < group.seconds_per_block < 10 for group in coverage.groups.values())
    recurrent, attention = sorted(coverage.groups, key=lambda at: coverage.groups[at].is_searched)

    kvscrub.reset(engine.llm)
    # The first group does not exist.
    asked = {9: [BLOCK], attention: [BLOCK, 2], recurrent: [3, BLOCK]}
    assert not read(engine, asked).checksums.any()
    rows_of_block(engine.layers[engine.layer_named("mixer")].kv_cache[0], engine).fill_(torch.nan)
    readings = read(engine, asked)
    assert np.flatnonzero(readings.checksums).tolist() in ([4], [1, 4])
    assert not readings.non_finite[2:].any()
    rows_of_block(engine.layers[engine.layer_named("self_attn")].kv_cache, engine).fill_(torch.inf)
    assert np.flatnonzero(read(engine, asked).non_finite).tolist() == [1]
    with pytest.raises(kvscrub.KVScrubError, match="outside 0 to"):
        read(engine, {attention: [1 << 30]})
    return attention


def assert_losses_and_layouts_are_counted(engine, group):
    layer, counts = engine.layers[engine.layer_named("self_attn")], [read(engine, {group: [1]})[2:]]

    def rises():
        counts.append(read(engine, {group: [1]})[2:])
        return [now > before for before, now in zip(*counts[-2:], strict=True)]

    assert rises() == [False, False]
    kvscrub.reset(engine.llm)
    assert rises() == [True, False]
    layer.kv_cache = torch.ones_like(layer.kv_cache, memory_format=torch.contiguous_format)
    assert read(engine, {group: [BLOCK]}).checksums.all(), "it reads the new tensor"
    rises()
    fitting = layer.kv_cache = layer.kv_cache.clone()
    assert rises() == [True, False]
    layer.kv_cache = fitting.transpose(-1, -2)
    assert rises() == [True, True]
    layer.kv_cache = fitting[1:]
    assert read(engine, {group: [1]}) is None
    layer.kv_cache = fitting


def assert_a_plugins_layer_is_only_searched(engine, group):
    layer = engine.layers[engine.layer_named("self_attn")]
    layer.impl.__class__ = type("Compressing", (type(layer.impl),), {"__module__": "kvpress"})
    layer.kv_cache = torch.full_like(layer.kv_cache, torch.nan)
    coverage = prepare(engine)
    assert (coverage.description, coverage.groups[group][:2]) == ("1 of 2 layers", (False, True))
    readings = read(engine, {group: [BLOCK]})
    assert (readings.checksums.tolist(), readings.non_finite.tolist()) == ([0], [True])


def assert_a_blind_reader_fails_its_self_test(engine, group):
    from kvscrub.plugin.worker.cache_reader import CacheReader

    def read_first_block(self, blocks_by_group):
        return start(self, {group: ids * 0 + ids[0] for group, ids in blocks_by_group.items()})

    start = CacheReader.start
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(CacheReader, "start", read_first_block)
        assert "failed its self-test: it did not find exactly the" in prepare(engine).fault
    assert read(engine, {group: [BLOCK]}) is None


def read_in_every_way(model, options):
    with driving(model, options) as engine, torch.inference_mode():
        group = assert_each_group_is_read_through_its_own_layers(engine)
        assert_losses_and_layouts_are_counted(engine, group)
        assert_a_plugins_layer_is_only_searched(engine, group)
        assert_a_blind_reader_fails_its_self_test(engine, group)


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS[:1])
def test_a_hybrids_groups_through_resets_and_new_tensors(host, runner):
    skip_unless_served(HYBRID, runner)
    environment = selecting(runner) | {"KVSCRUB_ON_NAN": "off"}
    host.run(read_in_every_way, host.model(HYBRID), host.engine_defaults, environment=environment)
