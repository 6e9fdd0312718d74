"""A graph stands in for `compute_logits` only while it computes the same thing."""

import gc
import weakref
from contextlib import contextmanager
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch

from kvscrub.cuda.logits import CudaLogitsGuard
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.lm_head import find_plain_lm_head
from kvscrub.plugin.patching import replaced
from kvscrub.plugin.worker.state import STATE
from tests.conftest import SMALL_GPU_ENGINE
from tests.engines.driver import driving
from tests.engines.host import Host
from tests.engines.nan_engine import Engine, expect, options_for, run_cases
from tests.engines.nans import RECOVER, UNCHECKED
from tests.engines.releases import FULL_GRAPHS, needs_0_35, selecting
from tests.plugin.nan import cases
from tests.plugin.nan.cases import BYSTANDER

FAVOURITE = 77
ON_V2 = RECOVER | selecting("V2")


@contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(owner, name, value)
        yield


def favour_one_token(module, inputs, logits):
    logits[:, FAVOURITE] = 1000


def rolled_logits(weight, hidden_states, *rest):
    return hidden_states @ weight.roll(1, 0).T


def logits_of_a_plugins_model(self, hidden_states):
    return self.logits_processor(self.lm_head, hidden_states[:, 8:])


def later_changes(model):
    """What a user can do to a running engine, each as a function that gives a context manager."""
    processor, weight = model.logits_processor, model.lm_head.weight
    return {
        "a hook": partial(processor.register_forward_hook, favour_one_token),
        "a scale": partial(patched, processor, "scale", -1.0),
        "a method": partial(replaced, processor, "_get_logits", partial(rolled_logits, weight)),
        "a weight": partial(patched, weight, "data", weight.flip(0)),
    }


def other_changes(model):
    head, processor = model.lm_head, model.logits_processor
    bias = torch.nn.Parameter(torch.zeros(len(head.weight)))
    return {
        "a bias": partial(patched, head, "_parameters", head._parameters | {"bias": bias}),
        "a tensor of scales": partial(patched, processor, "scale", bias.data),
        "quantization": partial(patched, head, "quant_method", object()),
        "a wrapper": partial(replaced, model, "compute_logits", partial(model.compute_logits)),
        "a class's method": partial(patched, type(model), "compute_logits", rolled_logits),
    }


def other_engines(runner, model):
    from vllm.model_executor.models.gemma2 import Gemma2ForCausalLM

    def with_method(function):
        return partial(replaced, model, "compute_logits", MethodType(function, model))

    processor = model.logits_processor
    subclass = type("Processor", (type(processor),), {})
    changes = {
        "other code of vLLM's": with_method(Gemma2ForCausalLM.compute_logits),
        "a plugin's code": with_method(logits_of_a_plugins_model),
        "a plugin's processor": partial(patched, processor, "__class__", subclass),
        "two ranks": partial(patched, runner.parallel_config, "tensor_parallel_size", 2),
    }
    if probes.HEAD_DTYPE.exists_on(processor):
        changes["another dtype"] = partial(patched, processor, "head_dtype", torch.float64)
    if probes.OPAQUE_HEAD.exists_on(model):
        changes["an opaque head"] = partial(replaced, model, "opaque_head", torch.nn.Identity())
    return changes


def what_can_be_captured(model, options):
    """The engine's model is put inside a multimodal one, which passes the call on to it."""
    from vllm.model_executor.models.blip2 import Blip2ForConditionalGeneration

    with driving(model, options, watched=False) as driver:
        runner = driver.worker.model_runner
        model, outer = runner.model, SimpleNamespace(language_model=runner.model)
        outer.compute_logits = MethodType(Blip2ForConditionalGeneration.compute_logits, outer)
        assert find_plain_lm_head(runner)
        with replaced(runner, "model", outer):
            head, changes = find_plain_lm_head(runner), later_changes(model) | other_changes(model)
            for name, change in changes.items():
                expect(head.is_unchanged(), True, f"before {name}")
                with change():
                    expect(head.is_unchanged(), False, f"with {name}")

            accepted = set()
            for name, change in (changes | other_engines(runner, model)).items():
                with change():
                    if find_plain_lm_head(runner):
                        accepted.add(name)
            return accepted


@pytest.mark.hooks
def test_only_a_plain_lm_head_is_captured_and_a_later_change_is_noticed(cpu_host):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense")
    # With the check on, its own patch would already be on `compute_logits`.
    accepted = cpu_host.run(
        what_can_be_captured, *arguments, environment=UNCHECKED | selecting("V2")
    )
    assert accepted == {"a scale", "a tensor of scales", "a weight", "a bias"}


def answers(engine, **options):
    names = engine.ask(BYSTANDER, BYSTANDER[:3], BYSTANDER[:2], tokens=5, **options)
    return [engine.driver.answer(name) for name in names]


class GraphsOnTheCpu:
    """Computes anew what a graph would replay, for steps of up to two rows."""

    most_rows, num_bytes, replays = 2, 1000, 0

    def __init__(self, guard, compute_logits, hidden_states, reserved_bytes):
        self._guard, self._compute_logits = guard, compute_logits

    def replay(self, hidden_states):
        if len(hidden_states) > self.most_rows:
            return None
        GraphsOnTheCpu.replays += 1
        logits = self._compute_logits(hidden_states)
        return logits, self._guard.replace_and_flag_nans(logits)


@contextmanager
def vllms_graphs_on(runner):
    from vllm.config import CUDAGraphMode

    with (
        patched(runner.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL),
        patched(runner.compilation_config, "max_cudagraph_capture_size", 2),
    ):
        yield


