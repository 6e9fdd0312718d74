"""Gives a model the attention layers of vLLM's one model with static sinks."""

from contextlib import contextmanager

import pytest

from tests.engines.releases import RELEASE


@contextmanager
def static_sink_layers():
    """The layer, its spec and its manager are real. Its arithmetic needs FlashAttention."""
    from vllm.model_executor.layers.attention import Attention, static_sink_attention
    from vllm.v1.core.single_type_kv_cache_manager import SinkFullAttentionManager

    sink_class, initialize = static_sink_attention.StaticSinkAttention, Attention.__init__

    def initialize_as_sink(self, *args, **kwargs):
        if isinstance(self, sink_class):
            initialize(self, *args, **kwargs)
        else:
            self.__class__ = sink_class
            self.__init__(*args, sink_len=16, **kwargs)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Attention, "__init__", initialize_as_sink)
        patches.setattr(sink_class, "forward", Attention.forward)
        patches.setattr(
            static_sink_attention, "create_static_sink_attention_backend", lambda plain, **_: plain
        )
        if RELEASE < (0, 35):
            # Stock vLLM cannot start such a model there. The manager's constructor refuses its
            # arguments, and in the oldest the layer's second base class erases its buffers.
            patches.setattr(static_sink_attention, "CustomOp", type("CustomOp", (), {}))
            patches.delattr(SinkFullAttentionManager, "__init__")
        yield
