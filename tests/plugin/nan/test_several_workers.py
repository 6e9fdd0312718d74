"""A NaN in one worker of two."""

import pytest

import kvscrub
from tests.engines import nans, scenarios
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE, RUNNERS, selecting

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
    environment = FORKED | nans.RECOVER | selecting(runner) | (nans.SEARCHING if is_hidden else {})
    clean, healed, hit, statuses, audit = cpu_host.run(
        answer_around_damage, cpu_host.model("dense"), options, is_hidden, environment=environment
    )
    assert (healed, hit, audit["non_finite"]) == (clean, 32, [])
    assert [status["nan_requests"]["recovered"] for status in statuses] == [1, 1]
    assert f"first in layer {LAYER} on rank 1, in block 2 " in cpu_host.last_log
