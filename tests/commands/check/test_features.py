"""Each feature's trial passes on a sound engine, and fails if that feature is broken."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import transformers

import kvscrub
from kvscrub.commands.check import options as check_options
from kvscrub.commands.check.program import make_tiny_hybrid
from kvscrub.commands.check.prompts import Prompts
from kvscrub.harness.engine_flags import read_flags
from kvscrub.harness.interpreter import ENGINE_DEFAULTS
from kvscrub.harness.tiny_model import save_random_model
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.settings import OnNan
from tests.engines import models, scenarios
from tests.engines.nans import ABORT, RECOVER, WITHOUT_SEARCH
from tests.engines.offloading import OFFLOADING, connector_config, offload_to_host_memory
from tests.engines.releases import needs_0_36
from tests.plugin.tenants.test_forget import without_compiled_experts

ROOMY = ENGINE_DEFAULTS | {"num_gpu_blocks_override": 40}
MAY_CORRUPT = {"KVSCRUB_VERIFY": "on"}
"""For the faults that leave a zeroed block in the prefix cache, which a checksum then shows."""


class Bench:
    """One engine, on which a test breaks something and then runs one trial."""

    def __init__(self, llm):
        from kvscrub.commands.check import erasure_trials, nan_trials
        from kvscrub.commands.check.check_engine import CheckEngine

        self.llm, self.engine = llm, CheckEngine(llm)
        self.pool = self.engine.scheduler.kv_cache_manager.block_pool
        self.erasure_trials, self.nan_trials = erasure_trials, nan_trials
        (worker,), prompts = kvscrub.status(llm), Prompts(llm)
        erasure = erasure_trials.ErasureTrials(self.engine, prompts, worker["retention_seconds"])
        recovery = nan_trials.RecoveryTrials(self.engine, prompts, OnNan(worker["on_nan"]), 0)
        self._trials = {
            "forget": erasure.try_forget,
            "reset": erasure.try_reset,
            "audit": erasure.try_audit,
            "retention": erasure.try_retention,
            "recovery": recovery.try_visible_nan,
            "hidden_nan": recovery.try_hidden_nan,
            "failed_request": partial(nan_trials.try_failing_neighbour, self.engine, prompts, 0),
        }

    def expect(self, name, outcome, words="", fault=None):
        from kvscrub.commands.check.features import FeatureTrials

        features = FeatureTrials(self.engine, kvscrub.status(self.llm), print)
        with pytest.MonkeyPatch.context() as patches:
            if fault:
                fault(self, patches)
            trial = features.run(self._trials[name])
        assert trial["outcome"] == outcome, (name, trial)
        assert words in trial["detail"], (name, trial)


@contextmanager
def bench_of(model, options):
    with scenarios.engine(model, options) as llm, pytest.MonkeyPatch.context() as patches:
        # The check's own shim for this would outlast the test.
        patches.setattr(np, "nanargmax", np.argmax)
        # These engines have no noise to rule out.
        patches.setattr("kvscrub.commands.check.answers._RUNS_TO_CONFIRM", 1)
        yield Bench(llm)


def run_on_bench(model, options, expectations):
    with bench_of(model, options) as bench:
        for expectation in expectations:
            bench.expect(*expectation)


def evict_nothing(bench, patches):
    patches.setattr(bench.pool, "evict_blocks", lambda block_ids: None)


def zero_no_freed_block(bench, patches):
    patches.setattr(RunnerZeroer, "zero_freed", lambda *args, **kwargs: 0)


def forget_another_salt(bench, patches):
    """As when vLLM has rewritten the salt before kvscrub reads it."""
    patches.setattr(bench.erasure_trials, "forget", lambda llm, salt: kvscrub.forget(llm, "other"))


def forget_everyone(bench, patches):
    def forget(llm, salt):
        bench.engine.zero_cache()
        return kvscrub.forget(llm, salt)

    patches.setattr(bench.erasure_trials, "forget", forget)


def name_no_store(bench, patches):
    def forget(llm, salt):
        return kvscrub.forget(llm, salt) | {"not_reached": []}

    patches.setattr(bench.erasure_trials, "forget", forget)


def reset_no_bytes(bench, patches):
    patches.setattr(RunnerZeroer, "clear_all", lambda *args, **kwargs: 0)


def keep_the_hashes(bench, patches):
    patches.setattr(bench.pool, "reset_prefix_cache", lambda: True)


def use_few_blocks(bench, patches):
    """As in an accelerator's pool, most of which the check sets aside."""
    patches.setattr("kvscrub.commands.check.check_engine._WORKING_BLOCKS", 8)


def audit_without(key, bench, patches):
    patches.setattr(bench.erasure_trials, "audit", lambda llm: kvscrub.audit(llm) | {key: []})


def test_forget_reset_and_audit(cpu_host):
    expectations = [
        ("forget", "passed", "the prefix hit was gone"),
        ("forget", "failed", "bytes remained and the prompt still hit", forget_another_salt),
        ("forget", "failed", "the forget, the prompt still hit", evict_nothing),
        ("forget", "failed", "non-zero bytes remained", zero_no_freed_block),
        ("forget", "failed", "another tenant's cached blocks", forget_everyone),
        ("reset", "passed", "the prefix hit was gone", use_few_blocks),
        ("reset", "failed", "non-zero bytes remained", reset_no_bytes),
        ("reset", "failed", "the reset, the prompt still hit", keep_the_hashes),
        ("audit", "passed", "and the one cached block with NaN"),
        ("audit", "failed", "free blocks with data", partial(audit_without, "free_with_data")),
        ("audit", "failed", "cached blocks with NaN", partial(audit_without, "non_finite")),
    ]
    cpu_host.run(
        run_on_bench, cpu_host.model("dense"), ROOMY, expectations, environment=MAY_CORRUPT
    )