def capture_on_the_cpu(engine):
    runner = engine.driver.worker.model_runner
    with patched(CudaLogitsGuard, "capture", lambda *arguments: GraphsOnTheCpu(*arguments)):
        expect(runner.capture_model(), 0, "the bytes while vLLM's graphs are off")
        with vllms_graphs_on(runner):
            expect([runner.capture_model() for _ in range(2)], [1000, 0], "the bytes")


def only_a_steps_own_logits_are_replayed(engine):
    before = GraphsOnTheCpu.replays
    engine.ask(BYSTANDER[:2], tokens=1, prompt_logprobs=0)
    expect(GraphsOnTheCpu.replays - before, 1, "replays")
    with later_changes(engine.driver.worker.model_runner.model)["a hook"]():
        expect(engine.ending(*engine.ask(BYSTANDER, tokens=1))[1], [FAVOURITE], "the answer")
        assert engine.driver.status["details"]["nan_graphs"].startswith("not in use")
    expect(GraphsOnTheCpu.replays - before, 1, "replays")


@needs_0_35
def test_the_worker_replays_what_it_has_captured(cpu_host):
    to_run = [
        capture_on_the_cpu,
        only_a_steps_own_logits_are_replayed,
        cases.damage_in_mid_decode,
    ]
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense"), to_run
    status = cpu_host.run(run_cases, *arguments, environment=ON_V2)
    assert status["details"]["nan_graphs"] == "in use for up to 2 rows"


def graphs_that_miss_a_nan(guard, compute_logits, *rest):
    def replay(hidden_states):
        return compute_logits(hidden_states), bytes(len(hidden_states))

    return SimpleNamespace(most_rows=2, num_bytes=1000, replay=replay)


def graphs_that_do_not_fit(*arguments):
    raise torch.OutOfMemoryError


def capture_in_vain(model, options, capture):
    with driving(model, options, watched=False) as driver:
        runner = driver.worker.model_runner
        with patched(CudaLogitsGuard, "capture", capture), vllms_graphs_on(runner):
            expect(runner.capture_model(), 0, "the bytes")
        cases.damage_in_mid_decode(Engine(driver))
        return driver.status


@needs_0_35
@pytest.mark.parametrize(
    ("capture", "reason"),
    [(graphs_that_miss_a_nan, "they did not flag"), (graphs_that_do_not_fit, "OutOfMemoryError")],
)
def test_the_check_goes_on_without_graphs_that_fail(cpu_host, capture, reason):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense"), capture
    status = cpu_host.run(capture_in_vain, *arguments, environment=ON_V2)
    assert reason in status["details"]["nan_graphs"]


def what_outlives_shutdown(model, options):
    with driving(model, options, watched=False) as driver:
        capture_on_the_cpu(Engine(driver))
        check = STATE.get(driver.core.model_executor.driver_worker).logits_check
        kept = {
            "the graphs": weakref.ref(check.graphs),
            "the LM head": weakref.ref(driver.worker.model_runner.model.lm_head),
        }
        del check
    # The engine is still alive here, as it can be in a user's process.
    gc.collect()
    return [name for name, reference in kept.items() if reference() is not None]


@needs_0_35
def test_shutdown_frees_the_graphs_and_the_lm_head(cpu_host):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense")
    assert cpu_host.run(what_outlives_shutdown, *arguments, environment=ON_V2) == []


@torch.inference_mode()
def check_on_the_standalone_cpu_runner(model, options):
    """Its steps need operators that a CUDA wheel lacks, so this gives the check its own batch."""
    from vllm.platforms import current_platform
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.cpu.standalone_model_runner import ExecuteModelState, InputBatch

    choice = type(current_platform), "uses_standalone_cpu_model_runner", staticmethod(lambda: True)
    with patched(*choice), driving(model, options, watched=False) as driver:
        runner = driver.worker.model_runner
        check = STATE.get(driver.core.model_executor.driver_worker).logits_check
        batch = InputBatch.make_dummy(2, 2, runner.input_buffers)
        hidden_states = torch.tensor([[1.0] * 64, [torch.nan] * 64])
        runner.execute_model_state = ExecuteModelState(batch, hidden_states, set(), None)
        output = ModelRunnerOutput(req_ids=["sound", "bad"])
        check.begin_step()
        runner.model.compute_logits(hidden_states)
        check.report(output)
        return type(runner).__name__, output.num_nans_in_logits


@needs_0_35
def test_a_runner_that_cannot_capture_is_checked(cpu_host):
    arguments = cpu_host.model("dense"), options_for(cpu_host, "dense")
    checked = cpu_host.run(check_on_the_standalone_cpu_runner, *arguments)
    assert checked == ("StandaloneCPUModelRunner", {"bad": 1})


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
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        with counting_computations(engine.driver.worker.model_runner.model) as calls:
            expect(answers(engine), clean, f"after sleep at level {level}")
        expect(len(calls), 0, "computations outside the graphs")


@pytest.fixture
def gpu_host(engine_environment, tmp_path):
    """vLLM's allocator for sleep serves one engine in a process."""
    with Host.running(engine_environment, tmp_path, SMALL_GPU_ENGINE) as fresh:
        yield fresh


@pytest.mark.cuda
@pytest.mark.whole_gpu
def test_an_engine_with_graphs(gpu_host):
    """vLLM's sleep fails if another process takes memory meanwhile."""
    options = options_for(gpu_host, "dense", **FULL_GRAPHS, enable_sleep_mode=True)
    options |= {"max_num_seqs": 4, "max_cudagraph_capture_size": 4}
    to_run = [
        graphs_change_no_answer,
        later_changes_take_effect,
        nan_in_one_row_of_the_lm_head,
        graphs_outlast_sleep,
    ]
    status = gpu_host.run(run_cases, gpu_host.model("dense"), options, to_run, environment=ON_V2)
    assert status["details"]["nan_graphs"] == "in use for up to 4 rows"
