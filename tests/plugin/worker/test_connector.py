"""Beside a connector that vLLM ships, kvscrub clears nothing, and transfers arrive intact."""

import pytest
import torch
from safetensors.torch import load_file

from kvscrub.plugin.worker.limits import CONNECTOR_LIMIT
from tests.engines import scenarios
from tests.engines.driver import driving

PROMPT = scenarios.random_prompt(1, 20)


def store_then_load(model, options):
    """Each layer's first block after storing and after loading, and the two answers."""
    with driving(model, options, watched=False) as driver:
        pages, answers = [], []
        for name in ("stores", "loads"):
            driver.checker.poison()
            driver.start(name, PROMPT, scenarios.ANSWER_TOKENS)
            cache = driver.checker.snapshot()
            pages.append([blocks[driver.blocks_of(name, layer)[0]] for layer, blocks in cache])
            driver.finish()
            answers.append((driver.tokens(name), driver.outputs[name].num_cached_tokens))
        return pages, answers, driver.status


@pytest.mark.parametrize("mode", ["allocate", "free"])
def test_blocks_that_a_connector_stores_and_loads_arrive_intact(cpu_host, tmp_path, mode):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    options = {"kv_transfer_config": connector, "enable_prefix_caching": False}
    (stored, loaded), answers, status = cpu_host.run(
        store_then_load,
        cpu_host.model("dense"),
        cpu_host.engine_defaults | options,
        environment={"KVSCRUB_MODE": mode},
    )
    # This one loads after a step's clear. Others load earlier, so kvscrub must clear nothing.
    assert (status["limits"], status["blocks_cleared"]) == ([CONNECTOR_LIMIT], 0)
    on_disk = [load_file(path)["kv_cache"] for path in sorted(tmp_path.rglob("*.safetensors"))]
    for written, read, saved in zip(stored, loaded, on_disk, strict=True):
        assert read.equal(written)
        assert saved.flatten().sort().values.equal(written.view(torch.float32).sort().values)
        assert saved.all()
    (right,) = cpu_host.transformers_answers("dense", [PROMPT])
    assert answers == [(right, 0), (right, 16)]
