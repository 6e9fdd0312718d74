"""A request never reads a block that has left its window, whoever has that block now."""

import functools
import pickle
from collections import deque
from functools import partial
from pathlib import Path

import pytest
import transformers

from tests.engines import models, nans, scenarios
from tests.engines.driver import driving
from tests.engines.releases import RELEASE, RUNNERS, selecting

every_runner = pytest.mark.parametrize("runner", RUNNERS)
# For time. The test of drafts in flight checks both runners' tables in every run.
first_runner = pytest.mark.parametrize(
    "runner", [RUNNERS[0], *(pytest.param(one, marks=pytest.mark.slow) for one in RUNNERS[1:])]
)
TORCH = {"KVSCRUB_BACKEND": "torch"}
# The kernel masks the values outside the window, but not their scales.
SCALED_WINDOW = {
    "hf_overrides": {"sliding_window": 32},
    "kv_cache_dtype": "int8_per_token_head",
    "enable_prefix_caching": False,
}
PROMPT = scenarios.random_prompt(1, 50)


def hand_out_next(engine, block_id):
    queue, block = engine.pool.free_block_queue, engine.pool.blocks[block_id]
    others = [one for one in queue.popleft_n(queue.num_free_blocks) if one is not block]
    queue.append_n([block, *others])


def answer_alone_and_beside_a_nan(model, options):
    with driving(nans.with_bad_token(model), options, watched=False) as engine:
        # In its first step each layer sets all its scales to one, over the other group's too.
        engine.ask(PROMPT[:1], 1)
        engine.add("alone", PROMPT, 3, logprobs=0)
        engine.finish()

        engine.add("A", PROMPT, 3, logprobs=0)
        engine.step_until(lambda: engine.tokens("A"))
        window = engine.layer_named("layers.0")
        first_block = engine.blocks_of("A", window)[0]
        engine.step_until(lambda: first_block not in engine.held)
        hand_out_next(engine, first_block)
        engine.add("B", [nans.BAD_TOKEN] * 2, 2)
        with pytest.MonkeyPatch.context() as patches:
            # Triton's interpreter raises where a device would sample any token from a row of NaN.
            model = engine.worker.model_runner.model
            logits = model.compute_logits
            patches.setattr(model, "compute_logits", lambda *args: logits(*args).nan_to_num())
            engine.step()
        assert first_block in engine.blocks_of("B", window)
        return engine.answer("alone"), engine.answer("A")


@pytest.mark.hooks
@first_runner
def test_a_nan_in_a_block_that_has_left_the_window_changes_nothing(cpu_host, runner):
    arguments = cpu_host.model("windowed"), cpu_host.engine_defaults | SCALED_WINDOW
    alone, beside = cpu_host.run(
        answer_alone_and_beside_a_nan,
        *arguments,
        environment=selecting(runner) | TORCH | nans.UNCHECKED,
    )
    assert beside == (alone[0], pytest.approx(alone[1], abs=1e-4))


