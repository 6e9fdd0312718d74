"""What the tests of the examples share.

An example imports vLLM, so the tests import it only inside functions that run in the host.
"""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.engines import nans, scenarios
from tests.engines.host import ROOT, process_group
from tests.engines.offloading import OFFLOADING, connector_config, offload_to_host_memory

EXAMPLES = ROOT / "examples"
STOCK = {"KVSCRUB_MODE": "off"}
WITH_OFFLOADING = {"kv_transfer_config": connector_config(OFFLOADING)}
ROUNDING, WRONG = 0.001, 0.05
"""Gaps in log-probability. A tiny model's tokens can survive a wrong prefix, but these do not."""


def with_a_store_that_stays(folder):
    """vLLM's own connector that keeps KV in files, and has no `reset_cache`."""
    config = connector_config("ExampleConnector", shared_storage_path=str(folder))
    return {"kv_transfer_config": config}


def with_tokenizer(model, folder):
    shutil.copytree(model, folder)
    nans.save_tokenizer(folder)
    return str(folder)


@contextmanager
def engine(model, options):
    from vllm.platforms import current_platform

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(type(current_platform), "is_sleep_mode_available", lambda self: True)
        offload_to_host_memory(patches).is_hurried = True
        with scenarios.engine(model, options) as llm:
            yield llm


def start(llm, prompt, tokens, **options):
    """Leave a request running, with its first token out."""
    sampling = scenarios.greedy(tokens, logprobs=0)
    llm.llm_engine.add_request("0", {"prompt_token_ids": prompt}, sampling, **options)
    while not llm.llm_engine.step():
        pass


def ask(llm, prompt, **options):
    sampling = scenarios.greedy(logprobs=0)
    (output,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False, **options)
    return output


@torch.no_grad()
def gap_to(model, output, first=0):
    """The largest error in the answer's log-probabilities, from its token `first` on."""
    prompt, (answer,) = output.prompt_token_ids, output.outputs
    logits = model(torch.tensor([[*prompt, *answer.token_ids]]), use_cache=False).logits
    right = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    steps = zip(answer.token_ids, answer.logprobs, right, strict=True)
    gaps = [abs(given[token].logprob - row[token].item()) for token, given, row in steps]
    return torch.tensor(gaps[first:]).nan_to_num(torch.inf).max().item()


def as_flags(options):
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]


def run_to_end(command, environment, **options):
    """Returns the exit status, and all that the command printed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with process_group(command, env=environment, **pipes, **options) as process:
        printed, _ = process.communicate(timeout=300)
        return process.returncode, printed


def run_copy(name, flags, environment, scratch):
    """Run a copy of an example, away from the checkout and with vLLM's default of processes."""
    (scratch / name).write_bytes((EXAMPLES / name).read_bytes())
    environment = environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "TORCHDYNAMO_DISABLE": "1"}
    status, printed = run_to_end([sys.executable, name, *flags], environment, cwd=scratch)
    assert status == 0, printed[-6000:]
    return printed
