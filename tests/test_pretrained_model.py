"""A pretrained model, served from a wheel outside the checkout, answers as without kvscrub."""

import json
import subprocess

import pytest

from kvscrub.harness.interpreter import interpreter_environment
from kvscrub.harness.isolation import local_environment

COMPLETE = """
import json, sys
from pathlib import Path
from vllm import LLM, SamplingParams
import kvscrub
from kvscrub.harness.interpreter import ENGINE_DEFAULTS
from kvscrub.harness.isolation import rendezvous_through_files

rendezvous_through_files(Path.cwd())
llm = LLM(sys.argv[1], **ENGINE_DEFAULTS | {"dtype": "float32"})
(output,) = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=3))
answer = output.outputs[0]
print(json.dumps([list(answer.token_ids), answer.text, *kvscrub.status(llm), kvscrub.__file__]))
"""


@pytest.mark.slow
def test_the_same_tokens_with_the_plugin_as_without(
    pretrained_model, wheel_environment, users_environment, tmp_path
):
    users_environment.pop("PYTHONPATH", None)
    environment = interpreter_environment(local_environment(users_environment), tmp_path)
    environment |= {"KVSCRUB_BACKEND": "cuda", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

    def complete(mode):
        command = [wheel_environment / "bin/python", "-c", COMPLETE, pretrained_model]
        options = {"env": environment | {"KVSCRUB_MODE": mode}, "cwd": tmp_path, "text": True}
        lines = subprocess.check_output(command, **options).splitlines()
        (result,) = [line for line in lines if line.startswith("[[")]
        print(result)
        return json.loads(result)

    stock_tokens, _, stock_status, _ = complete("off")
    tokens, text, status, package = complete("allocate")

    assert tokens == stock_tokens
    assert text.startswith(" Paris")
    assert (stock_status["protected"], status["protected"]) == (False, True)
    assert status["blocks_cleared"] > 0
    assert package.startswith(str(wheel_environment))
