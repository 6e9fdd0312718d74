"""Finding each layer's blocks in the cache of one of vLLM's own model runners."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from kvscrub.adapters.views import CacheView
from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.protocols import (
    AttentionGroup,
    AttentionLayerBase,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheSpec,
    KVCacheTensor,
    ModelRunner,
)
from kvscrub.integration.runner import GroupSpecs, GroupViews
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.bindings import tensors_in


def layer_specs(config: KVCacheConfig) -> list[GroupSpecs]:
    """For each cache group, return the specs of the layers that have memory of their own."""
    owners = {name for tensor in config.kv_cache_tensors for name in _layers_in(tensor)}
    groups = [
        {name: spec_of(group, name) for name in group.layer_names if name in owners}
        for group in config.kv_cache_groups
    ]
    if unseen := owners.difference(*groups):
        raise MissingHookError(f"cache group for {min(unseen)}")
    return groups


def spec_of(group: KVCacheGroup, layer_name: str) -> KVCacheSpec:
    """From 0.35 a group has a spec for each layer. Before, its one spec may wrap such specs."""
    if (specs := probes.SPECS_BY_LAYER.read(group)) is not None:
        return specs[layer_name]
    spec: KVCacheSpec = require(group, "kv_cache_spec")
    wrapped = probes.SPECS_BY_LAYER.read(spec)
    return spec if wrapped is None else wrapped[layer_name]


def cache_views(
    runner: ModelRunner, groups: list[GroupSpecs], rebound_layers: Collection[str]
) -> list[GroupViews]:
    """Return the views of every layer in `groups`. Stops start-up if a layer's cannot be found."""
    specs = {name: spec for group in groups for name, spec in group.items()}
    if all(map(probes.SHARED_BY.exists_on, runner.kv_cache_config.kv_cache_tensors)):
        views = _views_from_layers(runner, specs)
    else:
        if (recorded := probes.CACHES_BY_LAYER.read(runner)) is not None:
            views = _views_from_runner(runner, groups, recorded)
        else:
            views = _views_from_plan(runner, specs)
        for name in rebound_layers:
            layer = runner.compilation_config.static_forward_context[name]
            views[name] = list(map(CacheView, tensors_in(layer.kv_cache)))
    if unseen := specs.keys() - views.keys():
        raise MissingHookError(f"view of the cache of {min(unseen)}")
    return [{name: views[name] for name in group} for group in groups]


def in_layer_dtypes(layer: AttentionLayerBase, views: list[CacheView]) -> list[CacheView]:
    """Turn views that may be plain bytes into views of the values that the layer reads."""
    if not views:
        return []
    if probes.ROPE_POSITIONS.read(layer) is not None:
        # Qwen4's indexer keeps integers among its floats, and those could look like NaN.
        return []
    if not isinstance(layer.kv_cache, torch.Tensor):
        return [CacheView(state, 0, views[0].rows_per_block) for state in layer.kv_cache]
    if views[0].tensor.is_floating_point():
        return views
    dtype = _plain_fp8_dtype(layer) or layer.kv_cache.dtype
    return [replace(view, tensor=view.tensor.view(dtype)) for view in views]


def _plain_fp8_dtype(layer: AttentionLayerBase) -> torch.dtype | None:
    """None for other quantised formats, which keep their scales among the values."""
    from vllm.platforms import current_platform

    name = probes.CACHE_DTYPE_NAME.read(layer)
    if name in ("fp8", "fp8_e4m3"):
        dtype: torch.dtype = current_platform.fp8_dtype()
        return dtype
    return torch.float8_e5m2 if name == "fp8_e5m2" else None


def _layers_in(tensor: KVCacheTensor) -> Sequence[str]:
    names = probes.SHARED_BY.read(tensor)
    return require(tensor, "layers") if names is None else names


