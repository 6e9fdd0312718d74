"""Recovery with no setting, in a prefill engine and a decode engine that NIXL joins."""

from functools import partial
from operator import attrgetter

import pytest

import kvscrub
from tests.engines import nans
from tests.engines.driver import Driver
from tests.engines.nixl_pair import output_of, pair
from tests.engines.releases import RUNNERS, selecting, skip_unless_served
from tests.plugin.connectors.test_nixl import CASES, PROMPTS, answers_with_no_connector


def damage_a_held_block(driver, name, index=1):
    layer = driver.layer_named("attn")
    nans.damage_in(driver, layer, [driver.blocks_of(name, layer)[index]])


def hide_nans(driver):
    nans.hide_from_logits(driver.layers)


def reset(driver):
    kvscrub.reset(driver.llm)


def decode(engines, name, prompt, place, meanwhile=lambda: None):
    """Returns the answer, its loaded tokens, and how many requests each side has recovered."""
    engines.transfer(name, prompt, place)
    meanwhile()
    engines.decode.run(Driver.finish)
    sides = engines.prefill, engines.decode
    engines.step_until(lambda: not any(side.run(attrgetter("held")) for side in sides))
    counts = [side.run(attrgetter("status"))["nan_requests"] for side in sides]
    assert all(sum(count.values()) == count["recovered"] for count in counts), counts
    loaded = engines.decode.run(output_of, name).num_cached_tokens
    return engines.decode.run(Driver.answer, name), loaded, [c["recovered"] for c in counts]


def serve_with_nans(model, options, connector):
    in_transit, in_decode, sound = PROMPTS
    with pair(model, options, connector) as engines:
        place = engines.compute("in transit", in_transit)
        engines.prefill.run(damage_a_held_block, "in transit")
        results = [decode(engines, "in transit", in_transit, place)]

        # The prefill side still has the bad block in its prefix cache.
        engines.decode.run(reset)
        results.append(decode(engines, "hit", in_transit, engines.compute("hit", in_transit)))

        place = engines.compute("in decode", in_decode)
        # In a full block, a NaN would fail a checksum, and end a request that has sent a token.
        damage = partial(engines.decode.run, damage_a_held_block, "in decode", -1)
        results.append(decode(engines, "in decode", in_decode, place, damage))

        engines.decode.run(hide_nans)
        place = engines.compute("hidden", sound)
        engines.prefill.run(damage_a_held_block, "hidden")
        results.append(decode(engines, "hidden", sound, place))
        return results


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("connector", "model"), CASES)
def test_each_side_recomputes_what_is_damaged(cpu_host, connector, model, runner):
    skip_unless_served(model, runner)
    is_cached = model == "dense"
    options = cpu_host.engine_defaults | {"enable_prefix_caching": is_cached}
    arguments, environment = (cpu_host.model(model), options), selecting(runner) | nans.BY_DEFAULT
    cold = cpu_host.run(answers_with_no_connector, *arguments, PROMPTS, environment=environment)
    results = cpu_host.run(serve_with_nans, *arguments, connector, environment=environment)

    for (answer, loaded, _), (tokens, log_probabilities) in zip(
        results, [cold[0], *cold], strict=True
    ):
        assert answer == (tokens, pytest.approx(log_probabilities, abs=1e-4))
        assert loaded > 32
    by_prefill = int(is_cached)
    recovered = [[0, 1], [by_prefill, 1], [by_prefill, 2], [by_prefill, 3]]
    assert [counts for _, _, counts in results] == recovered
