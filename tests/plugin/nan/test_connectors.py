"""A NaN beside an offloading connector, whose store vLLM cannot remove it from."""

import pytest

from tests.engines import nans
from tests.engines.driver import driving
from tests.engines.nan_engine import Engine, expect, options_for
from tests.engines.nans import ABORT, BAD_TOKEN, RECOVER
from tests.engines.offloading import OFFLOADING, SIMPLE, connector_config, offload_to_host_memory
from tests.plugin.nan.cases import BYSTANDER


def run(model, options, case):
    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_host_memory(patches)
        with driving(nans.with_bad_token(model), options, watched=False) as driver:
            case(Engine(driver), memory)


def drop_local_cache(engine, memory):
    memory.is_hurried = True
    engine.ask(BYSTANDER, tokens=2)
    engine.driver.step_until(lambda: engine.driver.pool.reset_prefix_cache())


def nan_in_the_store(engine, memory):
    """It is loaded once. After that, no request loads it, and sound entries still load."""
    other = engine.prefix[::-1]
    clean = engine.ask(engine.prefix)
    drop_local_cache(engine, memory)
    memory.damage()
    engine.ask(other)
    drop_local_cache(engine, memory)

    is_recovering = engine.driver.status["on_nan"] == "recover"
    with engine.expecting(**{"recovered" if is_recovering else "aborted": 1}):
        first = engine.ask(engine.prefix)
    engine.expect_same(first * is_recovering, clean * is_recovering)
    drop_local_cache(engine, memory)
    with engine.expecting():
        second, sound = engine.ask(engine.prefix, other)
    engine.expect_same([second], clean)
    hits = [engine.cached_tokens(second), engine.cached_tokens(sound)]
    expect(hits, [0, 2 * engine.block_size], "loaded tokens")


def bad_token_after_a_stored_prefix(engine, memory):
    engine.ask(engine.prefix, tokens=1)
    with engine.expecting(failed=1):
        engine.ask([*engine.prefix, BAD_TOKEN, 12])
    drop_local_cache(engine, memory)
    expect(engine.cached_tokens(*engine.ask(engine.prefix, tokens=1)), 32, "loaded tokens")


def test_a_bad_request_does_not_stop_the_loads_of_its_sound_prefix(cpu_host):
    options = options_for(cpu_host, "dense", kv_transfer_config=connector_config(OFFLOADING))
    arguments = cpu_host.model("dense"), options, bad_token_after_a_stored_prefix
    cpu_host.run(run, *arguments, environment=RECOVER)


@pytest.mark.parametrize(
    ("connector", "setting"),
    [
        pytest.param(OFFLOADING, RECOVER, marks=pytest.mark.hooks),
        pytest.param(SIMPLE, ABORT, marks=pytest.mark.slow),
    ],
)
def test_a_nan_that_was_loaded_is_not_loaded_again(cpu_host, connector, setting):
    options = options_for(cpu_host, "dense", kv_transfer_config=connector_config(connector))
    cpu_host.run(run, cpu_host.model("dense"), options, nan_in_the_store, environment=setting)
    assert "which the KV connector loaded" in cpu_host.last_log


def nan_in_the_first_chunk(engine, memory):
    """The step with the NaN has already asked for its stores. No later one may ask for more."""
    with engine.expecting(aborted=1):
        engine.ask([BAD_TOKEN, *engine.prefix])
    drop_local_cache(engine, memory)
    expect(memory.counts["stores"], 0, "stores")


@pytest.mark.slow
@pytest.mark.parametrize("connector", [OFFLOADING, SIMPLE])
def test_a_request_that_ends_with_a_nan_stores_nothing_more(cpu_host, connector):
    options = options_for(cpu_host, "dense", kv_transfer_config=connector_config(connector))
    options |= {"enable_chunked_prefill": True, "max_num_batched_tokens": 15}
    cpu_host.run(run, cpu_host.model("dense"), options, nan_in_the_first_chunk, environment=ABORT)
