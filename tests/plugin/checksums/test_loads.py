"""A store returns the wrong bytes, and the answer is still that of an engine with no connector."""

import pytest

from tests.engines import scenarios
from tests.engines.releases import needs_0_36
from tests.plugin.checksums.stores import (
    BY_DEFAULT,
    FLIPPED,
    LENGTH,
    LONG,
    MIXED_UP,
    NEEDS_0_26,
    ONE_REQUEST,
    SLOW,
    STORES,
    UNKNOWN,
    UNWRITTEN,
    WORDS,
    engine,
    options_for,
    prompts_of,
    third_party,
)


def load_sound_then_damaged(model, options, folder, is_async, prompts, damage_store, how):
    with engine(model, options, folder, is_async) as one:
        other, prompt = prompts
        assert one.ask(other).hit_tokens == one.ask(prompt).hit_tokens == 0
        sound = one.ask(prompt)
        damage_store(one, how)
        damaged, again = one.ask(prompt), one.ask(prompt)
        one.memory.is_writing_nothing = False
        return sound, damaged, again, one.ask(other), one.driver.status["details"]["checksums"]


def log_lines(host):
    return [line for line in host.last_log.splitlines() if "kvscrub: corrupt block" in line]


def case(store, how, *marks, model="dense", length=LENGTH, **options):
    name = "-".join(map(str, [store, how, model, length, *options]))
    return pytest.param(store, how, model, length, options, marks=marks, id=name)


@pytest.mark.parametrize(
    ("store", "how", "model", "length", "options"),
    [
        case("offloading", MIXED_UP, LONG),
        case("offloading", FLIPPED, async_scheduling=True),
        case("offloading", UNWRITTEN, LONG),
        case("offloading", MIXED_UP, length=32),
        case("offloading", MIXED_UP, LONG, length=32, async_scheduling=True),
        case("offloading", FLIPPED, SLOW, model="mamba2_hybrid"),
        case("offloading", MIXED_UP, LONG, model="mamba2_hybrid", async_scheduling=True),
        case("offloading", MIXED_UP, LONG, model="sliding_window"),
        case("synchronous offloading", MIXED_UP, needs_0_36, LONG, async_scheduling=True),
        case("synchronous offloading", FLIPPED, needs_0_36, LONG, length=32),
        case("synchronous offloading", MIXED_UP, needs_0_36, LONG, model="mamba2_hybrid"),
        case("files", FLIPPED, NEEDS_0_26),
        case("files", MIXED_UP, NEEDS_0_26, LONG),
        case("files", UNWRITTEN, NEEDS_0_26, LONG),
        case("simple", MIXED_UP),
        case("simple", FLIPPED, LONG, async_scheduling=True),
        case("simple", UNWRITTEN, LONG, model="mamba2_hybrid"),
        case("example", FLIPPED, SLOW),
        case("example", MIXED_UP, LONG, async_scheduling=True),
        case("example", UNWRITTEN, LONG),
        case("multi", MIXED_UP, LONG),
        case("third party", MIXED_UP, LONG),
        case("third party", UNWRITTEN, LONG),
        case("synchronous third party", MIXED_UP),
        case("synchronous third party", UNWRITTEN, LONG, async_scheduling=True),
    ],
)
def test_a_damaged_load_is_recomputed_and_then_refused(
    cpu_host, cold, tmp_path, store, how, model, length, options
):
    store, prompts = STORES[store], prompts_of(length)
    right_for_other, right = cold(prompts, model)
    options = options_for(cpu_host, model, kv_transfer_config=store.config(tmp_path), **options)
    arguments = cpu_host.model(model), options, tmp_path, store.is_async, prompts, store.damage, how
    sound, damaged, again, other, status = cpu_host.run(
        load_sound_then_damaged, *arguments, environment=BY_DEFAULT
    )

    assert [one.answer for one in (sound, damaged, again)] == [right] * 3
    assert other.answer == right_for_other
    for result in sound, other:
        assert result.hit_tokens >= 31
        assert result.verified
        assert (result.corrupt, result.unverified) == (0, 0)
    assert damaged.corrupt
    assert (again.hit_tokens, again.corrupt) == (0, 0)
    (line,) = log_lines(cpu_host)
    assert "found after a load" in line
    assert f"the KV connector {store.name}" in line
    # An unknown connector's blocks are not cleared, so an unwritten one can hold anything.
    if (store.name, how) != (UNKNOWN, UNWRITTEN):
        assert [kind for kind, words in WORDS.items() if words in line] == [how] * (how != FLIPPED)
    checked = "checked only for" if store.name == UNKNOWN else "compared with"
    assert f"{store.name}'s loads are {checked}" in status


def load_nothing_into_used_blocks(model, options, folder, prompts):
    with engine(model, options, folder) as earlier:
        earlier.ask(prompts[0])
    with engine(model, options, folder) as one:
        one.memory.saved, one.memory.is_writing_nothing = earlier.memory.saved, True
        one.ask(prompts[1])
        return one.ask(prompts[0])


def test_a_load_that_leaves_another_requests_bytes_is_recomputed(cpu_host, cold, tmp_path):
    """The engine has never computed this prompt, and does not clear this connector's targets."""
    prompts = prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=third_party(tmp_path))
    arguments = cpu_host.model("dense"), options | ONE_REQUEST, tmp_path, prompts
    result = cpu_host.run(load_nothing_into_used_blocks, *arguments, environment=BY_DEFAULT)
    assert (result.answer, result.corrupt) == (cold(prompts)[0], 2)


def load_after_a_local_hit(model, options, folder, prompt, damage_store):
    with engine(model, options, folder) as one:
        one.ask(scenarios.random_prompt(9, LENGTH))
        one.ask(prompt)
        results = []
        for is_damaged in False, True:
            if is_damaged:
                damage_store(one, FLIPPED)
            # This computes the first block, with other rounding than the stored copy may have.
            one.ask(prompt[:18], skip_reading_prefix_cache=True)
            results.append(one.ask(prompt, keeps_hits=True))
        return results


@pytest.mark.parametrize("store", ["offloading", pytest.param("simple", marks=LONG)])
def test_a_load_after_a_local_hit(cpu_host, cold, tmp_path, store):
    store, prompts = STORES[store], prompts_of(LENGTH)
    options = options_for(cpu_host, "dense", kv_transfer_config=store.config(tmp_path))
    arguments = cpu_host.model("dense"), options, tmp_path, prompts[1], store.damage
    sound, damaged = cpu_host.run(load_after_a_local_hit, *arguments, environment=BY_DEFAULT)
    assert sound == (cold(prompts)[1], 32, 1, 0, 0)
    assert (damaged.answer, damaged.corrupt) == (cold(prompts)[1], 1)
