"""`kvscrub bench --end-to-end`: one engine, with kvscrub's hooks and without them."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from kvscrub.bench.pairs import share_of
from kvscrub.commands.bench import program, throughput
from kvscrub.commands.cli import main
from kvscrub.commands.cli.bench import _SHAPES
from tests import public_keys
from tests.engines import models, offloading, scenarios

BENCH = [sys.executable, "-m", "kvscrub", "bench", "--end-to-end", "--json"]
LOAD = program.Load(requests=1, prompt_tokens=17, answer_tokens=2)
EVERY_SETTING = throughput._SETTINGS_TO_COMPARE
EVERY_FEATURE = EVERY_SETTING | {
    "KVSCRUB_ON_NAN": "recover",
    "KVSCRUB_VERIFY": "on",
    "KVSCRUB_SCRUB_PERIOD": "1m",
}


@pytest.mark.long
def test_on_a_model_of_the_users(cpu_host, users_environment):
    model = cpu_host.model("eagle")
    command = [*BENCH, model, "--rounds=1", "--load-format", "dummy"]
    result = json.loads(subprocess.check_output(command, env=users_environment))
    public_keys.assert_has_keys(result, public_keys.BENCH_END_TO_END)
    (row,) = result["models"]
    assert (result["mode"], result["interpreted"]) == ("allocate", True)
    assert (row["model"], row["loads"]["decode"]["passes"], row["settings"]) == (model, 3, {})
    assert row.keys() == {"model", "settings", "loads"}


@pytest.mark.cuda
def test_on_a_gpu_with_every_setting(tmp_path):
    flags = [
        models.folder_of("wide_mamba2_hybrid", str(tmp_path)),
        "--seconds=1",
        '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}',
        "--gpu-memory-utilization=0.1",
        "--kv-cache-memory-bytes=268435456",
        "--max-num-seqs=64",
    ]
    run = subprocess.run(
        [*BENCH, *flags], env=os.environ | EVERY_FEATURE, stdout=subprocess.PIPE, check=True
    )
    result = json.loads(run.stdout)
    public_keys.assert_has_keys(result, public_keys.BENCH_END_TO_END)
    assert [row["settings"] for row in result["models"]] == [EVERY_FEATURE]


def calls_in_each_side(model, options):
    """For stock, kvscrub and stock again: the calls that a pass makes, by their module."""
    with pytest.MonkeyPatch.context() as patches:
        if "kv_transfer_config" in options:
            offloading.offload_to_host_memory(patches)
        with scenarios.engine(model, options) as llm:
            generate, passes = llm.generate, []

            def count_call(frame, event, argument):
                if event == "call":
                    passes[-1][frame.f_globals.get("__name__"), frame.f_code.co_name] += 1

            def generate_and_count(*args, **kwargs):
                passes.append(Counter())
                sys.setprofile(count_call)
                try:
                    return generate(*args, **kwargs)
                finally:
                    sys.setprofile(None)

            llm.generate = generate_and_count
            for side in ("stock", "kvscrub", "stock"):
                program.time_pass(llm, LOAD, side)
            return passes


def modules_of_kvscrub(calls):
    """Leave out the patches on vLLM's classes and modules, which stay for a stock pass."""
    modules = {module for module, _ in calls if module.startswith("kvscrub.")}
    in_plugin = ("frontend", "workarounds.aborts", "workarounds.block_hashes")
    ignored = ("kvscrub.harness", *(f"kvscrub.plugin.{name}" for name in in_plugin))
    helpers = {"kvscrub.plugin.patching", "kvscrub.integration.attributes"}
    return {module for module in modules - helpers if not module.startswith(ignored)}


def calls_of_vllms_zeroer(calls):
    return sum(
        count
        for (module, name), count in calls.items()
        if module.startswith("vllm.") and name.endswith("zero_block_ids")
    )


@pytest.mark.parametrize(
    ("model", "connector"), [("dense", offloading.OFFLOADING), ("mamba2_hybrid", None)]
)
def test_a_stock_pass_runs_vllms_own_code_and_none_of_kvscrubs(cpu_host, model, connector):
    options = dict(cpu_host.engine_defaults)
    if connector:
        options["kv_transfer_config"] = offloading.connector_config(connector)
    arguments = cpu_host.model(model), options
    first, ours, last = cpu_host.run(calls_in_each_side, *arguments, environment=EVERY_FEATURE)

    assert modules_of_kvscrub(first) == modules_of_kvscrub(last) == set()
    features = {"engine.ledger", "engine.retention", "engine.recovery.requests", "worker.step"}
    assert modules_of_kvscrub(ours) >= {f"kvscrub.plugin.{name}" for name in features}
    # vLLM zeroes blocks only for a hybrid.
    zeroed = [calls_of_vllms_zeroer(calls) > 0 for calls in (first, ours, last)]
    assert zeroed == [not connector, False, not connector]


