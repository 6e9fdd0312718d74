"""`kvscrub bench`, run as a user runs it."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from kvscrub.commands.cli import main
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
        ("--each-setting", "without --end-to-end, bench does not take: --each-setting"),
        ("--end-to-end --seconds 1m", "give a number from 1 to 3600"),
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
