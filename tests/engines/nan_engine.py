"""Runs the cases of a NaN test in one engine, because an engine is slow to start."""

import time
from collections import Counter
from contextlib import contextmanager

import pytest

import kvscrub
from tests.engines import nans, scenarios
from tests.engines.driver import driving
from tests.engines.releases import ALIGNED_STATE

TOLERANCE = 0.01


def options_for(host, name, **changes):
    options = host.engine_defaults | {"enable_prefix_caching": True, "max_model_len": 128}
    options |= {"num_gpu_blocks_override": 64, "max_num_seqs": 6} | (
        ALIGNED_STATE if "mamba" in name else {}
    )
    return options | changes


def run_cases(model, options, cases):
    with driving(nans.with_bad_token(model), options, watched=False) as driver:
        engine = Engine(driver)
        for case in cases:
            kvscrub.reset(driver.llm)
            case(engine)
            expect(driver.held, set(), f"held after {case.__name__}")
            expect(nans.blocks_with_nan(driver), set(), f"NaN left after {case.__name__}")
        return driver.status


def expect(got, wanted, what):
    """The host does not rewrite `assert`, which would say nothing there."""
    assert got == wanted, f"{what}: got {got}, expected {wanted}"


class Engine:
    def __init__(self, driver):
        self.driver = driver
        self.attention = driver.layer_named("attn")
        self.block_size = driver.worker.vllm_config.cache_config.block_size
        self.prefix = scenarios.random_prompt(1, 2 * self.block_size + 3)
        self._names = (f"request {number}:" for number in range(10_000))

    def add(self, prompt, tokens=3, **options):
        name = next(self._names)
        self.driver.add(name, prompt, tokens, logprobs=0, **options)
        # A thread compiles a grammar, and until then the engine's steps do nothing.
        for request in self.driver.scheduler.requests.values():
            while request.use_structured_output and not request.structured_output_request.grammar:
                time.sleep(0.01)
        return name

    def ask(self, *prompts, **options):
        names = [self.add(prompt, **options) for prompt in prompts]
        self.finish()
        return names

    def finish(self):
        self.driver.finish()
        while self.driver.core.batch_queue:
            self.driver.step()

    def cached_tokens(self, name):
        return self.driver.outputs[name].num_cached_tokens

    def ending(self, name):
        (answer,) = self.driver.outputs[name].outputs
        return answer.finish_reason, list(answer.token_ids)

    def expect_same(self, names, clean_names):
        for name, clean in zip(names, clean_names, strict=True):
            tokens, log_probabilities = self.driver.answer(clean)
            wanted = tokens, pytest.approx(log_probabilities, abs=TOLERANCE)
            expect(self.driver.answer(name), wanted, name)

    @contextmanager
    def expecting(self, **outcomes):
        before = Counter(self.driver.status["nan_requests"])
        yield
        expect(Counter(self.driver.status["nan_requests"]) - before, outcomes, "outcomes")
