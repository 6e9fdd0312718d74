"""After a forget or a reset, no tensor of the model runner's has a finished request's token ids."""

import gc
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch

import kvscrub
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.releases import RUNNERS, selecting

SECRET = list(range(901, 941))
OTHER = [token % 800 + 9 for token in scenarios.random_prompt(1, 9)]
ANSWER_TOKENS = 12


def integer_buffers(runner):
    """Every tensor and array of integers that the runner's own objects refer to."""
    seen, waiting = set(), [runner]
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, type | ModuleType | FunctionType | torch.nn.Module):
            continue
        seen.add(id(one))
        if isinstance(one, torch.Tensor) and one.dtype in (torch.int32, torch.int64):
            yield one.cpu().numpy()
        elif isinstance(one, np.ndarray) and one.dtype in (np.int32, np.int64):
            yield one
        elif isinstance(one, dict | list | tuple) or type(one).__module__.startswith("vllm.v1."):
            waiting += gc.get_referents(one)


def buffers_with_secret(engine):
    """The shapes of those with two of its tokens in a row, which a mere range does not have."""
    found = []
    for buffer in integer_buffers(engine.worker.model_runner):
        flat = buffer.reshape(-1)
        if (np.isin(flat[1:], SECRET) & (flat[:-1] == flat[1:] + 1)).any():
            found.append(buffer.shape)
    return found


def forget_beside_a_running_request(model, options):
    secret, penalty = SECRET[::-1], {"repetition_penalty": 1.5, "logprobs": 0}
    with driving(model, options, watched=False) as engine:
        engine.add("alone", OTHER, ANSWER_TOKENS, **penalty)
        engine.finish()
        for name in "abc":
            engine.add(name, secret, 2, salt="leaves", **penalty)
        engine.finish()
        # It takes over a row, and is too short to overwrite it.
        engine.add("stays", OTHER, ANSWER_TOKENS, salt="stays", **penalty)
        engine.step_until(lambda: len(engine.tokens("stays")) > 1)
        assert buffers_with_secret(engine)

        assert kvscrub.forget(engine.llm, "leaves")["not_reached"] == []
        assert not (left := buffers_with_secret(engine)), left
        if penalties := getattr(engine.worker.model_runner.sampler, "penalties_state", None):
            assert penalties.prompt_bin_mask.any(1).sum() == 1
        engine.finish()
        tokens, logprobs = engine.answer("alone")
        assert engine.answer("stays") == (tokens, pytest.approx(logprobs, abs=0.02))

        engine.ask(secret)
        assert buffers_with_secret(engine)
        kvscrub.reset(engine.llm)
        assert not (left := buffers_with_secret(engine)), left
        assert engine.ask(OTHER, 1)[0] == tokens[:1]


@pytest.mark.hooks
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("drafts", [False, True], ids=["asynchronous", "drafter"])
def test_a_tenants_token_ids_go_and_a_running_request_keeps_its_own(host, runner, drafts):
    options = host.engine_defaults | {"num_gpu_blocks_override": 48}
    if drafts:
        drafter = {"method": "eagle", "model": host.model("eagle"), "num_speculative_tokens": 2}
        options["speculative_config"] = drafter
    else:
        options["async_scheduling"] = True
    environment = selecting(runner) | ({} if host.has_gpu else {"KVSCRUB_BACKEND": "torch"})
    host.run(forget_beside_a_running_request, host.model("dense"), options, environment=environment)
