"""What can go wrong in a cache, one case to a function. Each takes a `CheckedEngine`."""

import pytest

import kvscrub
from kvscrub.plugin.worker import reads
from tests.engines import nans, scenarios
from tests.engines.nan_engine import expect


def cache_prefix(engine, layer=None):
    """Return the cold answer to the engine's prefix, and the blocks that it leaves cached."""
    cold = engine.ask(engine.prefix, tokens=2)
    return cold, nans.cached_blocks(engine.driver, layer or engine.attention)


def other_prompts_block(engine, layer=None):
    layer = layer or engine.attention
    before = set(nans.cached_blocks(engine.driver, layer))
    engine.ask(scenarios.random_prompt(7, len(engine.prefix)), tokens=1)
    return next(i for i in nans.cached_blocks(engine.driver, layer) if i not in before)


def hit_with_another_prompts_bytes(engine):
    cold, blocks = cache_prefix(engine)
    engine.mix_up(other_prompts_block(engine), blocks[-1])
    with engine.finding(hit=1):
        names = engine.ask(engine.prefix, engine.prefix, tokens=2)
    engine.expect_same(names, cold * 2)
    with engine.finding():
        (again,) = engine.ask(engine.prefix, tokens=2)
    expect(engine.cached_tokens(again), 2 * engine.block_size, "the hit after the repair")
    engine.expect_same([again], cold)


def saved_state_with_another_prompts_bytes(engine):
    mixer = engine.driver.layer_named("mixer")
    cold, states = cache_prefix(engine, mixer)
    engine.mix_up(other_prompts_block(engine, mixer), states[-1], mixer)
    with engine.finding(hit=1):
        engine.expect_same(engine.ask(engine.prefix, tokens=2), cold)


def shared_hit_is_read_once(engine):
    cache_prefix(engine)
    with engine.counting("verified_blocks", hit=2):
        engine.ask(*[engine.prefix] * 3, tokens=1)


def damage_before_the_last_token(engine):
    """The step that samples it is known to be the last, so the check goes with that step."""
    name = engine.start(engine.prefix, 5)
    engine.flip_bit(engine.driver.blocks_of(name, engine.attention)[-2])
    with engine.finding(finish=1):
        engine.finish()
    engine.expect_error(name)


def damage_before_a_stop_token(engine):
    """Only that request's output waits, and each request keeps its own log-probabilities."""
    other_prompt = scenarios.random_prompt(4, engine.block_size + 2)
    cold, other_cold = engine.ask(engine.prefix, other_prompt, tokens=6)
    tokens = engine.driver.tokens(cold)
    stop_token = next(
        token for index, token in enumerate(tokens) if tokens.index(token) == index > 2
    )
    for is_damaged in (False, True):
        name = engine.add(engine.prefix, 20, stop_token_ids=[stop_token])
        other = engine.start(other_prompt, 6)
        if is_damaged:
            engine.flip_bit(engine.driver.blocks_of(name, engine.attention)[-2])
        with engine.finding(**{"finish": 1} if is_damaged else {}):
            engine.finish()
        engine.expect_same([other], [other_cold])
        if is_damaged:
            engine.expect_error(name)
        else:
            expect(engine.ending(name), ("stop", tokens[: tokens.index(stop_token) + 1]), name)
            expect(len(engine.driver.answer(name)[1]), tokens.index(stop_token) + 1, "logprobs")


def aborted_request_leaves_no_wrong_block(engine):
    """What it computed from the damage has sound checksums, and is hit again after the repair."""
    size, driver = engine.block_size, engine.driver
    prompt = scenarios.random_prompt(2, 2 * size - 3)
    other = other_prompts_block(engine)
    name = engine.start(prompt, 20)
    engine.mix_up(other, driver.blocks_of(name, engine.attention)[0])
    driver.step_until(lambda: len(driver.tokens(name)) > 5)
    longer = prompt + driver.tokens(name)
    with engine.finding(finish=1):
        driver.abort(name)
        engine.ask(prompt, tokens=1)
    warm = engine.ask(longer, tokens=2)
    kvscrub.reset(driver.llm)
    engine.expect_same(warm, engine.ask(longer, tokens=2))


def preempted_request_has_sent_wrong_tokens(engine):
    name = engine.start(engine.prefix, 8)
    engine.flip_bit(engine.driver.blocks_of(name, engine.attention)[-2])
    with engine.finding(finish=1):
        engine.driver.llm.reset_prefix_cache(reset_running_requests=True)
        engine.finish()
    engine.expect_error(name)


def hit_reveals_damage_in_a_running_request(engine):
    cold, _ = cache_prefix(engine)
    running = engine.start(engine.prefix, 20)
    engine.flip_bit(engine.driver.blocks_of(running, engine.attention)[-2])
    with engine.finding(hit=1):
        names = engine.ask(engine.prefix, tokens=2)
    engine.expect_same(names, cold)
    engine.expect_error(running)
    assert len(engine.driver.tokens(running)) < 10


