"""From the tensors that vllm-ascend binds to a layer to views of its blocks."""

from collections.abc import Iterator
from typing import Any

import torch

from kvscrub.adapters.errors import UnsafeLayoutError
from kvscrub.adapters.ranges import count_bytes, ranges_of
from kvscrub.adapters.views import CacheView, resolve_views


def is_attention(spec: Any) -> bool:
    from vllm.v1.kv_cache_interface import AttentionSpec

    return isinstance(spec, AttentionSpec)


def split_components(layer: Any, cache: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors that hold requests' data, and those that the layer declares static."""
    static_positions = getattr(layer, "static_kv_cache_components", ())
    data: list[torch.Tensor] = []
    static: list[torch.Tensor] = []
    for position, component in enumerate(cache if isinstance(cache, list | tuple) else [cache]):
        (static if position in static_positions else data).extend(_tensors_in(component))
    return data, static


def require_one_page(name: str, views: list[CacheView], num_blocks: int, spec: Any) -> None:
    """Too many rows per block would reach into other requests' blocks."""
    size = count_bytes(*map(ranges_of, resolve_views(views, num_blocks)))
    if size > spec.page_size_bytes:
        raise UnsafeLayoutError(
            f"a block of {name} would have {size:,} bytes, but its page has "
            f"{spec.page_size_bytes:,}"
        )


def _tensors_in(component: Any) -> Iterator[torch.Tensor]:
    if isinstance(component, list | tuple):
        for part in component:
            yield from _tensors_in(part)
    elif component is not None and component.numel():
        yield component