class TableWatcher:
    """Checks the table that the first layer's kernel is given against the scheduler's."""

    def __init__(self, engine, kernel_blocks):
        layer = self._layer = engine.layer_named("layers.0")
        groups = engine.scheduler.kv_cache_config.kv_cache_groups
        group = [layer in group.layer_names for group in groups].index(True)
        schedule, manager = engine.scheduler.schedule, engine.scheduler.kv_cache_manager
        self._kernel_blocks, self._steps, self.most_freed = kernel_blocks, deque(), 0

        def schedule_and_note(*args):
            step = schedule(*args)
            if ids := step.num_scheduled_tokens:
                self._steps.append([manager.get_block_ids(one)[group] for one in ids])
            # A worker in another process gets it this way.
            return pickle.loads(pickle.dumps(step))

        engine.scheduler.schedule = schedule_and_note
        impl = engine.layers[layer].impl
        impl.forward = partial(self._check_then_attend, impl.forward)

    def _check_then_attend(self, forward, *args, **kwargs):
        from vllm.forward_context import get_forward_context

        table = get_forward_context().attn_metadata[self._layer].block_table
        rows = (table // self._kernel_blocks).tolist()
        for blocks in self._steps.popleft():
            expected = [block for block in blocks for _ in range(self._kernel_blocks)]
            (row,) = [row for row in rows if row[len(expected) - 1] == expected[-1]]
            row = row[: len(expected)]
            # From 0.33 the V2 runner also leaves out what the scheduler is about to free.
            ahead = row.count(0) if RELEASE >= (0, 33) and not row[0] else 0
            assert row == [0] * ahead + expected[ahead:]
            self.most_freed = max(self.most_freed, blocks.count(0))
        return forward(*args, **kwargs)


# With 32 tokens to a block and a window of 20, these free their first blocks in different steps.
LONG_PROMPTS = [scenarios.random_prompt(seed, length) for seed, length in [(2, 92), (3, 60)]]
LONG_ANSWER = 7


def watch_tables(model, options):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    with pytest.MonkeyPatch.context() as patches:
        only_16 = staticmethod(lambda *spec: [16])
        patches.setattr(TritonAttentionBackend, "get_supported_kernel_block_sizes", only_16)
        with driving(model, options, watched=False) as engine:
            watcher = TableWatcher(engine, kernel_blocks=2)
            for number, prompt in enumerate(LONG_PROMPTS):
                engine.add(str(number), prompt, LONG_ANSWER)
            engine.finish()
            return watcher.most_freed, [engine.tokens("0"), engine.tokens("1")]


@functools.cache
def answer_with_all_blocks_kept(model, **options):
    with scenarios.engine(model, options | {"disable_hybrid_kv_cache_manager": True}) as llm:
        arrivals = [(0, prompt, LONG_ANSWER) for prompt in LONG_PROMPTS]
        return scenarios.answers_of(scenarios.generate_staggered(llm, arrivals))


@pytest.mark.hooks
@every_runner
def test_the_tables_follow_the_scheduler_with_drafts_in_flight_and_split_blocks(host, runner):
    drafter = {"method": "eagle", "model": host.model("narrow_eagle"), "num_speculative_tokens": 2}
    if host.has_gpu:
        drafter["attention_backend"] = host.engine_defaults["attention_backend"]
    plain = host.engine_defaults | {"max_model_len": 112, "num_gpu_blocks_override": 28}
    options = plain | {
        "block_size": 32,
        "max_num_batched_tokens": 64,
        "speculative_config": drafter,
        "async_scheduling": True,
    }
    model, environment = host.model("windowed"), selecting(runner) | TORCH
    most_freed, answers = host.run(watch_tables, model, options, environment=environment)
    assert most_freed == 2
    if runner == "V1" and RELEASE < (0, 25) and not host.has_gpu:
        return  # With drafts in flight, that runner's answers are wrong on the CPU in stock too.
    assert answers == host.run(answer_with_all_blocks_kept, model, **plain, environment=environment)


def watch_a_reference_window(parent, options):
    """Reference sliding window attention keeps the prompt, and frees the blocks that follow it."""
    folder = Path(parent, "reference_window")
    without_mla = {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "first_k_dense_replace": 2}
    config = transformers.DeepseekV3Config(**models.COMMON | without_mla, rswa_window=2)
    config.architectures = ["DeepseekForCausalLM"]
    config.save_pretrained(folder)
    with driving(str(folder), options | {"load_format": "dummy"}, watched=False) as engine:
        watcher = TableWatcher(engine, kernel_blocks=1)
        engine.ask(PROMPT[:16], 21)
        return watcher.most_freed


@pytest.mark.skipif(RELEASE < (0, 25), reason="this release has no such attention")
@first_runner
def test_the_gap_behind_a_reference_windows_prompt(cpu_host, runner):
    arguments = cpu_host.models, cpu_host.engine_defaults
    environment = selecting(runner) | TORCH
    assert cpu_host.run(watch_a_reference_window, *arguments, environment=environment) == 1
