"""From the tensors that vllm-ascend binds to a layer to views of its blocks."""

from collections.abc import Iterator, Sequence

import torch

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.ranges import count_bytes, ranges_of
from kvscrub.adapters.views import CacheView, resolve_views
from kvscrub.ascend.integration import probes
from kvscrub.ascend.integration.protocols import LayerCache
from kvscrub.integration.protocols import AttentionLayerBase, KVCacheSpec


def is_attention(spec: KVCacheSpec) -> bool:
    from vllm.v1.kv_cache_interface import AttentionSpec

    return isinstance(spec, AttentionSpec)


def split_components(
    layer: AttentionLayerBase, cache: LayerCache
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the tensors that hold requests' data, and those that the layer declares static."""
    static_positions = probes.STATIC_COMPONENTS.read(layer) or ()
    data: list[torch.Tensor] = []
    static: list[torch.Tensor] = []
    for position, component in enumerate(cache if isinstance(cache, Sequence) else [cache]):
        (static if position in static_positions else data).extend(_tensors_in(component))
    return data, static


def require_block_fits_page(
    name: str, views: list[CacheView], num_blocks: int, spec: KVCacheSpec
) -> None:
    """Refuse views whose block is larger than the spec's page: they reach into other blocks."""
    size = count_bytes(*map(ranges_of, resolve_views(views, num_blocks)))
    if size > spec.page_size_bytes:
        raise UnsafeLayoutError(
            f"a block of {name} would have {size:,} bytes, but its page has "
            f"{spec.page_size_bytes:,}"
        )


def _tensors_in(component: LayerCache) -> Iterator[torch.Tensor]:
    if isinstance(component, Sequence):
        for part in component:
            yield from _tensors_in(part)
    elif component is not None and component.numel():
        yield component
