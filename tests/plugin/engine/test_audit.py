"""The audit finds planted values where they were planted, and nothing in a healthy hybrid."""

import contextlib
import io

import numpy as np
import pytest
import torch

import kvscrub
from kvscrub.plugin.worker.audit import _LayerFlags
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.manual import run_recipe
from tests.engines.releases import RUNNERS, needs_0_35, selecting, skip_unless_served

HYBRID = "mamba2_hybrid"
SHORT, LONG = scenarios.random_prompt(1, 5), scenarios.random_prompt(2, 17)


def finding(layers, blocks, requests=()):
    return {"engine": 0, "rank": 0, "layers": layers, "blocks": blocks, "requests": list(requests)}


@torch.inference_mode()
def plant(tensor, block, value):
    """In the last element, which no request has written yet."""
    tensor[(block, *[-1] * (tensor.ndim - 1))] = value


def audit_a_hybrid(model, options):
    with driving(model, options) as engine:
        kvscrub.reset(engine.llm)
        state, attention = engine.layer_named("mixer"), engine.layer_named("self_attn")
        engine.start("first", SHORT, 20)
        engine.start("second", SHORT[:3], 20)
        engine.start("ended", SHORT[:2], 20)
        used = engine.held
        engine.abort("ended")
        (state_block,) = engine.blocks_of("first", state)
        (attention_block,) = engine.blocks_of("second", attention)
        assert not engine.layers[attention].kv_cache[state_block].isfinite().all(), "no trap"

        before = engine.bytes
        healthy = kvscrub.audit(engine.llm)
        assert engine.bytes == before
        assert (healthy["non_finite"], healthy["unread_layers"]) == ([], [])
        free = sorted(block for found in healthy["free_with_data"] for block in found["blocks"])
        assert free == sorted(used - engine.held) != []
        assert all(attention in found["layers"] for found in healthy["free_with_data"])

        plant(engine.layers[state].kv_cache[1], state_block, torch.inf)
        plant(engine.layers[attention].kv_cache, attention_block, torch.nan)
        plant(engine.layers[attention].kv_cache, free[0], torch.nan)
        found = sorted(kvscrub.audit(engine.llm)["non_finite"], key=lambda one: one["requests"])
        assert found == [
            finding([state], [state_block], ["first"]),
            finding([attention], [attention_block], ["second"]),
        ]


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_block_is_read_only_in_its_owners_dtype(host, deployed, runner):
    skip_unless_served(HYBRID, runner)
    options = deployed | {
        "dtype": "float16",
        "mamba_ssm_cache_dtype": "float32",
        "enable_prefix_caching": False,
    }
    host.run(audit_a_hybrid, host.model(HYBRID), options, environment=selecting(runner))


def hunt_a_nan(model, options):
    with driving(model, options) as engine:
        first, second = engine.checker.report.layers
        right, _ = engine.ask(LONG, 1)
        (block,) = engine.cached
        for layer in (second, first):
            plant(engine.layers[layer].kv_cache, block, torch.nan)
        assert kvscrub.audit(engine.llm)["non_finite"] == [finding([first, second], [block])]

        assert kvscrub.audit(engine.llm)["null_block"] == []
        plant(engine.layers[second].kv_cache, 0, torch.nan)
        audit = kvscrub.audit(engine.llm)
        assert (audit["null_block"], len(audit["non_finite"])) == ([finding([second], [0])], 1)

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            run_recipe("Hunt a NaN", llm=engine.llm)
        assert engine.ask(LONG, 1) == (right, 0)
        return printed.getvalue()


@pytest.mark.parametrize("backend", ["cuda", "torch"])
def test_the_recipe_finds_a_nan_in_the_prefix_cache(host, backend):
    arguments = host.model("dense"), host.engine_defaults
    # With checksums, the first audit would evict a block that has changed.
    environment = {"KVSCRUB_BACKEND": backend, "KVSCRUB_VERIFY": "off"}
    printed = host.run(hunt_a_nan, *arguments, environment=environment)
    assert printed == "the prefix cache: first in model.layers.0.self_attn.attn, on rank 0\n"


def audit_a_quantised_cache(model, options):
    with driving(model, options) as engine:
        layer = engine.checker.report.layers[1]
        engine.add("running", SHORT, 20)
        # The interpreter cannot run attention on such a cache, so the step is only scheduled.
        engine.scheduler.schedule()
        (block,) = engine.blocks_of("running", layer)
        plant(engine.layers[layer].kv_cache, block, 0x7E)
        assert kvscrub.audit(engine.llm)["non_finite"] == []
        plant(engine.layers[layer].kv_cache, block, 0x7F)
        audit = kvscrub.audit(engine.llm)
        return [found["layers"] for found in audit["non_finite"]], len(audit["unread_layers"])


@pytest.mark.parametrize(
    ("cache_dtype", "expected"),
    [("fp8", ([["model.layers.1.self_attn.attn"]], 0)), ("int8_per_token_head", ([], 2))],
)
def test_plain_fp8_is_read_and_other_formats_are_named(cpu_host, cache_dtype, expected):
    options = cpu_host.engine_defaults | {"dtype": "float16", "kv_cache_dtype": cache_dtype}
    assert cpu_host.run(audit_a_quantised_cache, cpu_host.model("dense"), options) == expected


def audit_with_a_qwen4_indexer(model, options):
    """No tiny checkpoint has one, so a real one takes the place of a layer, and its cache."""
    from vllm.models.qwen4_exp.common.qsa_indexer import QSARawKeyCache

    with driving(model, options) as engine:
        config, (_, name) = engine.worker.vllm_config, engine.checker.report.layers
        attention = engine.layers.pop(name)
        indexer = QSARawKeyCache(
            cache_rope_positions=True,
            head_size=32,
            dtype=torch.float32,
            cache_config=config.cache_config,
            prefix=name,
            vllm_config=config,
        )
        indexer.kv_cache = attention.kv_cache
        return name, kvscrub.audit(engine.llm)["unread_layers"]


@needs_0_35
def test_a_layer_that_keeps_positions_among_its_keys_is_not_read(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    name, unread = cpu_host.run(audit_with_a_qwen4_indexer, *arguments)
    assert unread == [name]


def test_blocks_are_grouped_by_the_layers_that_flag_them():
    layers = [f"layer {index}" for index in range(19)]
    generator = np.random.default_rng(0)
    patterns = np.vstack([generator.random((6, len(layers))) < 0.3, np.eye(len(layers))[-2:]]) > 0
    table = np.vstack([patterns, np.zeros(len(layers), bool)])[generator.integers(9, size=300)]
    flags, asked = _LayerFlags(layers, len(table)), np.arange(1, len(table), 2)
    for layer, column in zip(layers, table.T, strict=True):
        flags.flag(layer, column)

    expected = {}
    for block in asked:
        if table[block].any():
            expected.setdefault(tuple(np.array(layers)[table[block]]), []).append(block)
    found = [(tuple(names), list(blocks)) for names, blocks in flags.group_by_layers(asked)]
    assert found == list(expected.items())
