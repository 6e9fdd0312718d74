"""What can go wrong in an engine, and what must follow. These functions run in a `Host`.

Each case first asks its questions of the sound engine, and judges by those answers.
"""

import pytest
import torch

import kvscrub
from kvscrub.plugin.engine.recovery.restarts import MOST_RECOMPUTATIONS
from tests.engines import nans, scenarios
from tests.engines.nan_engine import TOLERANCE, expect
from tests.engines.nans import BAD_TOKEN
from tests.engines.releases import RELEASE

BYSTANDER = scenarios.random_prompt(2, 6)
SEEDED = {"temperature": 1.0, "seed": 7}


def damaged_prefix(engine, layer=None, value=float("nan"), recovered=2):
    """Two requests share it, and a third in the same batch does not."""
    prompts = [engine.prefix, [*engine.prefix, 11], BYSTANDER]
    engine.ask(engine.prefix, tokens=1)
    cached = nans.cached_blocks(engine.driver, layer or engine.attention)
    clean = engine.ask(*prompts)
    hit = engine.cached_tokens(clean[0])
    assert hit, "the prefix must hit"
    # A recurrent layer keeps only the state at the end of the hit.
    last = cached[min(hit // engine.block_size, len(cached)) - 1]
    nans.damage_in(engine.driver, layer or engine.attention, [last], value)
    with engine.expecting(recovered=recovered):
        engine.expect_same(engine.ask(*prompts), clean)
    with engine.expecting():
        again = engine.ask(engine.prefix)
    engine.expect_same(again, clean[:1])
    expect(engine.cached_tokens(again[0]), hit, "the hit afterwards")


def damaged_saved_state(engine):
    # vLLM 0.32 admits two hits on one state in separate steps, so the second never gets it.
    recovered = 1 if RELEASE == (0, 32) else 2
    damaged_prefix(engine, engine.driver.layer_named("mixer"), recovered=recovered)


def huge_value_in_prefix(engine):
    """The search finds the NaN only in the blocks that were computed from that one."""
    damaged_prefix(engine, value=3e38)


def damage_in_mid_decode(engine, layer=None, **options):
    """It is the second request of the batch, so its rows come after the first one's drafts."""
    layer, prompts = layer or engine.attention, [BYSTANDER, [11, 12, 11, 13, 12]]
    clean = engine.ask(*prompts, tokens=7, **options)
    with engine.expecting(recovered=1):
        names = [engine.add(prompt, 7, **options) for prompt in prompts]
        engine.driver.step_until(lambda: engine.driver.tokens(names[1]))
        nans.damage_in(engine.driver, layer, engine.driver.blocks_of(names[1], layer))
        engine.finish()
    engine.expect_same(names, clean)


def damage_in_mid_decode_with_seeds(engine):
    damage_in_mid_decode(engine, **SEEDED)


def damage_in_repetitive_text(engine):
    """With so few tokens, an n-gram drafter has drafts, and some drafts are accepted."""
    damage_in_mid_decode(engine, allowed_token_ids=[11, 12, BYSTANDER[0]])


def damage_in_the_drafters_cache(engine):
    """The target's logits stay finite, so nothing is recomputed."""
    drafter = max(engine.driver.layers)
    clean = engine.ask(BYSTANDER, tokens=6)
    with engine.expecting():
        name = engine.add(BYSTANDER, tokens=6)
        engine.driver.step_until(lambda: engine.driver.tokens(name))
        nans.damage_in(engine.driver, drafter, engine.driver.blocks_of(name, drafter))
        engine.finish()
    engine.expect_same([name], clean)
    kvscrub.reset(engine.driver.llm)


def nan_in_the_drafters_logits(engine):
    """A greedy draft would hide it, and vLLM's sampled drafts do not run under the interpreter."""
    runner = engine.driver.worker.model_runner
    model = (getattr(runner, "speculator", None) or runner.drafter).model
    hidden = torch.full((2, model.config.hidden_size), torch.nan, dtype=runner.dtype)
    with torch.inference_mode():
        logits = model.compute_logits(hidden.to(runner.device))
    expect(logits.isnan().sum().item(), 0, "NaNs in the drafter's logits")


def damaged_hit_that_the_window_has_left(engine):
    """Older releases free the first block for the next step, before this step's NaN is known."""
    longer = engine.prefix + scenarios.random_prompt(3, 3 * engine.block_size)
    clean = engine.ask(longer, engine.prefix, tokens=1)
    kvscrub.reset(engine.driver.llm)
    engine.ask(engine.prefix, tokens=1)
    cached = nans.cached_blocks(engine.driver, engine.attention)
    nans.damage_in(engine.driver, engine.attention, cached)
    with engine.expecting(recovered=1):
        engine.expect_same(engine.ask(longer, tokens=1), clean[:1])
    with engine.expecting():
        engine.expect_same(engine.ask(engine.prefix, tokens=1), clean[1:])


def damaged_running_state(engine):
    damage_in_mid_decode(engine, engine.driver.layer_named("mixer"))


def damaged_state_that_a_preemption_would_cache(engine):
    """vLLM hashes the state at the last block boundary of a decode when it frees the request."""
    mixer, prompt = engine.driver.layer_named("mixer"), engine.prefix[: engine.block_size - 2]
    with engine.expecting(aborted=1):
        name = engine.add(prompt, tokens=9)
        engine.driver.step_until(lambda: len(engine.driver.tokens(name)) > 3)
        nans.damage_in(engine.driver, mixer, engine.driver.blocks_of(name, mixer))
        engine.finish()
    expect(nans.blocks_with_nan(engine.driver) & engine.driver.cached, set(), "cached with a NaN")


def bad_token(engine, outcome="failed", blocks_after=1):
    """It follows a sound prefix, which must stay cached however often it is sent."""
    engine.ask(engine.prefix, tokens=1)
    clean = engine.ask(engine.prefix, BYSTANDER)
    hit = engine.cached_tokens(clean[0])
    bad_prompt = [*engine.prefix, BAD_TOKEN, *[12] * blocks_after * engine.block_size]
    for _ in range(2):
        with engine.expecting(**{outcome: 1}):
            bad, bystander = engine.ask(bad_prompt, BYSTANDER)
        expect(engine.ending(bad), ("error", []), bad)
        engine.expect_same([bystander], clean[1:])
    expect(engine.cached_tokens(*engine.ask(engine.prefix, tokens=1)), hit, "the sound hit")


def bad_token_at_the_end(engine):
    """For a cache of integers, in which a NaN from an earlier token can become a number."""
    bad_token(engine, blocks_after=0)


def bad_token_in_mid_decode(engine):
    """The tokens before it are sound, the bad token itself too."""
    with engine.expecting(failed=1):
        (name,) = engine.ask(BYSTANDER, tokens=5, allowed_token_ids=[BAD_TOKEN])
    expect(engine.ending(name), ("error", [BAD_TOKEN]), name)


def storm(engine):
    clean = engine.ask(BYSTANDER)
    prompts = [[10 + i // 2, BAD_TOKEN, *[12] * (engine.block_size + i % 2)] for i in range(6)]
    with engine.expecting(failed=len(prompts)):
        for name in engine.ask(*prompts):
            expect(engine.ending(name), ("error", []), name)
    engine.expect_same(engine.ask(BYSTANDER), clean)
    pool = engine.driver.pool
    expect(pool.get_num_free_blocks(), pool.num_gpu_blocks - 1, "free blocks")


def failure_in_a_step_that_sends_log_probabilities(engine):
    """From 0.36 a step's log-probabilities are one batch, indexed by the step's outputs."""
    clean = engine.ask(BYSTANDER, tokens=8)
    with engine.expecting(failed=2):
        first, bystander, last = engine.ask([BAD_TOKEN, 11], BYSTANDER, [BAD_TOKEN, 12], tokens=8)
    for name in (first, last):
        expect(engine.ending(name), ("error", []), name)
        expect(engine.driver.answer(name), ([], []), name)
    engine.expect_same([bystander], clean)


def bad_token_aborts(engine):
    bad_token(engine, "aborted")


def damaged_prefix_aborts_one_request(engine):
    clean = engine.ask(engine.prefix)
    first, second = nans.cached_blocks(engine.driver, engine.attention)
    nans.damage_in(engine.driver, engine.attention, [second])
    with engine.expecting(aborted=1):
        expect(engine.ending(*engine.ask(engine.prefix)), ("error", []), "the first hit")
    expect(engine.driver.cached, {first}, "cached")
    engine.expect_same(engine.ask(engine.prefix), clean)


def nan_in_the_logits_alone_aborts(engine):
    engine.ask(engine.prefix, tokens=1)
    cached, head = engine.driver.cached, engine.driver.worker.model_runner.model.logits_processor
    hook = head.register_forward_hook(lambda module, inputs, logits: logits * float("nan"))
    with hook, engine.expecting(aborted=1):
        engine.ask(engine.prefix)
    expect(engine.driver.cached, cached, "cached")


def nan_while_a_session_waits_for_input(engine):
    """It is in the step that an asynchronous scheduler runs after the turn's last token."""
    from vllm.v1.request import Request

    core, tokens = engine.driver.core, []

    def add_turn(prompt, length, **options):
        sampling, hasher = scenarios.greedy(length, **options), core.request_block_hasher
        core.add_request(
            Request("session", prompt, sampling, None, block_hasher=hasher, resumable=True)
        )

    def run(steps):
        for _ in range(steps):
            outputs, has_run = core.step_fn()
            core.post_step(has_run)
            for each in (outputs or {}).values():
                tokens.extend(token for output in each.outputs for token in output.new_token_ids)

    first, clean = map(engine.driver.tokens, engine.ask([11, 12, 13], [11, 12, 13, 14], tokens=2))
    with engine.expecting(recovered=1):
        add_turn([11, 12, 13], 9, stop_token_ids=first[:1])
        run(1)
        nans.damage_in(
            engine.driver, engine.attention, engine.driver.blocks_of("session", engine.attention)
        )
        run(3)
        add_turn([14], 2)
        run(10)
    expect(tokens, first[:1] + clean, "the session's tokens")
    core.abort_requests(["session"])


def damage_under_a_grammar(engine):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="[a-f][g-m][n-z][A-F][G-M][N-Z][a-f]{9}")
    damage_in_mid_decode(engine, structured_outputs=grammar)


def damaged_prefix_with_several_answers(engine):
    from vllm.sampling_params import RequestOutputKind

    def answers():
        (name,) = engine.ask(engine.prefix, n=3, output_kind=RequestOutputKind.FINAL_ONLY, **SEEDED)
        return [list(answer.token_ids) for answer in engine.driver.outputs[name].outputs]

    clean = answers()
    nans.damage_in(engine.driver, engine.attention, sorted(engine.driver.cached))
    with engine.expecting(recovered=3):
        expect(answers(), clean, "the answers")


def damage_between_chunks_with_prompt_log_probabilities(engine):
    """The first chunks are in the prefix cache before the request has sampled a token."""

    def of_prompt(name):
        steps = zip(engine.prefix, engine.driver.outputs[name].prompt_logprobs, strict=True)
        return [choices[token].logprob for token, choices in steps if choices]

    (clean,) = engine.ask(engine.prefix, prompt_logprobs=0)
    for chunks in (1, 2):
        with engine.expecting(recovered=1):
            name = engine.add(engine.prefix, prompt_logprobs=0)
            for _ in range(chunks):
                engine.driver.step()
            blocks = engine.driver.blocks_of(name, engine.attention)
            nans.damage_in(engine.driver, engine.attention, list(blocks))
            engine.finish()
        engine.expect_same([name], [clean])
        expect(of_prompt(name), pytest.approx(of_prompt(clean), abs=TOLERANCE), "of the prompt")


def nan_in_the_null_block(engine):
    nans.damage_in(engine.driver, engine.attention, [0])
    damage_in_mid_decode(engine)


def damage_before_every_token(engine):
    with engine.expecting(recovered=MOST_RECOMPUTATIONS, failed=1):
        name = engine.add(BYSTANDER[:2], tokens=60)
        while not engine.driver.tokens(name) or not engine.driver.outputs[name].finished:
            before = engine.driver.tokens(name)
            engine.driver.step()
            if engine.driver.tokens(name) != before:
                blocks = engine.driver.blocks_of(name, engine.attention)
                # A NaN in a full block would fail its checksum, and end the request at once.
                length = len(engine.driver.tokens(name)) + 1
                last = blocks[length // engine.block_size :]
                nans.damage_in(engine.driver, engine.attention, last)
    expect(engine.ending(name)[0], "error", name)
    engine.finish()


def abort_during_the_recomputation(engine):
    with engine.expecting(cancelled=1):
        name = engine.add([BAD_TOKEN, 11])
        engine.driver.step_until(
            lambda: any(r.num_preemptions for r in engine.driver.scheduler.requests.values())
        )
        engine.driver.abort(name)
        engine.ask(BYSTANDER, tokens=1)


EVERY_MODEL = [damaged_prefix, damage_in_mid_decode, bad_token, storm]
NOT_GREEDY = [
    damage_in_mid_decode_with_seeds,
    damage_under_a_grammar,
    damaged_prefix_with_several_answers,
]
