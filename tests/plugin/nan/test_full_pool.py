"""A recomputation must not wait for ever for blocks that an idle session of streamed input holds.

vLLM admits requests in order and preempts only running ones, so it would block all that follow.
"""

import numpy as np
import pytest

from kvscrub.plugin.engine.recovery import requests
from tests.engines import nans, scenarios
from tests.engines.driver import driving

pytestmark = pytest.mark.hooks

SHARED = scenarios.random_prompt(1, 32)


def get_a_nan_next_to_a_session(model, options, damaged):
    """The session holds two of the pool's four blocks, and the request needs three."""
    from vllm.v1.request import Request

    with pytest.MonkeyPatch.context() as patches, driving(model, options, watched=False) as engine:
        # The interpreter raises where a GPU samples from nothing but NaN.
        patches.setattr(np, "nanargmax", np.argmax)
        patches.setattr(requests, "STALLED_STEPS_BEFORE_HITS", 3)
        patches.setattr(requests, "STALLED_STEPS_BEFORE_ERROR", 6)
        hasher = engine.core.request_block_hasher
        arguments = "session", SHARED, scenarios.greedy(1), None
        engine.core.add_request(Request(*arguments, block_hasher=hasher, resumable=True))
        engine.core.step_fn()
        engine.start("request", [*SHARED, 11, 12], 3)
        layer = engine.layer_named("attn")
        nans.damage(engine.layers[layer], [engine.blocks_of("request", layer)[damaged]], 5)
        engine.step()
        engine.add("next", [11, 12], 1)
        engine.finish()
        return [engine.outputs[name].outputs[0].finish_reason for name in ("request", "next")]


@pytest.mark.parametrize(
    ("damaged", "finish_reason"),
    [pytest.param(2, "length", id="its own block"), pytest.param(0, "error", id="a shared block")],
)
def test_it_shares_the_sessions_sound_blocks_or_ends(cpu_host, damaged, finish_reason):
    options = {"num_gpu_blocks_override": 5, "max_model_len": 64, "async_scheduling": False}
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | options, damaged
    environment = nans.RECOVER | {"KVSCRUB_BACKEND": "torch"}
    reasons = cpu_host.run(get_a_nan_next_to_a_session, *arguments, environment=environment)
    assert reasons == [finish_reason, "length"]
