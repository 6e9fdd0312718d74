"""The layers whose blocks are known never to change once their last token has been written.

A checksum of any other layer could raise a false alarm. So this is a list of what is known, and it
leaves out ring buffers and tails, which vLLM writes over and over.
"""

import sys

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import KVCacheSpec, ModelRunner
from kvscrub.integration.selection import integration_for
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
# These write each token once, to its slot. A subclass is not trusted for its base, because some of
# the indexer's are ring buffers.
_MODELS_OWN_LAYERS = (
    "vllm.model_executor.models.deepseek_v2.DeepseekV32IndexerCache",
    "vllm.models.kimi_k3.nvidia.mla.MultiHeadLatentAttention",
)


def has_constant_blocks(runner: ModelRunner, layer: object, spec: KVCacheSpec) -> bool:
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    # A pipeline's earlier stages learn which drafts were accepted, and save a state, steps late.
    is_late = runner.speculative_config and runner.parallel_config.pipeline_parallel_size > 1
    if is_late and isinstance(layer, MambaBase):
        return False
    if (
        dotted_name(type(spec))
        not in _SPECS | integration_for(runner.device.type).constant_cache_specs
    ):
        return False
    classes = [type(layer)]
    if isinstance(layer, Attention | MLAAttention):
        classes.append(type(require(layer, "impl")))
    elif not isinstance(layer, MambaBase) and dotted_name(type(layer)) not in _MODELS_OWN_LAYERS:
        return False
    return not _is_from_a_plugin(*classes, require(layer, "get_attn_backend")())


def _is_from_a_plugin(*classes: type) -> bool:
    """A plugin that compresses the cache brings a layer or a back end that rewrites blocks."""
    from vllm.platforms import current_platform

    # vLLM makes some back ends' classes at run time, and those claim to be from `abc`.
    known = {"vllm", "torch", _package_of(type(current_platform)), *sys.stdlib_module_names}
    return any(_package_of(base) not in known for cls in classes for base in cls.__mro__)


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]
