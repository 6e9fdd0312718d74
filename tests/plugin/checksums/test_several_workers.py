"""A corrupt block in one worker of two."""

import pytest

import kvscrub
from tests.engines import scenarios
from tests.engines.corruption import BY_DEFAULT, NO_BACKGROUND
from tests.engines.nan_engine import options_for
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE
from tests.plugin.checksums.test_background import LAYER, PROMPT, WITH_CORRUPTER


def damage_the_second_rank(model, options):
    with scenarios.engine(model, options) as llm:
        clean = scenarios.answers_of(scenarios.generate(llm, [PROMPT, PROMPT]))
        sound = kvscrub.status(llm)
        llm.collective_rpc("flip_bit_in", args=(LAYER, 2, 1))
        healed = scenarios.answers_of(scenarios.generate(llm, [PROMPT, PROMPT]))
        return clean == healed, sound, kvscrub.status(llm)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_damage_on_one_rank_of_two(cpu_host, kind):
    if kind == "pipeline" and (0, 26) < RELEASE < (0, 33):
        pytest.skip("this release's runner needs a GPU for a pipeline")
    options = options_for(cpu_host, "dense", **WITH_CORRUPTER, **{f"{kind}_parallel_size": 2})
    environment = FORKED | BY_DEFAULT | NO_BACKGROUND
    is_right, sound, after = cpu_host.run(
        damage_the_second_rank, cpu_host.model("dense"), options, environment=environment
    )
    assert is_right
    assert [sum(status["corrupt_blocks"].values()) for status in sound + after] == [0, 0, 1, 1]
    assert "corrupt block 2 on rank 1, found on a hit" in cpu_host.last_log