def damage_that_leaves_the_window(engine):
    name = engine.start(scenarios.random_prompt(2, 2 * engine.block_size), 8)
    engine.flip_bit(engine.driver.blocks_of(name, engine.attention)[0])
    with engine.finding(finish=1):
        engine.finish()
    engine.expect_error(name)


def damage_between_chunks(engine):
    prompt = scenarios.random_prompt(2, 5 * engine.block_size)
    cold = engine.ask(prompt, tokens=2)
    kvscrub.reset(engine.driver.llm)
    other = other_prompts_block(engine)
    name = engine.add(prompt, 2)
    for _ in range(2):
        engine.driver.step()
    engine.mix_up(other, engine.driver.blocks_of(name, engine.attention)[0])
    with engine.finding(scrub=1):
        engine.finish()
    engine.expect_same([name], cold)


def nan_on_top_of_finite_damage(engine):
    """Recomputing the request would keep the tokens that it has sent from the wrong bytes."""
    other = other_prompts_block(engine)
    name = engine.start(engine.prefix, 12)
    block = engine.driver.blocks_of(name, engine.attention)[0]
    engine.mix_up(other, block)
    engine.driver.step_until(lambda: len(engine.driver.tokens(name)) > 3)
    nans.damage_in(engine.driver, engine.attention, [block])
    with engine.finding(finish=1), engine.expecting(failed=1):
        engine.finish()
    engine.expect_error(name)


def nan_that_attention_hides_during_decoding(engine):
    """It is in the block that is being written, which has no checksum. Keep this case last."""
    nans.hide_from_logits(engine.driver.layers)
    name = engine.start(engine.prefix, 5)
    nans.damage_in(
        engine.driver, engine.attention, engine.driver.blocks_of(name, engine.attention)[-1:]
    )
    with engine.finding(finish=1):
        engine.finish()
    engine.expect_error(name)
    expect(nans.blocks_with_nan(engine.driver) & engine.driver.cached, set(), "cached with NaN")


def audit_finds_and_evicts(engine):
    cold, blocks = cache_prefix(engine)
    engine.flip_bit(blocks[0])
    with engine.finding(scrub=1):
        audit = kvscrub.audit(engine.driver.llm)
    finding = {"engine": 0, "rank": 0, "layers": [], "blocks": blocks[:1], "requests": []}
    expect(audit["corrupt"], [finding], "the audit")
    expect(audit["verified_blocks"], len(engine.driver.cached) + 1, "the verified blocks")
    assert blocks[0] not in engine.driver.cached
    engine.expect_same(engine.ask(engine.prefix, tokens=2), cold)


def audit_ends_a_running_request(engine):
    name = engine.start(engine.prefix, 30)
    engine.flip_bit(engine.driver.blocks_of(name, engine.attention)[-2])
    (finding,) = kvscrub.audit(engine.driver.llm)["corrupt"]
    assert [request.startswith(name) for request in finding["requests"]] == [True]
    engine.finish()
    engine.expect_error(name)
    assert len(engine.driver.tokens(name)) < 10


def sound_copy_of_an_evicted_block(engine):
    """Two requests compute the same prompt, each in blocks of its own, and only one is damaged."""
    (cold,) = engine.ask(engine.prefix, tokens=8)
    kvscrub.reset(engine.driver.llm)
    sound = engine.start(engine.prefix, 8)
    damaged = engine.start(engine.prefix, 4, skip_reading_prefix_cache=True)
    engine.flip_bit(engine.driver.blocks_of(damaged, engine.attention)[0])
    engine.finish()
    engine.expect_error(damaged)
    engine.expect_same([sound], [cold])


def front_end_asks_after_the_error(engine):
    """It has found a stop string meanwhile, and so ignores the request's later outputs."""
    name = engine.start(engine.prefix, 4)
    (request_id,) = engine.driver.scheduler.requests
    engine.flip_bit(engine.driver.blocks_of(name, engine.attention)[0])
    engine.finish()
    assert engine.driver.core.kvscrub_check_request(request_id) is False


def interrupted_check(engine):
    """Ctrl-C comes while the engine waits for a check, whose blocks had other owners before."""
    engine.ask(scenarios.random_prompt(5, len(engine.prefix)), tokens=1)
    engine.driver.scheduler.kv_cache_manager.evict_blocks(engine.driver.cached)
    queue = engine.driver.pool.free_block_queue
    # The request receives the blocks that were just used, whichever end they were freed to.
    used = [block for block in queue.get_all_free_blocks() if block.block_id in engine.driver.dirty]
    for block in queue.get_all_free_blocks():
        if block not in used:
            queue.remove(block)
            queue.append(block)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    name = engine.add(engine.prefix, 6)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(reads, "Readings", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.finish()
    with engine.finding():
        engine.driver.abort(name)
        engine.ask(engine.prefix, tokens=2)
