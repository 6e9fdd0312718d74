"""Gives a Llama the attention layers of vLLM's one model with static sinks."""

from contextlib import contextmanager

import pytest


@contextmanager
def static_sink_layers():
    """The layer, its spec and its manager are real. Its arithmetic needs FlashAttention."""
    from vllm.model_executor.layers.attention import Attention, static_sink_attention
    from vllm.model_executor.models import llama

    sink_layer = static_sink_attention.StaticSinkAttention

    def make_layer(*args, **kwargs):
        return sink_layer(*args, sink_len=16, **kwargs)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(llama, "Attention", make_layer)
        patches.setattr(sink_layer, "forward", Attention.forward)
        patches.setattr(
            static_sink_attention, "create_static_sink_attention_backend", lambda plain, **_: plain
        )
        yield
