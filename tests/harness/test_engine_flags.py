"""From the words that a user types to the options of an engine."""

import os

import pytest

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.check import program
from kvscrub.commands.serve_line import as_engine_flags
from kvscrub.harness.engine_flags import read_flags


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("", ""),
        ("--dtype half", "--dtype half"),
        ("org/name -tp 2", "org/name -tp 2"),
        ("-tp 2 --model org/name --model-impl vllm", "org/name -tp 2 --model-impl vllm"),
        ("--model=~ -tp 2", f"{os.path.expanduser('~')} -tp 2"),
        ("vllm serve org/name -tp 2", "org/name -tp 2"),
        ("/opt/venv/bin/vllm serve -tp 2", "-tp 2"),
        ("python3 -m vllm.entrypoints.openai.api_server --model org/name", "org/name"),
    ],
)
def test_the_model_is_told_from_the_command_and_the_flags(arguments, flags):
    assert as_engine_flags(arguments.split()) == flags.split()


def test_the_whole_line_can_be_one_word():
    line = """vllm serve org/name \\\n  -cc '{"mode": 0}'"""
    assert as_engine_flags([line, "-tp", "2"]) == ["org/name", "-cc", '{"mode": 0}', "-tp", "2"]


def read(flags, scratch, *names):
    """Returns the ignored flags and the named options, or the error's message."""
    try:
        job = {"engine_flags": as_engine_flags(flags), "interpreted": True, "scratch": str(scratch)}
        arguments, ignored = read_flags(job, program.make_tiny_hybrid)
    except InvalidValueError as error:
        return str(error)
    return ignored, *(getattr(arguments, name) for name in names)


@pytest.mark.hooks
def test_the_servers_flags_are_named_and_the_engines_are_kept(cpu_host, tmp_path):
    line = f"vllm serve --port 8000 {tmp_path} --api_key a b --no-enable-auto-tool-choice -tp 2"
    assert cpu_host.run(read, line.split(), tmp_path, "model", "tensor_parallel_size") == (
        ["--api-key", "--enable-auto-tool-choice", "--port"],
        str(tmp_path),
        2,
    )


def test_a_config_file_names_the_model_unless_the_command_does(cpu_host, tmp_path):
    config = tmp_path / "serve.yaml"
    in_file, on_line = cpu_host.model("dense"), cpu_host.model("eagle")
    config.write_text(f"model: {in_file}\nmax-model-len: 128\napi-key: [a, b]\nhost: 0.0.0.0\n")
    for flags, model in [
        (["--config", str(config)], in_file),
        ([f"--config={config}"], in_file),
        ([on_line, "--config", str(config)], on_line),
    ]:
        options = cpu_host.run(read, flags, tmp_path, "model", "max_model_len")
        assert options == (["--api-key", "--host"], model, 128)


@pytest.mark.hooks
@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("--apikey=s3cr3t --prot s3cr3t", None, "unrecognized arguments: --apikey --prot"),
        ("--hf-token= s3cr3t", None, "a word that belongs to no flag"),
        ("--port 80 stray", None, "a word that belongs to no flag: stray"),
        ("", "hf-token: [first, s3cr3t]", "a word that belongs to no flag"),
        ("--dtype bf16", None, "invalid choice: 'bf16'"),
        ("--config missing.yaml", None, "missing.yaml"),
        ("", "apikey: s3cr3t", "unrecognized arguments: --apikey"),
        ("", "port: 1\napi-key: *s3cr3t", "line 2"),
    ],
)
def test_a_bad_flag_is_named_without_the_key(cpu_host, tmp_path, flags, config, cause):
    if config:
        (tmp_path / "serve.yaml").write_text(config)
        flags = f"--config {tmp_path / 'serve.yaml'}"
    message = cpu_host.run(read, ["org/name", *flags.split()], tmp_path)
    assert cause in message
    assert "s3cr3t" not in message
