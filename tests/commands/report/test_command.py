"""`kvscrub report`."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kvscrub.commands.cli import main
from kvscrub.commands.report.parts import run_part, without_secrets
from tests import public_keys
from tests.engines.host import process_group
from tests.vendors.packages import ACME_MACHINE

SECRETS = {
    "HF_TOKEN": "s3cret",
    "VLLM_API_KEY": "s3cret",
    "KVSCRUB_ADMIN_KEY": "s3cret",
    "KVSCRUB_ADMINKEY": "s3cret",
    "AWS_SECRET_ACCESS_KEY": "s3cret",
    "API_KEYS": "s3cret",
    "API_KEY1": "s3cret",
    "API_TOKENS": "s3cret",
    "CACHE_SALTS": "s3cret",
    "GPG_PASSPHRASE": "s3cret",
    "MYSQL_PWD": "s3cret",
    "AUTHORIZATION": "s3cret",
    "db_password": "s3cret",
    "SOME_URL": "http://user:s3cret@127.0.0.1",
    "SOME_HOST": "user:s3cret@127.0.0.1",
}


@pytest.fixture
def on_start_of(tmp_path, monkeypatch):
    """Gives each part's process a line to run before kvscrub, as a vendor's library might."""

    def arrange(**lines):
        (tmp_path / "site").mkdir()
        branches = [f"if {part!r} in sys.orig_argv: {line}" for part, line in lines.items()]
        source = "\n".join(["import os, sys, time", *branches])
        (tmp_path / "site/sitecustomize.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    return arrange


def test_the_example_vendor_passes_the_whole_suite_from_a_wheel(
    installed_environment, wheel_environment, example_vendor, tmp_path
):
    finished = subprocess.run(
        [wheel_environment / "bin/kvscrub", "report", "--only", "Conformance"],
        env=installed_environment(example_vendor) | ACME_MACHINE,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    (path,) = tmp_path.glob("kvscrub-*")
    report = json.loads(path.read_text())

    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.endswith(f"Conformance  passed\nReport       {path}\n")
    assert "conformance: Testing on cpu: acme, torch\n" in finished.stderr
    public_keys.assert_has_keys(report, public_keys.REPORT)
    assert (report["device"], report["parts"]["info"]["result"]["vendor"]) == ("cpu", "acme")
    results = report["parts"]["conformance"]["result"]
    assert (results["failures"], results["skipped"]) == ([], 0)
    assert results["passed"] >= 400


def test_it_goes_on_after_a_failure_or_a_crash_and_writes_no_secret(
    on_start_of, monkeypatch, capsys, tmp_path
):
    result = "print('a banner', '{', ' \"clean\": true', '}', 'a farewell', sep='\\n', flush=True)"
    on_start_of(
        info="os.kill(os.getpid(), 9)",
        conformance="print(*os.environ.items(), sep='\\n', file=sys.stderr); os._exit(2)",
        check=f"{result}; os._exit(0)",
        bench="os.write(2, b'\\xff' * 10**4); os._exit(1)",
    )
    for name, value in (SECRETS | {"ASCEND_RT_VISIBLE_DEVICES": "kept"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    assert main(["report", "--json", "-o", str(tmp_path / "report.json")]) == 1
    text, printed = (tmp_path / "report.json").read_text(), capsys.readouterr()
    report = json.loads(text)

    assert printed.out == text
    assert {name: (p["outcome"], p["exit_status"]) for name, p in report["parts"].items()} == {
        "info": ("crashed", -9),
        "conformance": ("failed", 2),
        "check": ("passed", 0),
        "bench": ("failed", 1),
    }
    assert report["parts"]["check"]["result"] == {"clean": True}
    assert (report["device"], bool(report["versions"]["torch"])) == (None, True)
    assert "('ASCEND_RT_VISIBLE_DEVICES', 'kept')" in report["parts"]["conformance"]["log"]
    assert "s3cret" not in text + printed.err


def test_the_settings_that_a_device_needs_are_not_taken_for_secrets():
    names = ["TOKENIZERS_PARALLELISM", "VLLM_MAX_TOKENS_PER_EXPERT", "KVSCRUB_MODE", "PWD"]
    settings = dict.fromkeys(names, "1") | {"LD_LIBRARY_PATH": "/opt/lib:/home/me@corp/lib"}
    assert without_secrets(settings | SECRETS) == settings


def test_a_part_that_hangs_is_ended(on_start_of):
    on_start_of(check="time.sleep(600)")
    part = run_part("check", 0.2, print)
    assert (part["outcome"], part["exit_status"]) == ("timed out", -signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_stopping_it_ends_the_part_and_keeps_the_report(on_start_of, tmp_path, number):
    on_start_of(info="os._exit(0)", check="print('waiting', file=sys.stderr); time.sleep(600)")
    command = [sys.executable, "-m", "kvscrub", "report", "--only", "check,bench", "-o", "out"]
    # The tests themselves may run under nohup.
    command = ["env", "--default-signal=HUP", *command]
    with process_group(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as report:
        next(line for line in report.stderr if "check: waiting" in line)
        (part,) = psutil.Process(report.pid).children()
        assert json.loads((tmp_path / "out").read_text())["parts"]["info"]["outcome"] == "passed"
        report.send_signal(number)
        assert report.wait() == 130
    parts = json.loads((tmp_path / "out").read_text())["parts"]
    assert [part["outcome"] for part in parts.values()] == ["passed", "interrupted", "not run"]
    assert not part.is_running()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("no/folder.json", "No such file"),
        ("", "No such file"),
        ("earlier.json", "File exists"),
        (".", "File exists"),
        ("earlier.json/inside", "Not a directory"),
    ],
)
def test_a_bad_path_is_refused_before_anything_runs(monkeypatch, capsys, tmp_path, path, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "earlier.json").write_text("kept")
    assert main(["report", "--output", path]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"kvscrub: cannot write the report to {path!r}: {cause}")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("arguments", [["--only", "all"], ["--timeout", "0"], ["a/model"]])
def test_bad_arguments_write_nothing(monkeypatch, tmp_path, arguments):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments])
    assert not list(tmp_path.iterdir())
