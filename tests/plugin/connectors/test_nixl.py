"""A prefill engine and a decode engine both clear, and what NIXL moves between them is intact."""

import copy
from operator import attrgetter

import pytest

import kvscrub
from kvscrub.plugin.engine import forget
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.settings import Settings
from tests.engines import scenarios
from tests.engines.driver import Driver, driving
from tests.engines.nixl_pair import output_of, pair
from tests.engines.releases import RELEASE, RUNNERS, selecting, skip_unless_served

# Each ends within a block, whose rest travels with it.
PROMPTS = [scenarios.random_prompt(seed, 35 + seed) for seed in range(3)]
# Before 0.24 there is only one connector, which pulls.
PULL = "NixlPullConnector" if RELEASE >= (0, 24) else "NixlConnector"
PUSH = "NixlPushConnector"
NEEDS_PUSH = pytest.mark.skipif(RELEASE < (0, 24), reason="this release cannot push")
CASES = [
    pytest.param(PULL, "dense", id="pull-dense"),
    pytest.param(PULL, "mamba2_hybrid", id="pull-hybrid", marks=pytest.mark.slow),
    pytest.param(PUSH, "dense", id="push-dense", marks=[pytest.mark.slow, NEEDS_PUSH]),
    pytest.param(PUSH, "mamba2_hybrid", id="push-hybrid", marks=[pytest.mark.slow, NEEDS_PUSH]),
]

every_case = pytest.mark.parametrize(("connector", "model"), CASES)

pytestmark = pytest.mark.parametrize("runner", RUNNERS)


def answers_with_no_connector(model, options, prompts):
    with driving(model, options, watched=False) as driver:
        for name, prompt in enumerate(prompts):
            driver.add(str(name), prompt, logprobs=0)
        driver.finish()
        return [driver.answer(str(name)) for name in range(len(prompts))]


def held_bytes(driver):
    held = sorted(driver.held)
    return [blocks[held].numpy().tobytes() for _, blocks in driver.checker.snapshot()]


def decode(engines, name, prompt, place):
    engines.transfer(name, prompt, place)
    assert engines.decode.run(attrgetter("held"))
    poison = engines.decode.run(attrgetter("poisoned"))
    engines.decode.run(Driver.finish)
    engines.step_until(lambda: not engines.prefill.run(attrgetter("held")))
    loaded = engines.decode.run(output_of, name).num_cached_tokens
    return engines.decode.run(Driver.answer, name), loaded, poison


def sides_of(engines):
    return [
        side.run(attrgetter("status", "checker.report"))
        for side in (engines.prefill, engines.decode)
    ]


def serve_in_turn(model, options, connector):
    with pair(model, options, connector) as engines:
        decoded = [
            decode(engines, str(name), prompt, engines.compute(str(name), prompt))
            for name, prompt in enumerate(PROMPTS)
        ]
        return decoded, sides_of(engines)


def serve_others_meanwhile(model, options, connector):
    with pair(model, options, connector) as engines:
        place = engines.compute("kept", PROMPTS[0])
        kept = [engines.prefill.run(held_bytes)]
        for prompt in PROMPTS[1:]:
            engines.prefill.run(Driver.ask, prompt, 1)
        kept.append(engines.prefill.run(held_bytes))
        blocks = engines.prefill.run(attrgetter("held"))
        decoded = decode(engines, "kept", PROMPTS[0], place)
        # The step that hears from the peer frees the blocks, and the next one can clear them.
        engines.prefill.run(Driver.step)
        return kept, blocks & engines.prefill.run(attrgetter("dirty")), decoded, sides_of(engines)


def shorten_the_lease(driver, seconds=0.2):
    driver.scheduler.connector.connector_scheduler._kv_lease_duration = seconds


def outlast_the_lease(model, options, connector):
    with pair(model, options, connector) as engines:
        engines.prefill.run(shorten_the_lease)
        engines.compute("late", PROMPTS[0])
        blocks = engines.prefill.run(attrgetter("held"))
        engines.step_until(lambda: not engines.prefill.run(attrgetter("held")))
        engines.prefill.run(Driver.step)
        return blocks, engines.prefill.run(attrgetter("dirty", "status"))


def forget_on_one_side(driver, abort):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(forget, "SECONDS_FOR_TRANSFERS", 0.05)
        try:
            return kvscrub.forget(driver.llm, "tenant", abort=abort)
        except kvscrub.KVScrubError as error:
            return str(error)


