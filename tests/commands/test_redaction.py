"""No command prints a key, a token or a password."""

import os
import shlex
from contextlib import suppress

import pytest

from kvscrub.commands.cli import main
from kvscrub.commands.redaction import hide_secrets
from kvscrub.commands.supervisor import Engine, EngineFailedError, run_side_by_side

SECRET = "s3cr3t"


@pytest.mark.parametrize(
    "line",
    [
        "--api-key s3cr3t check",
        "info --api-key s3cr3t",
        "info --apikye=s3cr3t",
        "report --hf-token s3cr3t",
        "bench 'vllm serve org/name --api-key s3cr3t'",
        "'vllm serve org/name --api-key \"s3cr3t\" --port 80'",
        "bench --api-key first s3cr3t",
        "conformance --api-key=s3cr3t",
        "status localhost --api-key s3cr3t",
        "check VLLM_API_KEY=s3cr3t vllm serve org/name",
        "check s3://user:s3cr3t@bucket/a --model org/name",
    ],
)
def test_a_refused_line_is_not_repeated_with_its_key(capsys, line):
    with suppress(SystemExit):
        assert main(shlex.split(line)) == 2
    output, errors = capsys.readouterr()
    assert errors
    assert SECRET not in output + errors


@pytest.mark.parametrize(
    "text",
    [
        "non-default args: {'model': 'a', 'hf_token': 's3cr3t'}",
        "{'api_key': ['first', 's3cr3t']}",
        'Value {"extra": {"secret_access_key": "s3cr3t"} cannot be converted',
        "ambiguous option: --api-key=s3cr3t",
        "cannot reach redis://user:p@s3cr3t@store:6379/0",
        "cannot reach redis://user:p/s3cr3t@store:6379/0",
        "cannot read https://bucket.example/a?X-Amz-Signature=s3cr3t",
        "cannot read https://bucket.example/a?sv=1&sig=s3cr3t",
        "Illegal header value b'Bearer s3cr3t'",
        "[type=missing, input_value=ArgsKwargs((), {'k...rd': 's3cr3t'}), input_type=ArgsKwargs]",
    ],
)
def test_a_value_that_the_text_names_as_secret_is_hidden(text):
    assert SECRET not in hide_secrets(text)


def test_other_text_stays(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "1")
    text = "KeyError: 'a' with max_num_batched_tokens=8192, token 1 of https://example.com:80/a@b"
    assert hide_secrets(text, ["--max-num-batched-tokens", "8192", "--tokenizer", "a"]) == text


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["--hf-token", SECRET], {}),
        ([f"--hf_token={SECRET}"], {}),
        (["--model-loader-extra-config", f'{{"password": "{SECRET}"}}'], {}),
        ([], {"HF_TOKEN": SECRET}),
    ],
)
def test_a_failed_engines_log_is_shown_without_them(
    monkeypatch, capsys, tmp_path, flags, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "fails.py").write_text(f"input()\nraise SystemExit('{SECRET} was refused')")
    job = {"engine_flags": flags, "interpreted": True, "scratch": str(tmp_path)}
    engine = Engine("stock", ["fails"], job, os.environ | {"PYTHONPATH": str(tmp_path)})
    with pytest.raises(EngineFailedError):
        run_side_by_side([engine], 0)
    assert capsys.readouterr().err == "*** was refused\n"
