"""`kvscrub check`, run as a user runs it."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import metadata

import psutil
import pytest

from kvscrub.commands.cli import main
from tests import public_keys
from tests.engines.host import process_group

CHECK = [sys.executable, "-m", "kvscrub", "check"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def follow_progress(check, until):
    for line in check.stderr:
        print(line, end="")
        if until in line:
            return psutil.Process(check.pid).children(recursive=True)
    return pytest.fail(f"the check never got as far as {until!r}")


def listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            addresses |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    return addresses


@pytest.mark.slow
def test_from_a_wheel_with_no_model_and_no_accelerator(
    wheel_environment, users_environment, tmp_path
):
    command = [wheel_environment / "bin/kvscrub", "check", "--json"]
    users_environment.pop("PYTHONPATH", None)
    # The engine without kvscrub must start all the same.
    users_environment |= {"KVSCRUB_STRICT": "on"}
    with process_group(command, env=users_environment, cwd=tmp_path, **PIPES) as check:
        engines = follow_progress(check, until="answering after earlier traffic")
        assert listening_addresses(engines) == {"127.0.0.1"}
        output, _ = check.communicate()
    result = json.loads(output)

    assert (check.returncode, result["clean"]) == (0, True)
    public_keys.assert_has_keys(result, public_keys.CHECK)
    assert [result[column]["workers"][0]["mode"] for column in ("stock", "kvscrub")] == [
        "off",
        "allocate",
    ]
    assert [result[column]["nan_in_prefix"] for column in ("stock", "kvscrub")] == ["NaN", "right"]
    for row, ours in [("foreign_prefix", "right"), ("late_write", "error")]:
        assert (result["stock"][row], result["kvscrub"][row]) == ("wrong", ours)
    assert result["untested"] == result["kvscrub"]["workers"][0]["untested"]
    assert result["stock"]["not_measured"] == result["kvscrub"]["not_measured"] == {}
    assert result["kvscrub"]["left_in_cached_blocks"]["nonzero_bytes"] > 0
    trials = result["kvscrub"]["features"].items()
    not_passed = {name: trial["outcome"] for name, trial in trials if trial["outcome"] != "passed"}
    assert not_passed == {"free_mode": "off", "retention": "off"}
    for cause in ("earlier_traffic", "poison", "nan_request"):
        stock, ours = result["stock"][cause], result["kvscrub"][cause]
        assert 0 < stock["stale_bytes"] < stock["received_bytes"]
        assert ours == stock | {"stale_bytes": 0, "changed_answers": 0}
    assert not any(engine.is_running() for engine in engines)
    assert not list(tmp_path.glob("kvscrub-*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_it_leaves_no_engine(users_environment, stop):
    def as_in_the_foreground():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"env": users_environment, "preexec_fn": as_in_the_foreground}
    with process_group(CHECK, **options, **PIPES) as check:
        engines = follow_progress(check, until="importing vLLM")
        check.send_signal(stop)
        assert check.wait() == (-stop if stop == signal.SIGKILL else 130)
        _, survivors = psutil.wait_procs(engines, timeout=5)
    assert engines
    assert [engine for engine in survivors if engine.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.long
def test_a_flag_that_vllm_does_not_know(users_environment, tmp_path):
    command = [*CHECK, str(tmp_path), "--api-key", "first-key", "--apikey", "second-key"]
    result = subprocess.run(command, env=users_environment, **PIPES)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines()[-1].endswith("unrecognized arguments: --apikey")
    assert "-key" not in result.stderr
    assert "starting the engine" not in result.stderr


@pytest.mark.long
def test_a_pasted_line_with_a_pretrained_model_and_a_store(
    pretrained_model, users_environment, tmp_path
):
    store = tmp_path / "store"
    store.mkdir()
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(store)},
    }
    line = f"vllm serve {pretrained_model} --api-key s3cr3t --max-model-len 8192"
    command = [*CHECK, "--json", *line.split(), "--kv-transfer-config", json.dumps(connector)]
    result = subprocess.run(command, env=users_environment, **PIPES)

    assert result.returncode == 0, result.stderr
    answer = json.loads(result.stdout)
    assert answer["ignored_flags"] == ["--api-key", "--kv-transfer-config", "--max-model-len"]
    assert answer["stock"]["poison"]["stale_bytes"] > 0
    for row, ours in [("foreign_prefix", "right"), ("late_write", "error")]:
        assert (answer["stock"][row], answer["kvscrub"][row]) == ("wrong", ours)
    assert "prompt 6 of 6" in result.stderr
    assert "s3cr3t" not in result.stdout + result.stderr
    assert not list(store.iterdir())


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["./no/such/model"], {}, "there is no model at ./no/such/model"),
        (["a/b", "--model", "c/d"], {}, "give one model, not a/b and c/d"),
        (["--model"], {}, "the model's name is empty"),
        ([], {"KVSCRUB_MODE": "off"}, "KVSCRUB_MODE=off leaves nothing to check"),
        ([], {"KVSCRUB_BACKEND": "gpu"}, "use one of ascend, ascend-310p, cuda, rocm, torch"),
        ([], {"VLLM_PLUGINS": "other, kvscrub"}, "does not list kvscrub"),
    ],
)
def test_bad_input_is_refused_before_any_engine(monkeypatch, capsys, arguments, variables, message):
    monkeypatch.delenv("KVSCRUB_MODE", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["check", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", [["check"], ["bench", "--end-to-end"]], ids=" ".join)
def test_without_vllm_it_says_so(monkeypatch, capsys, command):
    discover = metadata.Distribution.discover
    monkeypatch.delenv("KVSCRUB_MODE", raising=False)
    monkeypatch.setattr(
        metadata.Distribution,
        "discover",
        lambda **query: (found for found in discover(**query) if found.name != "vllm"),
    )
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("vLLM is not installed")
