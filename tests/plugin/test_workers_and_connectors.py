"""Workers in processes of their own, and a connector that vLLM ships."""

import pytest
import torch
from safetensors.torch import load_file

import kvscrub
from kvscrub.plugin.worker.limits import CONNECTOR
from tests.engines import inspector, scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.releases import RELEASE

APART = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
PROMPT = scenarios.random_prompt(1, 20)


def serve_from_poison(model, options):
    with scenarios.engine(model, options) as llm:
        llm.collective_rpc("poison_cache")
        answers = scenarios.answers_of(scenarios.generate(llm, [PROMPT]))
        seen = map(llm.collective_rpc, ["layers_with_a_cache", "count_used_blocks"])
        return answers, *seen, kvscrub.status(llm)


@pytest.mark.skipif(RELEASE < (0, 35), reason="0.26 cannot load this model in stages")
def test_a_pipeline_whose_first_stage_is_all_recurrent(cpu_host):
    options = cpu_host.engine_defaults | {
        "pipeline_parallel_size": 2,
        "enable_prefix_caching": False,
        "worker_extension_cls": inspector.NAME,
    }
    answers, layers, blocks, statuses = cpu_host.run(
        serve_from_poison, cpu_host.model("mamba2_hybrid"), options, environment=APART
    )
    assert layers == [["model.layers.0.mixer"], ["model.layers.1.self_attn.attn"]]
    assert blocks == [{"used": 2, "stale": 0}] * 2
    assert [(status["rank"], status["protected"]) for status in statuses] == [(0, True), (1, True)]
    assert answers == cpu_host.transformers_answers("mamba2_hybrid", [PROMPT])


def test_one_worker_of_two_without_the_plugin_stops_start_up(cpu_host):
    options = cpu_host.engine_defaults | {
        "tensor_parallel_size": 2,
        "worker_cls": "tests.engines.bare_worker.SecondWithoutPlugin",
    }
    with pytest.raises(HostError, match="Engine core initialization failed"):
        cpu_host.run(serve_from_poison, cpu_host.model("dense"), options, environment=APART)
    assert "UnprotectedWorkerError: kvscrub is not loaded in every worker" in cpu_host.last_log


def store_then_load(model, options):
    """Each layer's first block after storing and after loading, and the two answers."""
    with driving(model, options, watched=False) as driver:
        pages, answers = [], []
        for name in ("stores", "loads"):
            driver.witness.poison()
            driver.start(name, PROMPT, scenarios.ANSWER_TOKENS)
            cache = driver.witness.snapshot()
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
    assert (status["limits"], status["blocks_cleared"]) == ([CONNECTOR], 0)
    on_disk = [load_file(path)["kv_cache"] for path in sorted(tmp_path.rglob("*.safetensors"))]
    for written, read, saved in zip(stored, loaded, on_disk, strict=True):
        assert read.equal(written)
        assert saved.flatten().sort().values.equal(written.view(torch.float32).sort().values)
        assert saved.all()
    (right,) = cpu_host.transformers_answers("dense", [PROMPT])
    assert answers == [(right, 0), (right, 16)]