def count_parameters(kind):
    import transformers
    from transformers.integrations import hub_kernels

    from kvscrub.bench.models import CONFIGS
    from kvscrub.plugin.patching import replaced

    with torch.device("meta"), replaced(hub_kernels, "_kernels_available", False):
        return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](False)).num_parameters()


def run_the_made_up_model(kind, scratch, flags=()):
    scenarios.prepare_vllm()
    job = {"engine_flags": list(flags), "interpreted": True, "scratch": str(scratch)}
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("VLLM_CACHE_ROOT", "")
        patches.setattr(
            program, "INTERPRETED_LOADS", {"short": LOAD | {"answer_tokens": 1}, "hits": LOAD}
        )
        return program.run(scratch, kind, 0, job, print)


def test_the_shapes_have_the_sizes_that_they_are_named_for(cpu_host):
    billions = {kind: cpu_host.run(count_parameters, kind) / 1e9 for kind in _SHAPES}
    assert billions == pytest.approx({"8b": 8, "1b": 1, "hybrid": 1}, abs=0.2)


@pytest.mark.parametrize("kind", ["8b", "hybrid"])
def test_the_made_up_models(cpu_host, tmp_path, kind):
    run = cpu_host.run(run_the_made_up_model, kind, tmp_path, ["--max-model-len=16"])
    assert "hits" not in run["pairs"], "so short a prompt fills no block"
    pairs = run["pairs"]["short"]
    assert pairs["load"]["prompt_tokens"] == 15
    assert [set(pair) for pair in pairs["tokens_per_s"]] == [{"stock", "kvscrub"}] * 3


def test_an_engine_without_kvscrub_is_not_a_measurement(cpu_host, tmp_path):
    with pytest.raises(Exception, match="kvscrub has no cost to measure here"):
        cpu_host.run(run_the_made_up_model, "1b", tmp_path, environment={"KVSCRUB_MODE": "off"})


@pytest.fixture
def started(monkeypatch):
    """Records the engines that the command would start. In each, kvscrub is 1% slower."""
    engines = []
    for name in EVERY_SETTING:
        monkeypatch.delenv(name, raising=False)
    speeds = [{"stock": stock, "kvscrub": 0.99 * stock} for stock in (100.0, 200.0, 300.0)]
    pairs = {name: {"load": LOAD, "tokens_per_s": speeds} for name in program.LOADS}

    def record(batch, started_at):
        (engine,) = batch
        settings = {name: value for name in EVERY_SETTING if (value := engine.environment[name])}
        engines.append((*engine.program[-2:], settings))
        return {engine.name: {"model": engine.job["scratch"], "pairs": pairs}}

    monkeypatch.setattr(throughput, "run_side_by_side", record)
    return engines


def test_it_times_the_users_settings_and_pools_the_rounds(started, monkeypatch, capsys):
    settings = {"KVSCRUB_MODE": "free", "KVSCRUB_STRICT": "on"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert main(["bench", "--end-to-end", "--rounds=2", "--seconds=5", "--shapes=1B,hybrid"]) == 0
    assert started == [(kind, "5", settings) for kind in ("1b", "1b", "hybrid", "hybrid")]
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    heading = rows.index("hybrid, random weights: KVSCRUB_MODE=free KVSCRUB_STRICT=on")
    assert rows[heading + 1].startswith("one user, 1 x (17 + 2) tokens 200.0 ± ")
    assert rows[heading + 1].endswith(" 99.00% 99.00% to 99.00% 6")


def test_each_setting_gets_an_engine_of_its_own(started, monkeypatch):
    monkeypatch.setenv("KVSCRUB_ON_NAN", "abort")
    assert main(["bench", "--end-to-end", "--each-setting"]) == 0
    alone = [{name: value} for name, value in EVERY_SETTING.items()]
    assert [(kind, settings) for kind, _, settings in started] == [
        ("8b", one) for one in [{}, *alone]
    ]


def test_an_interval_narrows_with_more_pairs_and_ignores_an_outlier():
    ratios = [0.98, 0.99, 1.0, 1.01, 1.02, 0.995, 1.005, 0.5, 1.5]
    few, many = share_of(ratios), share_of(ratios * 9)
    assert few["median"] == many["median"] == 1
    assert 0.5 < few["low"] < many["low"] <= 1 <= many["high"] < few["high"] < 1.5
