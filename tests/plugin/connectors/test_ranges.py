"""A `MultiConnector` that splits one prefix between two members, each of which loads a range."""

from contextlib import contextmanager

import pytest

from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.nans import RECOVER
from tests.engines.offloading import THIRD_PARTY, connector_config
from tests.engines.releases import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (0, 36), reason="this release has no ranges")

PROMPT = scenarios.random_prompt(1, 37)
"""One full block for each member, and a part of a third."""
MEMBERS = [connector_config(name, THIRD_PARTY) for name in ("HasOneBlock", "TakesRanges")]
BY_RANGE = connector_config("MultiConnector", connectors=MEMBERS, load_policy="range_aware")


@pytest.fixture
def run(cpu_host):
    def run(function, *args, environment=None):
        options = {"kv_transfer_config": BY_RANGE, "enable_prefix_caching": False}
        arguments = cpu_host.model("dense"), cpu_host.engine_defaults | options, *args
        return cpu_host.run(function, *arguments, environment=environment or {})

    return run


@contextmanager
def engine_that_has_stored(model, options, is_async):
    """Yields the driver, the members' memory, and the prompt's answer without a load."""
    from tests.engines.third_party import HasOneBlock, NeverFlushes, Shared

    shared = Shared(is_async=is_async)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(NeverFlushes, "shared", shared, raising=False)
        patches.setattr(HasOneBlock, "shared", Shared(shared.memory, is_async), raising=False)
        with driving(model, options, watched=False) as driver:
            driver.add("computes", PROMPT, logprobs=0)
            driver.finish()
            for _, store in shared.stores + HasOneBlock.shared.stores:
                store.synchronize()
            driver.checker.poison()
            yield driver, shared.memory, driver.answer("computes")


def load_by_range(model, options, is_async):
    with engine_that_has_stored(model, options, is_async) as (driver, _, right):
        driver.add("loads", PROMPT, logprobs=0)
        driver.step_until(lambda: driver.tokens("loads"))
        poisoned = driver.poisoned
        driver.finish()
        return right, driver.answer("loads"), driver.outputs["loads"].num_cached_tokens, poisoned


@pytest.mark.parametrize("is_async", [True, False])
def test_the_ranges_of_unknown_members_arrive_intact(run, is_async):
    (tokens, log_probabilities), answer, loaded, poisoned = run(load_by_range, is_async)
    assert (loaded, poisoned) == (32, set())
    assert answer == (tokens, pytest.approx(log_probabilities, abs=1e-4))


def load_a_nan_by_range(model, options):
    with engine_that_has_stored(model, options, is_async=True) as (driver, memory, (right, _)):
        memory.damage()
        return right, driver.ask(PROMPT)[0], driver.ask(PROMPT), memory.counts["loads"]


def test_a_range_with_a_nan_is_blamed_and_not_loaded_again(cpu_host, run):
    right, first, second, loads = run(load_a_nan_by_range, environment=RECOVER)
    assert (first, second, loads) == (right, (right, 0), 2)
    assert "which the KV connector loaded" in cpu_host.last_log
