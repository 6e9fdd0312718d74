"""From the tensors that vllm-ascend binds to a layer to views of its blocks."""

from collections.abc import Iterator, Sequence

import torch

from kvscrub.ascend.integration import releases
from kvscrub.ascend.integration.protocols import LayerCache
from kvscrub.integration.protocols import AttentionLayerBase, KVCacheSpec


def is_attention(spec: KVCacheSpec) -> bool:
    from vllm.v1.kv_cache_interface import AttentionSpec

    return isinstance(spec, AttentionSpec)


def split_components(
    layer: AttentionLayerBase, cache: LayerCache, cache_dtype: str
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the tensors that hold requests' data, and those that hold static data."""
    static_positions = releases.static_components(layer, cache, cache_dtype)
    data: list[torch.Tensor] = []
    static: list[torch.Tensor] = []
    for position, component in enumerate(cache if isinstance(cache, Sequence) else [cache]):
        (static if position in static_positions else data).extend(_tensors_in(component))
    return data, static


def _tensors_in(component: LayerCache) -> Iterator[torch.Tensor]:
    if isinstance(component, Sequence):
        for part in component:
            yield from _tensors_in(part)
    elif component is not None and component.numel():
        yield component
