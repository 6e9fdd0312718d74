"""What the tests do with an engine. These functions run in a `Host`."""

import functools
import gc
import itertools
import random
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

import kvscrub
import kvscrub.plugin
from kvscrub.harness.isolation import rendezvous_through_files
from kvscrub.integration.zeroer import RunnerZeroer
from tests.engines.attention import use_torch_attention
from tests.engines.cache_checker import CacheChecker, CacheReport
from tests.engines.heap import freeze_survivors
from tests.engines.models import INTERPRETED

ANSWER_TOKENS = 3


@dataclass
class Observation:
    answers: list
    cached_tokens: int
    report: CacheReport
    status: dict
    runner: str


@contextmanager
def engine(model, options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    prepare_vllm()
    rendezvous_through_files(Path(model).parent)
    with allowing_asynchronous_scheduling(options):
        try:
            llm = LLM(model, **{"skip_tokenizer_init": True} | options)
        except Exception:
            # A later engine, or a worker forked for one, would find these process groups.
            cleanup_dist_env_and_memory()
            raise
    if options.get("async_scheduling"):
        llm.collective_rpc(_complete_stand_in_stream)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


@contextmanager
def async_engine(model, options):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    prepare_vllm()
    with allowing_asynchronous_scheduling(options):
        llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(model, **{"skip_tokenizer_init": True} | options)
        )
    try:
        yield llm
    finally:
        llm.shutdown()


@contextmanager
def allowing_asynchronous_scheduling(options):
    """vLLM's CPU platform turns it off as useless, but the scheduler and the runners can do it."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def update_all_else(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    with pytest.MonkeyPatch.context() as patches:
        if options.get("async_scheduling"):
            patches.setattr(
                type(current_platform), "check_and_update_config", staticmethod(update_all_else)
            )
        yield


def _complete_stand_in_stream(worker):
    """The one in 0.23's V1 runner for the CPU cannot wait."""
    stream = getattr(worker.model_runner, "async_output_copy_stream", None)
    if stream is not None and not hasattr(stream, "wait_stream"):
        stream.wait_stream = lambda other: None


def random_prompt(seed, length):
    return random.Random(seed).choices(range(9, 999), k=length)


def greedy(tokens=ANSWER_TOKENS, **options):
    from vllm import SamplingParams

    defaults = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return SamplingParams(max_tokens=tokens, **defaults | options)


def salted(prompt, salt):
    return {"prompt_token_ids": list(prompt)} | ({"cache_salt": salt} if salt else {})


def generate(llm, prompts, salt=None):
    requests = [salted(prompt, salt) for prompt in prompts]
    return llm.generate(requests, greedy(), use_tqdm=False)


def generate_staggered(llm, arrivals, **options):
    """Each arrival is the step at which a request comes, its prompt, and its answer's length."""
    llm_engine, outputs = llm.llm_engine, {}
    names = [uuid.uuid4().hex for _ in arrivals]
    for step in itertools.count():
        for name, (due, prompt, tokens) in zip(names, arrivals, strict=True):
            if due == step:
                request = {"prompt_token_ids": list(prompt)}
                llm_engine.add_request(name, request, greedy(tokens, **options))
        if llm_engine.has_unfinished_requests():
            outputs |= {output.request_id: output for output in llm_engine.step()}
        elif step > max(due for due, _, _ in arrivals):
            break
    return [outputs[name] for name in names]


def answers_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def observe(model, options, batches, poison=True):
    """Run batches one after another under a `CacheChecker`."""
    with engine(model, options) as llm:
        return observe_engine(llm, batches, poison)


def observe_engine(llm, batches, poison=True):
    checker = CacheChecker(llm)
    if poison:
        checker.poison()
    outputs = [output for prompts in batches for output in generate(llm, prompts)]
    cached_tokens = sum(output.num_cached_tokens for output in outputs)
    (status,) = kvscrub.status(llm)
    return Observation(
        answers_of(outputs), cached_tokens, checker.report, status, checker.runner_name
    )


def prepare_vllm():
    from vllm import envs
    from vllm.compilation import monitor
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    # vLLM loads plugins once. A host's first engine may be a stock one, and its next one not.
    load_general_plugins()
    kvscrub.plugin.register()
    # An in-process engine freezes vLLM's view of the environment.
    envs.disable_envs_cache()
    # Up to 0.33 the V1 runner leaves capture forbidden, and V2 expects to find it allowed.
    monitor.cudagraph_capturing_enabled = True
    # 0.26 would capture into the last engine's graph pool, which torch has released.
    type(current_platform)._global_graph_pool = None
    _adjust_model_loading()
    if INTERPRETED:
        use_torch_attention()
        # The interpreter is slow on the self-test's long list. The self-test's own tests keep it.
        RunnerZeroer.long_list_length = 2
        # On a GPU, whatever an earlier engine has left must stay collectable.
        freeze_survivors()


@functools.cache
def _adjust_model_loading():
    from vllm.model_executor.layers.mamba.gdn import olmo_gdn_linear_attn as olmo
    from vllm.model_executor.models import registry

    # vLLM inspects each new architecture in a process of its own, at ten seconds apiece.
    registry._run_in_subprocess = lambda inspect: inspect()

    # From 0.26 each part of Olmo's fused convolution bears a mark, which its loader misses.
    if make_loader := getattr(olmo, "_make_fused_conv1d_weight_loader", None):
        olmo._make_fused_conv1d_weight_loader = lambda *sizes: (
            lambda parameter, part, *mark: make_loader(*sizes)(
                parameter, part, *(mark or [part.shard_id])
            )
        )