def _views_from_runner(
    runner: ModelRunner, groups: list[GroupSpecs], caches: Mapping[str, torch.Tensor]
) -> GroupViews:
    """From 0.34, the runner records one view for each layer, with the blocks on the first axis.

    The tensors bound to the layers will not do: in a packed cache they can overlap other layers.
    Rows per block come from the specs, because an extensible cache's shapes can include blocks
    that have no memory.
    """
    # Every release that records its views has this, so here its absence can only be a rename.
    for group in _attention_groups(runner):
        require(group, probes.KERNEL_BLOCK_STRIDE.name)
    uses_padding = _layers_that_use_padding(runner)
    views = {}
    for specs, kernel_block_size in zip(groups, require(runner, "kernel_block_sizes"), strict=True):
        for name, spec in specs.items():
            cache = _with_padding(caches[name], spec) if name in uses_padding else caches[name]
            views[name] = [CacheView(cache, 0, spec.block_size // kernel_block_size)]
    return views


def _views_from_plan(runner: ModelRunner, specs: GroupSpecs) -> GroupViews:
    """0.29 to 0.33 make one view for each layer but record no names, so make the views again."""
    from vllm.v1 import kv_cache_interface

    config, bound = runner.kv_cache_config, require(runner, "kv_caches")
    memory = torch.empty(0, dtype=torch.int8, device=runner.device).set_(bound[0].untyped_storage())
    layout = require(runner.cache_config, "get_resolved_kv_cache_layout")()
    create_views = require(kv_cache_interface, "create_kv_cache_views")
    uses_padding = _layers_that_use_padding(runner)
    addresses = {cache.data_ptr() for cache in bound}
    views = {}
    for planned in config.kv_cache_tensors:
        names = _layers_in(planned)
        spec = specs[names[0]]
        caches = create_views(memory, spec, config.num_blocks, layout, planned)
        for name, cache in zip(names, caches, strict=True):
            # If the runner has no cache at this address, it did not follow the plan.
            if cache.data_ptr() in addresses:
                cache = _with_padding(cache, spec) if name in uses_padding else cache
                views[name] = [CacheView(cache, 0, 1)]
    return views


def _views_from_layers(runner: ModelRunner, specs: GroupSpecs) -> GroupViews:
    """Up to 0.28, a layer holds one tensor shaped by its attention back end, or several states."""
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
                    for part in tensors_in(cache)
                ]
    return views


def _block_dim(runner: ModelRunner, group: AttentionGroup) -> int:
    sizes = probes.V1_KERNEL_BLOCK_SIZES.read(runner) or require(runner, "kernel_block_sizes")
    block_dim: int = require(group.backend, "get_kv_cache_block_dim")(
        sizes[group.kv_cache_group_id],
        require(group.kv_cache_spec, "num_kv_heads"),
        require(group.kv_cache_spec, "head_size"),
        cache_dtype_str=runner.cache_config.cache_dtype,
    )
    return block_dim


def _layers_that_use_padding(runner: ModelRunner) -> set[str]:
    """From 0.32, a layer that splits a packed page into kernel blocks writes to its padding too."""
    return {
        name
        for group in _attention_groups(runner)
        if probes.KERNEL_BLOCK_STRIDE.read(group)
        for name in group.layer_names
    }


def _with_padding(cache: torch.Tensor, spec: KVCacheSpec) -> torch.Tensor:
    """Widen a view, which leaves out each page's padding, to whole pages of bytes."""
    as_bytes = cache.view(torch.uint8)
    return as_bytes.as_strided((len(cache), spec.page_size_bytes), (as_bytes.stride(0), 1))


def _attention_groups(runner: ModelRunner) -> Iterator[AttentionGroup]:
    """Yield the attention groups of the target model and of its drafter."""
    of_v2_drafter = probes.V2_DRAFTER_GROUPS.read(probes.V2_DRAFTER.read(runner)) or []
    of_v1_drafter = probes.V1_DRAFTER_GROUPS.read(probes.V1_DRAFTER.read(runner)) or []
    for groups in (*require(runner, "attn_groups"), *of_v2_drafter, of_v1_drafter):
        yield from groups
