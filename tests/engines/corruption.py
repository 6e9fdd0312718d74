"""Finite damage to a real engine's cache, and an engine that counts what kvscrub finds of it."""

from collections import Counter
from contextlib import contextmanager

import torch

import kvscrub
from tests.engines.driver import driving
from tests.engines.nan_engine import Engine, expect
from tests.engines.nans import tensors_of

BY_DEFAULT = {"KVSCRUB_VERIFY": ""}
"""The same as no setting, but it tells a `Host` that the call is meant to meet a corrupt block."""
VERIFY, UNVERIFIED = ({"KVSCRUB_VERIFY": value} for value in ("on", "off"))
NO_BACKGROUND = {"KVSCRUB_SCRUB_PERIOD": "off"}
"""The background check goes by the clock, and could find the damage before the test's occasion."""


@torch.inference_mode()
def copy_block(layers, num_blocks, source, target):
    """As a transfer does that lands in the wrong block."""
    for layer in layers:
        for tensor in tensors_of(layer):
            by_block = tensor.unflatten(0, (num_blocks, -1))
            by_block[target] = by_block[source]


@torch.inference_mode()
def flip_bit(layer, num_blocks, block_id):
    """The lowest bit of one value, which leaves it finite and changes no token."""
    block = tensors_of(layer)[-1].unflatten(0, (num_blocks, -1))[block_id]
    block[(slice(1),) * block.ndim].unsqueeze(-1).view(torch.uint8)[..., 0] ^= 1


class CheckedEngine(Engine):
    def mix_up(self, source, target, layer=None):
        layers = self.driver.layers
        chosen = [layers[layer]] if layer else layers.values()
        copy_block(chosen, self.driver.pool.num_gpu_blocks, source, target)

    def flip_bit(self, block_id, layer=None):
        layer = self.driver.layers[layer or self.attention]
        flip_bit(layer, self.driver.pool.num_gpu_blocks, block_id)

    def start(self, prompt, tokens, **options):
        name = self.add(prompt, tokens, **options)
        self.driver.step_until(lambda: self.driver.tokens(name))
        return name

    def expect_error(self, name):
        (answer,) = self.driver.outputs[name].outputs
        ending = answer.finish_reason, answer.stop_reason
        expect(ending, ("error", "kvscrub: the KV cache of this request was corrupt"), name)

    @contextmanager
    def counting(self, key, **by_occasion):
        before = Counter(self.driver.status[key])
        yield
        expect(Counter(self.driver.status[key]) - before, by_occasion, key)

    def finding(self, **by_occasion):
        return self.counting("corrupt_blocks", **by_occasion)


def run_cases(model, options, cases):
    with driving(model, options, watched=False) as driver:
        engine = CheckedEngine(driver)
        for case in cases:
            kvscrub.reset(driver.llm)
            case(engine)
            expect(driver.held, set(), f"held after {case.__name__}")
            expect(kvscrub.audit(driver.llm)["corrupt"], [], f"corrupt after {case.__name__}")
        return driver.status


class Corrupter:
    """A `worker_extension_cls`, for engines whose workers have processes of their own."""

    def flip_bit_in(self, layer_name, block_id, rank):
        runner = self.model_runner
        if self.rank == rank:
            layer = runner.compilation_config.static_forward_context[layer_name]
            flip_bit(layer, runner.kv_cache_config.num_blocks, block_id)
