"""Engines with two workers."""

import pytest

import kvscrub
from tests.engines import inspector, scenarios
from tests.engines.host import HostError
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE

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
        serve_from_poison, cpu_host.model("mamba2_hybrid"), options, environment=FORKED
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
        cpu_host.run(serve_from_poison, cpu_host.model("dense"), options, environment=FORKED)
    assert "UnprotectedWorkerError: kvscrub is not loaded in every worker" in cpu_host.last_log
