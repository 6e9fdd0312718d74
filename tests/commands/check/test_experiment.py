"""The experiment finds a real fault, and does not trust the plugin's own word."""

from functools import partial
from typing import get_args

import numpy as np
import pytest

from kvscrub.commands.check.findings import Feature, is_clean
from tests.engines import nans, scenarios
from tests.engines.releases import RELEASE

FOREIGN_ROWS = ("foreign_prefix", "late_write")


def short_experiment(model, options, prepare_worker=id, features=()):
    """Only the trials and rows in `features` are run, since each takes as long as all the rest."""
    from kvscrub.commands.check import experiment
    from kvscrub.commands.check.features import FeatureTrials

    try_feature, try_row = FeatureTrials._try, experiment.Experiment._if_measurable

    def try_row_if_chosen(self, key, measure):
        return None if key in FOREIGN_ROWS and key not in features else try_row(self, key, measure)

    def try_if_chosen(trials, name, *arguments):
        if name in features:
            try_feature(trials, name, *arguments)

    with scenarios.engine(model, options) as llm, pytest.MonkeyPatch.context() as patches:
        patches.setattr(experiment, "_PROMPT_LENGTHS", (1,))
        patches.setattr(experiment, "_TRAFFIC_LENGTHS", (5, 2))
        patches.setattr(FeatureTrials, "_try", try_if_chosen)
        patches.setattr(experiment.Experiment, "_if_measurable", try_row_if_chosen)
        # The check's own shim for this would outlast the test.
        patches.setattr(np, "nanargmax", np.argmax)
        llm.collective_rpc(prepare_worker)
        return experiment.Experiment(llm, print).run()


def leave_one_byte_of_each_block(worker):
    runner = worker.model_runner
    zeroer = getattr(runner, "kv_block_zeroer", None) or runner._kv_block_zeroer
    layer = next(iter(runner.compilation_config.static_forward_context.values()))
    clear = zeroer.zero_block_ids

    def clear_badly(block_ids):
        clear(block_ids)
        layer.kv_cache[(block_ids, *[-1] * (layer.kv_cache.ndim - 1))] = 2.0

    zeroer.zero_block_ids = runner._zero_block_ids = clear_badly


def test_one_stale_byte_is_found(cpu_host):
    findings = cpu_host.run(
        short_experiment,
        cpu_host.model("dense"),
        cpu_host.engine_defaults,
        leave_one_byte_of_each_block,
        environment=nans.BY_DEFAULT,
    )
    assert findings["workers"][0]["protected"]
    assert findings["poison"] == {
        "stale_bytes": 1,
        "received_bytes": 16_384,
        "changed_answers": 0,
        "answers": 1,
    }
    assert not is_clean(findings)


def zero_no_freed_block(worker):
    runner = worker.model_runner
    zeroer = getattr(runner, "kv_block_zeroer", None) or runner._kv_block_zeroer
    zeroer.zero_freed = lambda block_ids, cause: None


@pytest.mark.parametrize(
    ("mode", "fault", "outcome"),
    [("allocate", id, "off"), ("free", id, "passed"), ("free", zero_no_freed_block, "failed")],
)
def test_what_remains_after_a_request_ends(cpu_host, mode, fault, outcome):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, fault, ["free_mode"]
    settings = nans.BY_DEFAULT | {"KVSCRUB_MODE": mode}
    findings = cpu_host.run(short_experiment, *arguments, environment=settings)
    free, cached = findings["left_in_free_blocks"], findings["left_in_cached_blocks"]

    # The request fills one block, and starts another.
    assert (free["used_bytes"], cached["used_bytes"]) == (16_384, 16_384)
    assert (free["nonzero_bytes"] == 0) == (outcome == "passed")
    assert cached["nonzero_bytes"] > 16_000
    assert findings["features"]["free_mode"]["outcome"] == outcome
    assert is_clean(findings) == (outcome != "failed")


