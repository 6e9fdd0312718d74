"""Finding each layer's blocks in a runner's cache."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from kvscrub.adapters.views import CacheView
from kvscrub.integration.hooks import MissingHookError, require
from kvscrub.integration.runner import GroupSpecs, GroupViews


def layer_specs(config: Any) -> list[GroupSpecs]:
    """Layers that borrow another's cache are left out."""
    owners = {
        name
        for tensor in config.kv_cache_tensors
        for name in (tensor.shared_by if _is_backend_shaped(tensor) else require(tensor, "layers"))
    }
    groups = [
        {name: spec_of(group, name) for name in group.layer_names if name in owners}
        for group in config.kv_cache_groups
    ]
    if unseen := owners.difference(*groups):
        raise MissingHookError(f"cache group for {min(unseen)}")
    return groups


def spec_of(group: Any, layer_name: str) -> Any:
    """Before 0.35 a group has one spec, which may hold one for each layer."""
    holder = group if hasattr(group, "kv_cache_specs") else require(group, "kv_cache_spec")
    return holder.kv_cache_specs[layer_name] if hasattr(holder, "kv_cache_specs") else holder


def cache_views(runner: Any, groups: list[GroupSpecs]) -> list[GroupViews]:
    specs = {name: spec for group in groups for name, spec in group.items()}
    if all(map(_is_backend_shaped, runner.kv_cache_config.kv_cache_tensors)):
        views = _backend_shaped_views(runner, specs)
    elif hasattr(runner, "kv_caches_by_layer"):
        views = _recorded_views(runner, groups)
    else:
        views = _rebuilt_views(runner, specs)
    if unseen := specs.keys() - views.keys():
        raise MissingHookError(f"view of the cache of {min(unseen)}")
    return [{name: views[name] for name in group} for group in groups]


def in_own_dtypes(layer: Any, views: list[CacheView]) -> list[CacheView]:
    """The runner's views can be plain bytes, where the layer reads states or floats."""
    if getattr(layer, "rope_position_cache", None) is not None:
        # Qwen4's indexer keeps integers among its floats.
        return []
    if not isinstance(layer.kv_cache, torch.Tensor):
        return [CacheView(state, 0, views[0].rows_per_block) for state in layer.kv_cache]
    if views[0].tensor.is_floating_point():
        return views
    dtype = _plain_fp8_dtype(layer) or layer.kv_cache.dtype
    return [replace(view, tensor=view.tensor.view(dtype)) for view in views]


def _plain_fp8_dtype(layer: Any) -> torch.dtype | None:
    """Other quantised formats keep their scales among the values."""
    from vllm.platforms import current_platform

    name = getattr(layer, "kv_cache_dtype", None)
    if name in ("fp8", "fp8_e4m3"):
        dtype: torch.dtype = current_platform.fp8_dtype()
        return dtype
    return torch.float8_e5m2 if name == "fp8_e5m2" else None


def _is_backend_shaped(planned_tensor: Any) -> bool:
    return hasattr(planned_tensor, "shared_by")


def _recorded_views(runner: Any, groups: list[GroupSpecs]) -> GroupViews:
    """From 0.34 the runner keeps one view per layer, with the blocks first.

    The layers' own views will not do, since in a packed cache they can straddle other layers.
    Nor will the shapes, which in an extensible cache can span blocks that have no memory.
    """
    spread_out = {
        name
        for group in _attention_groups(runner)
        if require(group, "kernel_block_stride")
        for name in group.layer_names
    }
    views = {}
    for specs, kernel_block_size in zip(groups, require(runner, "kernel_block_sizes"), strict=True):
        for name, spec in specs.items():
            cache = runner.kv_caches_by_layer[name]
            cache = _whole_pages(cache, spec) if name in spread_out else cache
            views[name] = [CacheView(cache, 0, spec.block_size // kernel_block_size)]
    return views


def _rebuilt_views(runner: Any, specs: GroupSpecs) -> GroupViews:
    """0.29 to 0.33 make those same views, but keep no names for them, so make them again."""
    from vllm.v1 import kv_cache_interface

    config, bound = runner.kv_cache_config, require(runner, "kv_caches")
    memory = torch.empty(0, dtype=torch.int8, device=runner.device).set_(bound[0].untyped_storage())
    layout = require(runner.cache_config, "get_resolved_kv_cache_layout")()
    create_views = require(kv_cache_interface, "create_kv_cache_views")
    spread_out = {
        name
        for group in _attention_groups(runner)
        if getattr(group, "kernel_block_stride", None)
        for name in group.layer_names
    }
    addresses = {cache.data_ptr() for cache in bound}
    views = {}
    for planned in config.kv_cache_tensors:
        spec = specs[planned.layers[0]]
        caches = create_views(memory, spec, config.num_blocks, layout, planned)
        for name, cache in zip(planned.layers, caches, strict=True):
            # Else the runner did not lay its cache out by the plan.
            if cache.data_ptr() in addresses:
                cache = _whole_pages(cache, spec) if name in spread_out else cache
                views[name] = [CacheView(cache, 0, 1)]
    return views


def _attention_groups(runner: Any) -> Iterator[Any]:
    """The target's, and the drafter's, which each runner keeps in its own place."""
    of_v2_drafter = getattr(getattr(runner, "speculator", None), "attn_groups", [])
    of_v1_drafter = getattr(getattr(runner, "drafter", None), "draft_attn_groups", [])
    for groups in (*require(runner, "attn_groups"), *of_v2_drafter, of_v1_drafter):
        yield from groups


def _whole_pages(cache: torch.Tensor, spec: Any) -> torch.Tensor:
    """From 0.32, a layer that splits a packed page uses its padding too, which the view omits."""
    as_bytes = cache.view(torch.uint8)
    return as_bytes.as_strided((len(cache), spec.page_size_bytes), (as_bytes.stride(0), 1))


def _backend_shaped_views(runner: Any, specs: GroupSpecs) -> GroupViews:
    """Up to 0.28 a layer holds one tensor shaped by its attention back end, or several states."""
    layers = require(runner, "compilation_config.static_forward_context")
    num_blocks = runner.kv_cache_config.num_blocks
    views = {}
    for attention_groups in require(runner, "attn_groups"):
        for group in attention_groups:
            for name in specs.keys() & group.layer_names:
                cache = layers[name].kv_cache
                is_attention = isinstance(cache, torch.Tensor)
                block_dim = _block_dim(runner, group) if is_attention else 0
                views[name] = [
                    CacheView(part, block_dim, part.shape[block_dim] // num_blocks)
                    for part in ([cache] if is_attention else cache)
                ]
    return views


def _block_dim(runner: Any, group: Any) -> int:
    sizes = getattr(runner, "_kernel_block_sizes", None) or require(runner, "kernel_block_sizes")
    block_dim: int = require(group.backend, "get_kv_cache_block_dim")(
        sizes[group.kv_cache_group_id],
        group.kv_cache_spec.num_kv_heads,
        group.kv_cache_spec.head_size,
        cache_dtype_str=runner.cache_config.cache_dtype,
    )
    return block_dim
