"""`kvscrub bench`, run as a user runs it."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from kvscrub.bench import throughput
from kvscrub.cli import main
from tests import public_keys


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("KVSCRUB_")}
    monkeypatch.setattr(os, "environ", kept)


def test_it_prints_the_machine_and_each_figure_with_its_spread(capsys):
    assert main(["bench", "--only", "Set_Up", "--memory-gib", "0.2GiB"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"torch {metadata.version('torch')}" in lines[1]
    heading = next(at for at, line in enumerate(lines) if line.startswith("200 layers"))
    assert lines[heading + 1].startswith("  kvscrub")
    assert lines[heading + 1].count("±") >= 2
    assert lines[-1] == "  kvscrub: not run; it needs a larger --memory-gib"


@pytest.mark.slow
def test_json_is_alone_on_standard_output(users_environment):
    command = [sys.executable, "-m", "kvscrub", "bench", "--json", "--only=blocks"]
    output = subprocess.check_output([*command, "--memory-gib=0.0005"], env=users_environment)
    result = json.loads(output)
    assert (result["device"], result["backend"]) == ("cpu", "torch")
    timed = [comparison["case"] for comparison in result["contests"] if comparison["timings"]]
    assert timed == ["small, 2 blocks"] * 2
    public_keys.assert_has_keys(result, public_keys.BENCH)
    timings = next(filter(None, (comparison["timings"] for comparison in result["contests"])))
    public_keys.assert_has_keys(timings["kvscrub"], public_keys.BENCH_TIMING)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only block", "choose from blocks, states, set-up, not 'block'"),
        ("--only=", "choose from"),
        ("--memory-gib 512M", "give a positive number of GiB, not '512M'"),
        ("--memory-gib 0", "give a positive number"),
        ("--memory-gib nan", "give a positive number"),
        ("--memory-gib 1e9", "GiB free"),
        ("org/name", "without --end-to-end, bench does not take: org/name"),
        ("--rounds 3", "without --end-to-end, bench does not take: --rounds"),
        ("--end-to-end --rounds 0", "give a number from 1 to 100"),
        ("--end-to-end --only states", "do not go with --end-to-end"),
        ("--end-to-end ./no/such/model", "there is no model at ./no/such/model"),
    ],
)
def test_bad_input_is_refused_at_once(capsys, arguments, message):
    try:
        status = main(["bench", *arguments.split()])
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    assert (status, printed.out) == (2, "")
    assert message in printed.err.splitlines()[-1]


@pytest.mark.slow
def test_end_to_end_on_a_model_of_the_users(cpu_host, users_environment):
    model = cpu_host.model("eagle")
    command = [sys.executable, "-m", "kvscrub", "bench", "--end-to-end", "--json", "--rounds=1"]
    flags = ["--load-format", "dummy"]
    result = json.loads(subprocess.check_output([*command, model, *flags], env=users_environment))
    public_keys.assert_has_keys(result, public_keys.BENCH_END_TO_END)
    (row,) = result["models"]
    assert (result["mode"], result["interpreted"]) == ("allocate", True)
    assert (row["model"], row["passes"]) == (model, 3)
    stock, ours = row["stock_tokens_per_s"], row["kvscrub_tokens_per_s"]
    assert row["share_of_stock"] == ours["median"] / stock["median"]


@pytest.fixture
def started(monkeypatch):
    """Records the engines that the command would start. Each gives the same run."""
    engines = []
    load = {"requests": 1, "prompt_tokens": 2, "answer_tokens": 3}
    run = {"load": load, "tokens_per_s": [50.0], "blocks_cleared": 1, "limits": []}

    def record(batch, started_at):
        (engine,) = batch
        engines.append((engine.program[-1], engine.environment["KVSCRUB_MODE"]))
        return {engine.name: run | {"model": engine.job["scratch"]}}

    monkeypatch.setattr(throughput, "run_side_by_side", record)
    return engines, run


def test_end_to_end_alternates_the_sides_for_both_models(started, capsys):
    os.environ["KVSCRUB_MODE"] = "free"
    assert main(["bench", "--end-to-end"]) == 0
    modes = ["free", "off", "off", "free"]
    assert started[0] == [(kind, mode) for kind in ("dense", "hybrid") for mode in modes]
    assert "hybrid, random weights   50.0 ± 0.0   50.0 ± 0.0" in capsys.readouterr().out


def test_an_engine_in_which_kvscrub_is_disabled_is_not_a_measurement(started, capsys):
    started[1].update(blocks_cleared=0, limits=["a KV connector is configured"])
    assert main(["bench", "--end-to-end"]) == 2
    assert "no cost to measure here, because a KV connector" in capsys.readouterr().err


def count_parameters(kind):
    import transformers
    from transformers.integrations import hub_kernels

    from kvscrub.bench.models import CONFIGS
    from kvscrub.plugin.patching import replaced

    with torch.device("meta"), replaced(hub_kernels, "_kernels_available", False):
        return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](False)).num_parameters()


def run_the_made_up_model(kind, scratch):
    from kvscrub.bench import program
    from tests.engines.scenarios import prepare_vllm

    prepare_vllm()
    job = {"engine_flags": [], "interpreted": True, "scratch": str(scratch)}
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("VLLM_CACHE_ROOT", "")
        return program.run(scratch, kind, job, print)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_the_made_up_models(cpu_host, tmp_path, kind):
    assert 0.9e9 < cpu_host.run(count_parameters, kind) < 1.2e9
    run = cpu_host.run(run_the_made_up_model, kind, tmp_path)
    assert len(run["tokens_per_s"]) == 3
    assert run["blocks_cleared"] >= 4 * run["load"]["requests"]
