"""What is a URL, and the load that the options allow."""

import socket

import pytest

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.cli import main
from kvscrub.commands.live_check.options import names_a_server
from kvscrub.commands.live_check.plan import Plan
from kvscrub.commands.live_check.server import Model
from kvscrub.commands.live_check.trials import PAST_BOUNDARY
from tests.commands.live_check.deployments import parse


@pytest.mark.parametrize(
    "line",
    [
        "localhost:8000",
        "HTTPS://llm.example/v1",
        "[::1]:8000/prefix",
        "user:password@10.0.0.1:80",
        "--json --rounds 2 --seed=1 --dry-run vllm.default.svc:8000",
    ],
)
def test_a_url(line):
    assert names_a_server(line.split())


@pytest.mark.parametrize(
    "line",
    [
        "",
        "gpt2",
        "unsloth/Qwen3-0.6B-GGUF:Q4_K_M",
        "org/name:8",
        "s3://bucket/model",
        "vllm serve gpt2 --otlp-traces-endpoint http://collector:4317",
        "--otlp-traces-endpoint collector:4317 gpt2",
    ],
)
def test_a_model(line):
    assert not names_a_server(line.split())


def test_a_folder_that_looks_like_a_url_is_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step:8000").mkdir()
    assert not names_a_server(["step:8000"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rounds 0", "from 1 to 100"),
        ("--evict-tokens 1.5", "from 0 to 1,000,000,000"),
        ("--api-key sesame", "unrecognized arguments: --api-key"),
    ],
)
def test_a_wrong_call(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "127.0.0.1:1", *flags.split()])
    errors = capsys.readouterr().err
    assert message in errors
    assert "sesame" not in errors


def test_a_server_that_is_down(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["check", f"127.0.0.1:{closed.getsockname()[1]}"]) == 1
    assert "Connection refused" in capsys.readouterr().err


def plan(*flags, context=None):
    return Plan.of(parse("host:1", *flags), Model("model", context))


def test_the_size_of_the_cache_as_vllm_logs_it():
    assert plan("--evict-tokens", "409,600").num_fillers == 100


@pytest.mark.parametrize("block", [8, 16, 64, 528, 2096])
def test_each_boundary_is_a_whole_block_that_fits(block):
    boundaries = plan(context=4096).boundaries(block)
    assert all(one % block == 0 and 0 < one < 4088 - PAST_BOUNDARY for one in boundaries)
    assert boundaries[-1] > 4088 - 2 * block - PAST_BOUNDARY


def test_prompts_too_short_for_a_block():
    with pytest.raises(InvalidValueError, match="needs prompts of 538 tokens"):
        plan("--block-size=528", context=512)
