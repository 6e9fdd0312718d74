"""A graph stands in for `compute_logits` only while it computes the same thing."""

import re
from contextlib import contextmanager
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch

from kvscrub.plugin.compat.lm_head import find_plain_lm_head
from kvscrub.plugin.patching import replaced
from tests.conftest import SMALL_GPU_ENGINE
from tests.engines.driver import driving
from tests.engines.host import Host
from tests.engines.nan_engine import expect, options_for, run_cases
from tests.engines.nans import RECOVER
from tests.engines.releases import FULL_GRAPHS, selecting
from tests.plugin.nan.cases import BYSTANDER

FAVOURITE = 77


@contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(owner, name, value)
        yield


def favour_one_token(module, inputs, logits):
    logits[:, FAVOURITE] = 1000


def later_changes(model):
    """What a user can do to a running engine, each as a function that gives a context manager."""
    processor, weight = model.logits_processor, model.lm_head.weight
    return {
        "a hook": partial(processor.register_forward_hook, favour_one_token),
        "a scale": partial(replaced, processor, "scale", -1.0),
        "a method": partial(replaced, processor, "_get_logits", partial(rolled_logits, weight)),
        "a weight": partial(patched, weight, "data", weight.flip(0)),
    }


def rolled_logits(weight, hidden_states, *rest):
    return hidden_states @ weight.roll(1, 0).T


def what_can_be_captured(model, options):
    from vllm.model_executor.models.gemma2 import Gemma2ForCausalLM
    from vllm.model_executor.models.llava import LlavaForConditionalGeneration

    with driving(model, options, watched=False) as driver:
        runner = driver.worker.model_runner
        model, head = runner.model, find_plain_lm_head(runner)
        expect(head.is_unchanged(), True, "at first")
        for name, change in later_changes(model).items():
            with change():
                expect(head.is_unchanged(), False, f"with {name}")
            expect(head.is_unchanged(), True, f"after {name}")

        outer = SimpleNamespace(language_model=model)
        outer.compute_logits = MethodType(LlavaForConditionalGeneration.compute_logits, outer)
        another_way = MethodType(Gemma2ForCausalLM.compute_logits, model)
        changes = later_changes(model) | {
            "a multimodal model": partial(replaced, runner, "model", outer),
            "other code": partial(replaced, model, "compute_logits", another_way),
            "a wrapper": partial(replaced, model, "compute_logits", partial(model.compute_logits)),
            "quantization": partial(replaced, model.lm_head, "quant_method", object()),
            "two ranks": partial(replaced, runner.parallel_config, "tensor_parallel_size", 2),
        }
        accepted = set()
        for name, change in changes.items():
            with change():
                if find_plain_lm_head(runner):
                    accepted.add(name)
        return accepted


@pytest.mark.hooks
def test_only_a_plain_lm_head_is_captured_and_a_later_change_is_noticed(cpu_host):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense")
    accepted = cpu_host.run(what_can_be_captured, *arguments, environment=selecting("V2"))
    assert accepted == {"a scale", "a weight", "a multimodal model"}


@contextmanager
def counting_computations(model):
    """Patches the class, so that kvscrub goes on using its graphs."""
    calls, kind = [], type(model.logits_processor)
    forward = kind.forward

    def count(*args, **kwargs):
        calls.append(None)
        return forward(*args, **kwargs)

    with patched(kind, "forward", count):
        yield calls


def answers(engine, **options):
    names = engine.ask(BYSTANDER, BYSTANDER[:3], BYSTANDER[:2], tokens=5, **options)
    return [engine.driver.answer(name) for name in names]


def graphs_change_no_answer(engine):
    model = engine.driver.worker.model_runner.model
    for options in ({}, {"temperature": 1.0, "seed": 7, "repetition_penalty": 1.2}):
        with counting_computations(model) as calls:
            with_graphs = answers(engine, **options)
            expect(len(calls), 0, "computations outside the graphs")
            with replaced(model.logits_processor, "unknown_setting", 1):
                expect(answers(engine, **options), with_graphs, "the answers without graphs")
            assert calls


def later_changes_take_effect(engine):
    clean = answers(engine)
    for name, change in later_changes(engine.driver.worker.model_runner.model).items():
        with change():
            assert answers(engine) != clean, f"{name} had no effect"
        expect(answers(engine), clean, f"after {name}")


def nan_in_one_row_of_the_lm_head(engine):
    """It is written in place, so the graphs stay in use, and only one logit shows it."""
    model = engine.driver.worker.model_runner.model
    weight, row = model.lm_head.weight.data, model.lm_head.weight[FAVOURITE].clone()
    with torch.inference_mode(), counting_computations(model) as calls:
        weight[FAVOURITE] = torch.nan
        with engine.expecting(failed=1):
            expect(engine.ending(*engine.ask(BYSTANDER)), ("error", []), "the ending")
        weight[FAVOURITE] = row
    expect(len(calls), 0, "computations outside the graphs")


def graphs_outlast_sleep(engine):
    llm, clean = engine.driver.llm, answers(engine)
    llm.sleep()
    llm.wake_up()
    with counting_computations(engine.driver.worker.model_runner.model) as calls:
        expect(answers(engine), clean, "after sleep")
    expect(len(calls), 0, "computations outside the graphs")


@pytest.fixture
def gpu_host(engine_environment, tmp_path):
    """vLLM's allocator for sleep serves one engine in a process."""
    with Host.running(engine_environment, tmp_path, SMALL_GPU_ENGINE) as fresh:
        yield fresh


@pytest.mark.cuda
def test_an_engine_with_graphs(gpu_host):
    options = options_for(gpu_host, "dense", **FULL_GRAPHS, enable_sleep_mode=True)
    to_run = [
        graphs_change_no_answer,
        later_changes_take_effect,
        nan_in_one_row_of_the_lm_head,
        graphs_outlast_sleep,
    ]
    arguments = gpu_host.model("dense"), options, to_run
    status = gpu_host.run(run_cases, *arguments, environment=RECOVER | selecting("V2"))
    assert re.fullmatch(r"captured for up to \d+ rows", status["details"]["nan_graphs"])
