"""What the tests do with an engine. These functions run in a `Host`."""

import functools
import gc
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import kvscrub
import kvscrub.plugin
from kvscrub.check.isolation import rendezvous_through_files
from tests.engines.witness import Testimony, Witness

ANSWER_TOKENS = 3


@dataclass
class Observation:
    answers: list
    cached_tokens: int
    testimony: Testimony
    status: dict
    runner: str


@contextmanager
def engine(model, options):
    from vllm import LLM

    prepare_vllm()
    rendezvous_through_files(Path(model).parent)
    llm = LLM(model, **{"skip_tokenizer_init": True} | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


def greedy():
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True, detokenize=False
    )


def generate(llm, prompts):
    requests = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
    return llm.generate(requests, greedy(), use_tqdm=False)


def answers_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def observe(model, options, batches, poison=True):
    """Run batches one after another under a `Witness`."""
    with engine(model, options) as llm:
        return observe_engine(llm, batches, poison)


def observe_engine(llm, batches, poison=True):
    witness = Witness(llm)
    if poison:
        witness.poison()
    outputs = [output for prompts in batches for output in generate(llm, prompts)]
    cached_tokens = sum(output.num_cached_tokens for output in outputs)
    (status,) = kvscrub.status(llm)
    return Observation(
        answers_of(outputs), cached_tokens, witness.testimony, status, witness.runner_name
    )


def prepare_vllm():
    from vllm import envs
    from vllm.plugins import load_general_plugins

    # vLLM loads plugins once. A host's first engine may be a stock one, and its next one not.
    load_general_plugins()
    kvscrub.plugin.register()
    # An in-process engine freezes vLLM's view of the environment.
    envs.disable_envs_cache()
    _adjust_model_loading()


@functools.cache
def _adjust_model_loading():
    from vllm.model_executor.layers.mamba.gdn import olmo_gdn_linear_attn as olmo
    from vllm.model_executor.models import registry

    # vLLM inspects each new architecture in a process of its own, at ten seconds apiece.
    registry._run_in_subprocess = lambda inspect: inspect()

    # 0.26 marks each part of Olmo's fused convolution, and its loader misses the mark.
    if make_loader := getattr(olmo, "_make_fused_conv1d_weight_loader", None):
        olmo._make_fused_conv1d_weight_loader = lambda *sizes: (
            lambda parameter, part: make_loader(*sizes)(parameter, part, part.shard_id)
        )
