"""`kvscrub check URL` against one real server, directly and through routers."""

import json
import re
import subprocess
import tempfile

import pytest

from kvscrub.commands.cli import main
from kvscrub.harness.interpreter import ENGINE_DEFAULTS
from tests.commands.live_check.deployments import STOCK, check, deployed_on, kinds_of, plant
from tests.commands.live_check.router import WITHOUT_SALT, Router

pytestmark = pytest.mark.slow

SHORT = "--rounds=1", "--max-prompt-tokens=32"
KEY = "the-key-of-the-api"


@pytest.fixture(scope="module")
def server(cpu_host, cpu_environment, tmp_path_factory):
    flags = ENGINE_DEFAULTS | {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 6}
    flags |= {"num_gpu_blocks_override": 600}
    scratch = tmp_path_factory.mktemp("live")
    with deployed_on(cpu_host.model("dense"), flags, cpu_environment | STOCK, scratch) as server:
        yield server


def test_a_sound_server_is_clean_within_the_stated_load(server, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    router = Router(server.url)
    with router.running() as url:
        assert main(["check", "--json", "--concurrency", "4", url, *SHORT]) == 0
    output, errors = capsys.readouterr()
    result = json.loads(output)
    assert (result["verdict"], result["hits"], result["salts"]) == ("clean", "right", "apart")
    assert (result["evidence"], result["block_size"]) == ("cached_tokens", 16)
    assert result["noise"] < 1e-3 < result["tolerance"] < result["wrong_prefix"]
    assert sum(row["hits"] for row in result["trials"]) >= 12

    load = result["load"]
    assert errors.index(f"at most {load['most_requests']},") < errors.index("100%")
    assert len(router.bodies) == result["sent"]["requests"] <= load["usual_requests"]
    assert max(len(body["prompt"]) for body in router.bodies[1:]) == load["most_prompt_tokens"]
    assert max(body["max_tokens"] for body in router.bodies) == load["most_answer_tokens"]
    assert all(body["cache_salt"] for body in router.bodies)
    assert (router.most_at_once, router.keys) == (4, {f"Bearer {KEY}"})


def test_a_dry_run_sends_no_prompt_and_fits_the_context(server, capsys):
    router = Router(server.url)
    with router.running() as url:
        assert main(["check", url.removeprefix("http://"), "--dry-run"]) == 0
    assert "at most 56 tokens of prompt" in capsys.readouterr().err
    assert router.bodies == []


def test_it_stops_at_a_refusal(server, capsys):
    router = Router(server.url, limit=2)
    with router.running() as url:
        assert main(["check", url, *SHORT]) == 1
    output = capsys.readouterr().out
    assert r"HTTP 429: 'slow down\x1b[2J'" in output
    assert "showed nothing" in output
    assert len(router.bodies) == 3


def test_a_proxy_that_lists_no_model_needs_one_named(server, capsys):
    with Router(server.url, prefill=server.url).running() as url:
        assert main(["check", url]) == 2
        assert "give --model" in capsys.readouterr().err
        assert main(["check", url, "--model", "no such model"]) == 1
        assert "HTTP 404" in capsys.readouterr().out


@pytest.mark.long
def test_the_script_of_a_finding_reproduces_it(server, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Router(server.url).running() as url:
        assert main(["check", url, *SHORT, "--seed=7"]) == 0
        plant(server, "shift_blocks")
        assert main(["check", url, *SHORT, "--seed=7"]) == 1
    output = capsys.readouterr().out
    print(output)
    (script,) = tmp_path.iterdir()
    assert f"sh {script}" in output
    assert KEY not in output + script.read_text()

    router = Router(server.url)
    with router.running() as url:
        printed = subprocess.check_output(["sh", script, url], text=True)
    assert router.keys == {f"Bearer {KEY}"}
    cold, warm = (
        json.loads(re.search(rf"^{label}: (.*) \(", printed, re.MULTILINE)[1])["choices"][0]
        for label in ("cold", "warm")
    )
    expected = pytest.approx(cold["logprobs"]["token_logprobs"], abs=0.01)
    assert warm["logprobs"]["token_logprobs"] != expected


@pytest.mark.long
def test_a_gateway_that_drops_the_salt(server):
    with Router(server.url, fields=WITHOUT_SALT).running() as url:
        result = check(url, *SHORT)
    assert (kinds_of(result), result["hits"]) == ({"shared_salts"}, "unknown")


@pytest.mark.long
def test_a_router_that_spreads_requests(server):
    with Router(server.url, replicas=3).running() as url:
        unaware, aware = check(url, *SHORT), check(url, *SHORT, "--replicas=3")
    assert (unaware["verdict"], unaware["salts"]) == ("inconclusive", "unknown")
    assert "--replicas" in unaware["notes"][0]
    assert aware["verdict"] == "clean"


@pytest.mark.long
@pytest.mark.parametrize(("fields", "salts"), [(None, "apart"), (WITHOUT_SALT, "shared")])
def test_without_counts_the_time_shows_hits(fields, salts, server):
    with Router(server.url, counts=False, fields=fields).running() as url:
        result = check(url, "--rounds=1", "--max-prompt-tokens=33")
    assert (result["evidence"], result["salts"]) == ("timing", salts)
    assert result["verdict"] == ("faulty" if fields else "clean")


@pytest.mark.long
def test_without_a_hit_it_says_that_it_showed_nothing(server, capsys):
    with Router(server.url, replicas=1000, counts=False).running() as url:
        assert main(["check", url, *SHORT]) == 2
    output = capsys.readouterr().out
    print(output)
    assert "no hit was seen, so the check showed nothing" in output
    assert "--enable-prompt-tokens-details" in output
