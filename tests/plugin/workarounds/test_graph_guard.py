"""A batch in which vLLM's metadata builder sees a prefill never gets a full decode graph."""

import pytest

import kvscrub
from tests.engines import scenarios
from tests.engines.graphs import GraphSpy
from tests.engines.offloading import OFFLOADING, connector_config, offload_to_host_memory
from tests.engines.releases import (
    ALIGNED_STATE,
    RELEASE,
    RUNNERS,
    has_graph_fault,
    selecting,
    skip_unless_served,
)

pytestmark = pytest.mark.hooks

MODEL = "mamba2_hybrid"
needs_v1 = pytest.mark.skipif("V1" not in RUNNERS, reason="this release has no V1 runner")


def spy_on_steps(model, options, arrivals, adjust=id):
    scenarios.prepare_vllm()
    spy = GraphSpy()
    with spy.on_next_engine(adjust), scenarios.engine(model, options) as llm:
        scenarios.generate_staggered(llm, arrivals)
        (status,) = kvscrub.status(llm)
        return spy.steps, status["details"]


def steps_with_prompts(host, runner, drafts, mode="allocate"):
    """Chunks have a decode step's width, so that every batch has a decode batch's shape."""
    skip_unless_served(MODEL, runner)
    width = 1 + drafts
    options = host.engine_defaults | {
        "long_prefill_token_threshold": width,
        "num_gpu_blocks_override": 40,
        "enable_prefix_caching": False,
    }
    if drafts:
        drafter = {"method": "eagle", "model": host.model("narrow_eagle")}
        options["speculative_config"] = drafter | {"num_speculative_tokens": drafts}
    arrivals = [(0, [9] * width, 8 * width), (2, [7], 2), (4, [8] * 2 * width, 1)]
    environment = selecting(runner) | {"KVSCRUB_MODE": mode}
    return host.run(spy_on_steps, host.model(MODEL), options, arrivals, environment=environment)


def spy_beside_a_connector(model, options, arrivals):
    scenarios.prepare_vllm()
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        return spy_on_steps(model, options, arrivals)


def prefills_on_full_graphs(steps):
    return [step.rows for step in steps if step.builder_sees_prefill and step.graph == "FULL"]


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("runner", RUNNERS)
class TestPromptsInTheShapeOfADecodeStep:
    def test_only_they_leave_the_graph_and_both_ranks_agree(self, cpu_host, runner, drafts):
        steps, details = steps_with_prompts(cpu_host, runner, drafts)

        assert sum(step.builder_sees_prefill for step in steps) == (4 if drafts else 3)
        assert prefills_on_full_graphs(steps) == []
        assert [step.graph for step in steps] == [step.peers_graph for step in steps]
        assert details.get("graph_guard") == ("on" if has_graph_fault(runner) else None)
        if drafts and runner == "V2":
            assert all(step.drafter_sees_decode_batch is (step.graph == "FULL") for step in steps)
        off_graph = [step for step in steps if step.graph != "FULL"]
        assert len(off_graph) < len(steps)
        if has_graph_fault(runner):
            assert all(step.builder_sees_prefill for step in off_graph)

    def test_stock_replays_them(self, cpu_host, runner, drafts):
        if not has_graph_fault(runner):
            pytest.skip("this runner does not choose by shape")
        steps, _ = steps_with_prompts(cpu_host, runner, drafts, mode="off")
        width = 1 + drafts
        rows = {row for batch in prefills_on_full_graphs(steps) for row in batch}
        first_chunk, last_chunk = (0, width), (width, width)
        assert rows >= ({first_chunk, last_chunk} if drafts else {first_chunk})


@needs_v1
@pytest.mark.skipif(RELEASE < (0, 30), reason="kvscrub lets this scheduler pad no prompt")
def test_a_last_token_after_a_prefix_hit_that_is_padded_with_drafts(cpu_host):
    block = 64
    options = cpu_host.engine_defaults | {
        "block_size": block,
        "max_model_len": 2 * block,
        "num_gpu_blocks_override": 40,
        "enable_prefix_caching": True,
        "mamba_cache_mode": "align",
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
    }
    arrivals = [(0, [0] * (block + 8), 18), (4, [0] * (block + 1), 1)]
    steps, _ = cpu_host.run(
        spy_on_steps, cpu_host.model(MODEL), options, arrivals, environment=selecting("V1")
    )
    (padded,) = [step for step in steps if (block, 3) in step.rows]
    assert len(padded.rows) == 2
    assert (padded.builder_sees_prefill, padded.graph) == (False, "FULL")


def graph_of_an_idle_rank(model, options):
    scenarios.prepare_vllm()
    spy = GraphSpy()
    with spy.on_next_engine(), scenarios.engine(model, options) as llm:
        llm.collective_rpc("execute_dummy_batch")
        return [step.peers_graph for step in spy.steps]


def test_an_idle_ranks_dummy_step_leaves_the_others_their_graph(cpu_host):
    skip_unless_served(MODEL, "V2")
    drafter = {
        "method": "eagle",
        "model": cpu_host.model("narrow_eagle"),
        "num_speculative_tokens": 2,
    }
    options = cpu_host.engine_defaults | {"speculative_config": drafter}
    arguments = cpu_host.model(MODEL), options | {"num_gpu_blocks_override": 40}
    assert cpu_host.run(graph_of_an_idle_rank, *arguments, environment=selecting("V2")) == ["FULL"]


def mark_as_a_stage_with_sequence_parallelism(config):
    config.parallel_config.pipeline_parallel_size = 2
    config.compilation_config.pass_config.enable_sp = True


@pytest.mark.skipif(RELEASE > (0, 31), reason="this worker does not ask ahead")
def test_a_pipeline_stages_worker_gets_the_same_answer_as_its_runner(cpu_host):
    arguments = cpu_host.model(MODEL), cpu_host.engine_defaults, [(0, [7], 2)]
    adjust = mark_as_a_stage_with_sequence_parallelism
    steps, _ = cpu_host.run(spy_on_steps, *arguments, adjust, environment=selecting("V1"))
    assert [step.graph for step in steps] == ["NONE", "NONE", "FULL", "FULL"]


@needs_v1
def test_a_model_with_no_recurrent_layer_is_left_alone(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, [(0, [7], 2)]
    steps, details = cpu_host.run(spy_on_steps, *arguments, environment=selecting("V1"))
    assert [step.graph for step in steps] == ["FULL", "FULL"]
    assert "graph_guard" not in details


@needs_v1
def test_the_guard_stays_on_beside_a_connector(cpu_host):
    options = cpu_host.engine_defaults | ALIGNED_STATE | {"enable_prefix_caching": True}
    options["kv_transfer_config"] = connector_config(OFFLOADING)
    arguments = cpu_host.model(MODEL), options, [(0, [9, 9], 5), (2, [7], 2)]
    steps, details = cpu_host.run(spy_beside_a_connector, *arguments, environment=selecting("V1"))
    assert (details["connector"], details["graph_guard"]) == (OFFLOADING, "on")
    assert any(step.builder_sees_prefill for step in steps)
    assert prefills_on_full_graphs(steps) == []
