"""A NaN in one worker of two."""

import signal

import pytest

import kvscrub
from tests.engines import nans, scenarios
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE, RUNNERS, needs_0_35, selecting

PROMPT = scenarios.random_prompt(1, 35)
LAYER = "model.layers.1.self_attn.attn"


def answer_around_damage(model, options, is_hidden):
    with scenarios.engine(model, options) as llm:
        clean = scenarios.answers_of(scenarios.generate(llm, [PROMPT]))
        if is_hidden:
            llm.collective_rpc("hide_nans")
        llm.collective_rpc("damage_layer", args=(LAYER, [2], 1))
        healed = scenarios.answers_of(scenarios.generate(llm, [PROMPT]))
        (again,) = scenarios.generate(llm, [PROMPT])
        return clean, healed, again.num_cached_tokens, kvscrub.status(llm), kvscrub.audit(llm)


@pytest.mark.slow
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
@pytest.mark.parametrize("is_hidden", [False, True], ids=["in the logits", "hidden"])
def test_a_nan_on_the_second_rank_is_found_and_cured(cpu_host, is_hidden, kind, runner):
    if kind == "pipeline" and (RELEASE < (0, 33) if runner == "V2" else RELEASE > (0, 26)):
        pytest.skip("this release's runner needs a GPU for a pipeline")
    options = cpu_host.engine_defaults | {
        f"{kind}_parallel_size": 2,
        "enable_prefix_caching": True,
        "worker_extension_cls": f"{nans.__name__}.Damager",
    }
    environment = (
        FORKED | nans.RECOVER | selecting(runner) | ({} if is_hidden else nans.WITHOUT_SEARCH)
    )
    clean, healed, hit, statuses, audit = cpu_host.run(
        answer_around_damage, cpu_host.model("dense"), options, is_hidden, environment=environment
    )
    assert (healed, hit, audit["non_finite"]) == (clean, 32, [])
    assert [status["nan_requests"]["recovered"] for status in statuses] == [1, 1]
    assert f"first in layer {LAYER} on rank 1, in block 2 " in cpu_host.last_log


def prefill_in_many_steps(model, options):
    with scenarios.engine(model, options) as llm:
        signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the engine waits for ever"))
        signal.alarm(60)
        outputs = scenarios.generate(llm, [scenarios.random_prompt(seed, 48) for seed in range(4)])
        signal.alarm(0)
        return [output.outputs[0].finish_reason for output in outputs]


@pytest.mark.long
@needs_0_35
def test_searches_do_not_fill_the_queues_of_a_deep_pipeline(cpu_host):
    options = cpu_host.engine_defaults | {
        "pipeline_parallel_size": 8,
        "async_scheduling": False,
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": 16,
        "num_gpu_blocks_override": 32,
    }
    arguments = cpu_host.model("eight_layers"), options
    endings = cpu_host.run(prefill_in_many_steps, *arguments, environment=FORKED | nans.RECOVER)
    assert endings == ["length"] * 4