def forget_during_and_after_a_lease(model, options, connector):
    with pair(model, options, connector) as engines:
        engines.prefill.run(shorten_the_lease, 1)
        engines.compute("late", PROMPTS[0], salt="tenant")
        held = engines.prefill.run(attrgetter("held"))
        answers = [engines.prefill.run(forget_on_one_side, True)]
        engines.step_until(lambda: not engines.prefill.run(attrgetter("held")))
        answers.append(engines.prefill.run(forget_on_one_side, False))
        assert held <= engines.prefill.run(attrgetter("dirty"))
        answers.append(engines.prefill.run(forget_on_one_side, True))
        assert not held & engines.prefill.run(attrgetter("dirty"))
        return len(held), answers


def limits_with_two_ranks(driver):
    config = copy.copy(driver.core.vllm_config)
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.world_size = 2
    plan = ConnectorPlan(driver.scheduler.connector, config, Settings.from_environment())
    return plan.status(driver.core).limits


def plan_for_two_ranks(model, options, connector):
    with pair(model, options, connector) as engines:
        return engines.decode.run(limits_with_two_ranks)


@pytest.fixture
def run(cpu_host, model, runner):
    skip_unless_served(model, runner)

    def run(function, *args, mode=None, **options):
        options = cpu_host.engine_defaults | {"num_gpu_blocks_override": 8} | options
        environment = selecting(runner) | ({"KVSCRUB_MODE": mode} if mode else {})
        return cpu_host.run(
            function, cpu_host.model(model), options, *args, environment=environment
        )

    return run


def check_request(decoded, right):
    (tokens, log_probabilities), loaded, poison = decoded
    assert not poison
    assert loaded > 32
    assert (tokens, log_probabilities) == (right[0], pytest.approx(right[1], abs=1e-4))


def check_sides(sides, connector):
    for status, report in sides:
        assert not report.stale
        assert (status["protected"], status["limits"]) == (True, [])
        assert status["details"]["connector"] == connector
    # On the decode side, a load that lands while the checker looks would pass for damage.
    (_, prefill_report), _ = sides
    assert not prefill_report.damaged


@every_case
def test_a_transfer_arrives_intact_and_brings_nothing_stale(run, connector):
    right = run(answers_with_no_connector, PROMPTS)
    decoded, sides = run(serve_in_turn, connector)
    for request, answer in zip(decoded, right, strict=True):
        check_request(request, answer)
    check_sides(sides, connector)
    for _, report in sides:
        assert len(set(report.handed_out)) < len(report.handed_out)


@every_case
def test_free_mode_keeps_blocks_for_the_peer_and_then_zeroes_them(run, connector):
    (right,) = run(answers_with_no_connector, PROMPTS[:1])
    (before, after), dirty, decoded, sides = run(
        serve_others_meanwhile, connector, mode="free", enable_prefix_caching=False
    )
    assert all(any(layer) for layer in before)
    assert after == before
    assert not dirty
    check_request(decoded, right)
    check_sides(sides, connector)


@pytest.mark.slow
@pytest.mark.parametrize(("connector", "model"), CASES[:1])
def test_free_mode_leaves_the_blocks_of_an_expired_lease_for_a_late_peer(run, connector):
    blocks, (dirty, status) = run(
        outlast_the_lease, connector, mode="free", enable_prefix_caching=False
    )
    assert blocks
    assert blocks <= dirty
    assert "lease has run out wait until they are reused" in status["details"]["free_mode"]


@pytest.mark.slow
@pytest.mark.parametrize(("connector", "model"), CASES[:1])
def test_a_forget_never_skips_the_blocks_of_a_lease(run, connector):
    blocks, (during, after, with_abort) = run(forget_during_and_after_a_lease, connector)
    assert f"a KV transfer holds {blocks} of its blocks" in during
    assert f"peer may still read {blocks} of its blocks" in after
    assert with_abort["blocks"] == blocks
    assert with_abort["not_reached"] == [f"the peers and buffers of the KV connector {connector}"]


@pytest.mark.slow
@NEEDS_PUSH
@pytest.mark.parametrize("model", ["dense"])
def test_with_several_ranks_a_pushed_load_is_spared(run):
    (limit,) = run(plan_for_two_ranks, PUSH)
    assert f"{PUSH} may load into are not cleared" in limit
