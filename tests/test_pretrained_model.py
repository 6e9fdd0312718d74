"""A pretrained model, served from a wheel outside the checkout, answers as without kvscrub."""

import subprocess

import openai
import pytest

from kvscrub.harness.interpreter import ENGINE_DEFAULTS, interpreter_environment
from kvscrub.harness.isolation import local_environment
from tests.engines.processes import FORKED
from tests.engines.server import serving


@pytest.mark.slow
def test_the_openai_client_gets_the_same_tokens_with_the_plugin_as_without(
    pretrained_model, wheel_environment, users_environment, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    users_environment.pop("PYTHONPATH", None)
    # vLLM puts its sockets there, and a socket's path has at most 107 characters.
    del users_environment["TMPDIR"]
    environment = interpreter_environment(local_environment(users_environment), tmp_path)
    environment |= FORKED | {"KVSCRUB_BACKEND": "cuda", "TORCHDYNAMO_DISABLE": "1"}
    python = wheel_environment / "bin/python"
    options = ENGINE_DEFAULTS | {"dtype": "float32", "skip_tokenizer_init": False}

    def complete(settings):
        """Returns the answer, and the exit status of `kvscrub status`."""
        program = python, "-m", "vllm.entrypoints.cli.main", "serve"
        with (
            serving(pretrained_model, options, environment | settings, tmp_path, program) as server,
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
        ):
            (choice,) = client.completions.create(
                model=pretrained_model,
                prompt="The capital of France is",
                temperature=0,
                max_tokens=3,
                extra_body={"return_token_ids": True},
            ).choices
            if not settings:
                cleared = 'kvscrub_blocks_cleared_total{cause="allocate",engine="0",rank="0"} 1.0'
                server.wait_until(lambda: cleared in server.call("GET", "/metrics")[1])
            return choice, server.run_status_command()[0]

    (stock, stock_status), (answer, status) = complete({"KVSCRUB_MODE": "off"}), complete({})

    assert answer.token_ids == stock.token_ids
    assert answer.text.startswith(" Paris")
    assert (stock_status, status) == (1, 0)
    find_package = [python, "-c", "import kvscrub; print(kvscrub.__file__)"]
    package = subprocess.check_output(find_package, env=environment, text=True)
    assert package.startswith(str(wheel_environment))