def test_every_feature_that_is_on_by_default(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, id, get_args(Feature)
    findings = cpu_host.run(short_experiment, *arguments, environment=nans.BY_DEFAULT)
    outcomes = {name: trial["outcome"] for name, trial in findings["features"].items()}
    off = {"free_mode": "off", "retention": "off"}
    assert outcomes == dict.fromkeys(get_args(Feature), "passed") | off, findings["features"]
    assert findings["not_measured"] == {}


@pytest.mark.parametrize(
    ("settings", "verdicts"),
    [
        ({"KVSCRUB_ON_NAN": "off", "KVSCRUB_VERIFY": ""}, ["right", "error"]),
        ({"KVSCRUB_ON_NAN": "off", "KVSCRUB_VERIFY": "off"}, ["wrong", "wrong"]),
    ],
)
def test_another_prompts_bytes(cpu_host, settings, verdicts):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, id, FOREIGN_ROWS
    findings = cpu_host.run(short_experiment, *arguments, environment=settings)
    assert [findings[row] for row in FOREIGN_ROWS] == verdicts
    assert is_clean(findings)


def read_past_the_prompt(worker):
    """Like a kernel that masks by multiplying, the model now sees its block's unwritten slots."""
    *_, layer = worker.model_runner.compilation_config.static_forward_context.values()
    attend = layer.forward
    layer.forward = lambda *args, **kwargs: attend(*args, **kwargs) + 0 * layer.kv_cache[1].sum()


def short_pooling_experiment(model, options):
    options = options | {"runner": "pooling", "skip_tokenizer_init": False}
    # That copy has the tokenizer on which vLLM's pooling front end insists.
    return short_experiment(nans.with_bad_token(model), options, read_past_the_prompt, ["forget"])


@pytest.mark.parametrize(("mode", "changed"), [("off", 1), ("allocate", 0)])
def test_an_embedding_is_an_answer(cpu_host, mode, changed):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    findings = cpu_host.run(
        short_pooling_experiment, *arguments, environment=nans.BY_DEFAULT | {"KVSCRUB_MODE": mode}
    )
    assert findings["poison"]["changed_answers"] == changed
    assert findings["nan_request"]["changed_answers"] == changed
    assert findings["features"]["forget"]["outcome"] == ("off" if mode == "off" else "passed")
    assert is_clean(findings) == (mode == "allocate")


@pytest.mark.parametrize(
    ("mode", "on_nan", "changed", "from_prefix"),
    [
        ("off", "recover", 1, "NaN"),
        ("allocate", "off", 0, "NaN"),
        ("allocate", "recover", 0, "right"),
        ("allocate", "abort", 0, "error"),
    ],
)
def test_a_nan_from_the_model_and_one_in_a_prefix(cpu_host, mode, on_nan, changed, from_prefix):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, read_past_the_prompt
    settings = {"KVSCRUB_MODE": mode, "KVSCRUB_ON_NAN": on_nan}
    findings = cpu_host.run(short_experiment, *arguments, environment=settings)
    assert findings["nan_request"]["changed_answers"] == changed
    assert bool(findings["nan_request"]["stale_bytes"]) == (mode == "off")
    assert findings["nan_in_prefix"] == from_prefix
    assert is_clean(findings) == (mode == "allocate")


def ignore_the_embedding(worker):
    embedding = worker.model_runner.get_model().model.embed_tokens
    embedding.register_forward_hook(lambda layer, tokens, output: output.nan_to_num())


def test_a_row_that_would_prove_nothing_says_why(cpu_host):
    options = cpu_host.engine_defaults | {"enable_prefix_caching": False}
    arguments = cpu_host.model("dense"), options, ignore_the_embedding
    features = ["forget", "recovery", "failed_request", *FOREIGN_ROWS]
    settings = nans.RECOVER | {"KVSCRUB_VERIFY": "on"}
    findings = cpu_host.run(short_experiment, *arguments, features, environment=settings)
    assert findings["nan_request"] is findings["nan_in_prefix"] is None
    assert findings["crash_under_nan"] is None
    assert findings["late_write"] == "error"
    assert "there was no prefix hit to lose" in findings["features"]["forget"]["detail"]
    assert findings["not_measured"] == {
        **dict.fromkeys(
            ["left_in_cached_blocks", "foreign_prefix", "nan_in_prefix", "recovery"],
            "prefix caching is off",
        ),
        "nan_request": "a NaN in a token's embedding did not reach that request's output",
        "failed_request": "a NaN in a token's embedding did not make its request fail",
    }


def die_of_poison(worker):
    runner = worker.model_runner
    execute = runner.execute_model

    def execute_unless_poisoned(*args, **kwargs):
        if runner.kv_caches[0].isnan().any():
            raise FloatingPointError("NaN in the cache\nand advice on debugging")
        return execute(*args, **kwargs)

    runner.execute_model = execute_unless_poisoned


def test_an_engine_that_dies_of_poison_is_a_finding(cpu_host):
    model, options = cpu_host.model("dense"), cpu_host.engine_defaults
    findings = cpu_host.run(short_experiment, model, options, die_of_poison)
    assert findings["earlier_traffic"]["answers"] == 1
    assert findings["crash_under_poison"] == "FloatingPointError: NaN in the cache"
    assert (findings["nan_request"], findings["crash_under_nan"]) == (None, None)
    assert findings["not_measured"]["nan_request"] == "the engine crashed"
    assert not is_clean(findings)


def die_of_a_nan_from_the_model(worker, in_next_request):
    model, has_seen_nan = worker.model_runner.get_model(), []

    def check_output(layer, tokens, output):
        if has_seen_nan or (output.isnan().any() and not in_next_request):
            raise FloatingPointError("NaN")
        has_seen_nan.extend([True] if output.isnan().any() else [])

    model.model.embed_tokens.register_forward_hook(check_output)


@pytest.mark.parametrize("in_next_request", [False, True])
def test_only_a_crash_in_the_nan_request_itself_is_excused(cpu_host, in_next_request):
    prepare = partial(die_of_a_nan_from_the_model, in_next_request=in_next_request)
    model, options = cpu_host.model("dense"), cpu_host.engine_defaults
    findings = cpu_host.run(short_experiment, model, options, prepare, environment=nans.UNCHECKED)
    crash = findings["crash_after_nan" if in_next_request else "crash_under_nan"]
    assert crash == "FloatingPointError: NaN"
    assert is_clean(findings) == (not in_next_request)


@pytest.mark.skipif(RELEASE > (0, 30), reason="later releases have no such carry-over")
@pytest.mark.parametrize(("mode", "changed"), [("off", 1), ("allocate", 0)])
def test_the_gdn_carry_over_shows_as_changed_answers(cpu_host, mode, changed):
    options = cpu_host.engine_defaults | {"dtype": "float16"}
    model = cpu_host.model("gdn_hybrid")
    settings = nans.UNCHECKED | {"KVSCRUB_MODE": mode}
    findings = cpu_host.run(short_experiment, model, options, environment=settings)
    assert findings["earlier_traffic"]["changed_answers"] == changed
    assert findings["poison"]["changed_answers"] == changed