def wait_for_no_longer(bench, patches):
    patches.setattr(bench.erasure_trials, "_LONGEST_RETENTION_SECONDS", 0.1)


@pytest.mark.slow
def test_retention(cpu_host):
    expectations = [
        ("retention", "passed", "the prefix hit was gone"),
        ("retention", "failed", "the prompt still hit", evict_nothing),
        ("retention", "not measured", "KVSCRUB_RETENTION=2s", wait_for_no_longer),
    ]
    arguments = cpu_host.model("dense"), ROOMY, expectations
    cpu_host.run(run_on_bench, *arguments, environment=MAY_CORRUPT | {"KVSCRUB_RETENTION": "500ms"})


def spread_nan_over_the_batch(bench, patches):
    """As a scale would that is computed over the whole batch."""

    def spread(worker):
        embedding = worker.model_runner.get_model().model.embed_tokens
        embed = embedding.forward
        patches.setattr(embedding, "forward", lambda ids: embed(ids) + 0 * embed(ids).sum())

    bench.llm.collective_rpc(spread)


def crash_on_an_error(bench, patches):
    processor = bench.llm.llm_engine.output_processor
    process = processor.process_outputs

    def process_or_crash(outputs, *args, **kwargs):
        if len(outputs) > 1 and any(output.stop_reason for output in outputs):
            raise IndexError("no log-probabilities for this output")
        return process(outputs, *args, **kwargs)

    patches.setattr(processor, "process_outputs", process_or_crash)


def with_tied_embeddings(scratch):
    config = transformers.LlamaConfig(**models.COMMON | {"tie_word_embeddings": True})
    save_random_model(config, Path(scratch, "tied"))
    return str(Path(scratch, "tied"))


def test_nan_handling_in_a_model_whose_logits_come_from_its_embeddings(cpu_host, tmp_path):
    expectations = [
        ("recovery", "passed"),
        ("recovery", "failed", "the same prompt met a NaN again", evict_nothing),
        ("hidden_nan", "not measured", "searches only 0 of this engine's 2 attention layers"),
        ("failed_request", "passed"),
        ("failed_request", "failed", "next to one with a NaN got", spread_nan_over_the_batch),
        ("failed_request", "failed", "crashed (IndexError: no log-prob", crash_on_an_error),
    ]
    arguments = cpu_host.run(with_tied_embeddings, tmp_path), ROOMY, expectations
    cpu_host.run(run_on_bench, *arguments, environment=RECOVER | WITHOUT_SEARCH)


def keep_finite_checkpoints(bench, patches):
    """No request holds a prefill checkpoint."""
    evict, blocks = bench.pool.evict_blocks, bench.pool.blocks
    patches.setattr(
        bench.pool, "evict_blocks", lambda ids: evict({i for i in ids if blocks[i].ref_cnt})
    )


def on_the_tiny_hybrid(scratch, expectations):
    options = ROOMY | make_tiny_hybrid({"scratch": scratch, "interpreted": True})
    with bench_of(options.pop("model"), options) as bench:
        reply = bench.engine.run_request([9] * bench.engine.shortest_prompt_that_hits, tokens=1)
        # One attention block, and a checkpoint that is in no block table.
        assert sorted(bench.engine.cached_among(reply.blocks).values()) == [0, 1]
        assert reply.exposure.received_bytes == bench.engine.residue(reply.blocks)["used_bytes"]
        for expectation in expectations:
            bench.expect(*expectation)


@needs_0_36
@pytest.mark.slow
def test_a_checkpoint_that_was_computed_from_a_hidden_nan(cpu_host, tmp_path):
    """The test of the command has `recover` on this model."""
    expectations = [
        ("hidden_nan", "failed", "same prompt got a wrong answer", keep_finite_checkpoints),
        ("hidden_nan", "passed"),
    ]
    cpu_host.run(on_the_tiny_hybrid, str(tmp_path), expectations, environment=ABORT)


def with_offloading(model, expectations):
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches).is_hurried = True
        # As with a plugin's manager, from which kvscrub cannot delete.
        patches.setattr("kvscrub.plugin.compat.connectors.has_offloading_pool", lambda one: False)
        options = ROOMY | {"kv_transfer_config": connector_config(OFFLOADING)}
        run_on_bench(model, options, expectations)


@pytest.mark.slow
def test_a_hit_in_a_connectors_store_is_excused_if_the_receipt_names_it(cpu_host):
    expectations = [
        ("forget", "passed"),
        ("forget", "failed", "the receipt does not say so", name_no_store),
        ("reset", "passed"),
    ]
    cpu_host.run(with_offloading, cpu_host.model("dense"), expectations)


def with_an_object_store(model, expectations):
    flags = [
        "--enable-return-routed-experts",
        "--aux-output-config.object_key_prefix=run",
        "--aux-output-config.object_store=the_users.Store",
        '--aux-output-config.object_store_extra_config={"config_path": "store.json"}',
    ]
    arguments, _ = read_flags({"engine_flags": [model, *flags], "interpreted": True}, None)
    assert check_options.drop_shared_options(arguments) == ["--aux-output-config.object_store"]
    assert arguments.aux_output_config.object_key_prefix == "run"
    options = ROOMY | {"aux_output_config": arguments.aux_output_config}
    with without_compiled_experts():
        run_on_bench(model, options, expectations)


@needs_0_36
@pytest.mark.slow
def test_a_salt_that_vllm_rewrites_for_an_object_store(cpu_host):
    expectations = [
        ("forget", "passed", "the prefix hit was gone"),
        ("forget", "failed", "the receipt does not say so", name_no_store),
    ]
    cpu_host.run(with_an_object_store, cpu_host.model("mixture_of_experts"), expectations)
