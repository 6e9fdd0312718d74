"""A load from a prefill engine, with and without vLLM's own checksums."""

from operator import attrgetter

import pytest
import torch

from tests.engines import scenarios
from tests.engines.driver import Driver
from tests.engines.nixl_pair import output_of, pair
from tests.engines.releases import needs_0_36
from tests.plugin.checksums.test_loads import BY_DEFAULT
from tests.plugin.connectors.test_nixl import PULL, answers_with_no_connector

PROMPTS = [scenarios.random_prompt(seed, 37) for seed in range(2)]
PRODUCER, CONSUMER = "kv_producer", "kv_consumer"


@torch.inference_mode()
def scale_held_blocks(driver, factor):
    held = sorted(driver.held)
    for layer in driver.layers.values():
        # The addition turns -0.0 into 0.0.
        layer.kv_cache[held] = layer.kv_cache[held] * factor + 0.0


def transfer_sound_then_damaged(model, options, with_checksums, factor):
    """Returns each request's finish reason and answer, and the decode side's status."""
    with pair(model, options, PULL, with_checksums) as engines:
        results = []
        for name, prompt, scale in zip(("sound", "damaged"), PROMPTS, (1, factor), strict=True):
            place = {"kv_transfer_params": engines.compute(name, prompt)}
            engines.prefill.run(scale_held_blocks, scale)
            engines.decode.run(Driver.add, name, prompt, logprobs=0, extra_args=place)
            engines.step_until(lambda name=name: name in engines.decode.run(attrgetter("outputs")))
            engines.decode.run(Driver.finish)
            engines.step_until(lambda: not engines.prefill.run(attrgetter("held")))
            reason = engines.decode.run(output_of, name).outputs[0].finish_reason
            answer = None if reason == "error" else engines.decode.run(Driver.answer, name)
            results.append((reason, answer))
        return results, engines.decode.run(attrgetter("status"))


@pytest.fixture
def run(cpu_host):
    return lambda function, *args: cpu_host.run(
        function, cpu_host.model("dense"), cpu_host.engine_defaults, *args, environment=BY_DEFAULT
    )


@pytest.fixture
def right(run):
    return [
        ("length", (tokens, pytest.approx(logprobs, abs=1e-3)))
        for tokens, logprobs in run(answers_with_no_connector, PROMPTS)
    ]


def test_a_load_of_zeros_is_recomputed_and_a_sound_one_is_unverified(run, right):
    results, status = run(transfer_sound_then_damaged, [], 0)
    assert results == right
    assert status["corrupt_blocks"]["load"] > 0
    assert status["unverified_loads"] == 1
    assert f"{PULL}'s loads are checked only for zeros" in status["details"]["checksums"]


@needs_0_36
@pytest.mark.slow
def test_a_load_that_vllm_has_checked_is_not_unverified(run, right):
    results, status = run(transfer_sound_then_damaged, [PRODUCER, CONSUMER], 2)
    assert results == [right[0], ("error", None)]
    assert (status["unverified_loads"], status["corrupt_blocks"]["load"]) == (0, 0)
    assert "enable_kv_checksum" in status["details"]["checksums"]


@needs_0_36
@pytest.mark.long
def test_vllm_fails_every_load_from_a_peer_without_its_checksums(cpu_host, run):
    """This is why kvscrub leaves them off. It can turn them on once this test fails."""
    results, _ = run(transfer_sound_then_damaged, [CONSUMER], 1)
    assert results == [("error", None)] * 2
    assert "the producer sent no checksums" in cpu_host.last_log
