"""The layers whose blocks are known never to change once their last token has been written.

A checksum of any other layer could raise a false alarm. So this is a list of what is known, and it
leaves out ring buffers and tails, which vLLM writes over and over.
"""

import sys

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import KVCacheSpec
from kvscrub.plugin.compat.connectors import dotted_name

_SPECS = frozenset(
    f"vllm.v1.kv_cache_interface.{name}"
    for name in (
        "AttentionSpec",
        "ChunkedLocalAttentionSpec",
        "CrossAttentionSpec",
        "FullAttentionSpec",
        "MambaSpec",
        "MLAAttentionSpec",
        "RSWASpec",
        "SlidingWindowMLASpec",
        "SlidingWindowSpec",
        "TQFullAttentionSpec",
    )
) | {"vllm.v1.attention.backends.flashinfer.NVFP4AttentionSpec"}


def has_constant_blocks(layer: object, spec: KVCacheSpec) -> bool:
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    if dotted_name(type(spec)) not in _SPECS:
        return False
    if isinstance(layer, Attention | MLAAttention):
        return not _is_from_a_plugin(require(layer, "attn_backend"), type(require(layer, "impl")))
    return isinstance(layer, MambaBase)


def _is_from_a_plugin(*classes: type) -> bool:
    """A plugin that compresses the cache brings an attention back end that rewrites blocks."""
    from vllm.platforms import current_platform

    # vLLM makes some back ends' classes at run time, and those claim to be from `abc`.
    known = {"vllm", "torch", _package_of(type(current_platform)), *sys.stdlib_module_names}
    return any(_package_of(base) not in known for cls in classes for base in cls.__mro__)


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]
