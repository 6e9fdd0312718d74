"""Everything that differs between vLLM's releases and model runners, found by probing."""

from collections.abc import Mapping
from typing import Any

import torch

from kvscrub.adapters.hooks import MissingHookError, require
from kvscrub.adapters.runner import GroupViews, Runner, RunnerZeroer
from kvscrub.adapters.selection import create_zeroer, vendor_of
from kvscrub.adapters.views import CacheView


def adapt(runner: Any) -> Runner:
    load_vendors_own = vendor_of(runner.device.type).load_runner
    return load_vendors_own()(runner) if load_vendors_own else VllmRunner(runner)


class VllmRunner(Runner):
    def cache_views(self) -> list[GroupViews]:
        runner = self._runner
        config = require(runner, "kv_cache_config")
        tensors = config.kv_cache_tensors
        if all(hasattr(tensor, "shared_by") for tensor in tensors):
            owners = {name for tensor in tensors for name in tensor.shared_by}
            views = _backend_shaped_views(runner, owners)
        else:
            owners = {name for tensor in tensors for name in require(tensor, "layers")}
            views = _standard_views(runner, owners)
        if unseen := owners - views.keys():
            raise MissingHookError(f"view of the cache of {min(unseen)}")
        return [
            {name: views[name] for name in group.layer_names if name in owners}
            for group in config.kv_cache_groups
        ]

    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        return RunnerZeroer([create_zeroer(self.cache_views(), num_blocks, backend)])

    def install(self, zeroer: RunnerZeroer) -> None:
        runner = self._runner
        require(runner, "_init_kv_zero_meta")
        if _is_v2(runner):
            runner.kv_block_zeroer = zeroer
        else:
            require(runner, "_zero_block_ids")
            runner._kv_block_zeroer = zeroer
            # V1's CPU runner overrides this method with a loop that ignores the zeroer.
            runner._zero_block_ids = zeroer.zero_block_ids


def _standard_views(runner: Any, owners: set[str]) -> GroupViews:
    """0.35: the runner keeps one view per layer, with the blocks first.

    The layers' own views will not do, since in a packed cache they can straddle other layers.
    Nor will the shapes, which in an extensible cache can span blocks that have no memory.
    """
    caches = require(runner, "kv_caches_by_layer")
    groups = runner.kv_cache_config.kv_cache_groups
    kernel_block_sizes = require(runner, "kernel_block_sizes")
    spread_out = _layers_spread_over_their_page(runner)
    views = {}
    for group, kernel_block_size in zip(groups, kernel_block_sizes, strict=True):
        for name, spec in require(group, "kv_cache_specs").items():
            if name in owners:
                cache = caches[name]
                if name in spread_out:
                    cache = _whole_pages(cache, spec.page_size_bytes)
                views[name] = [CacheView(cache, 0, spec.block_size // kernel_block_size)]
    return views


def _layers_spread_over_their_page(runner: Any) -> set[str]:
    """A layer that splits a packed page uses its padding too, which the runner's view omits."""
    drafter_groups = getattr(runner.speculator, "attn_groups", [])
    return {
        name
        for groups in [*require(runner, "attn_groups"), *drafter_groups]
        for group in groups
        if require(group, "kernel_block_stride")
        for name in group.layer_names
    }


def _whole_pages(cache: torch.Tensor, page_bytes: int) -> torch.Tensor:
    as_bytes = cache.view(torch.uint8)
    return as_bytes.as_strided((len(cache), page_bytes), (as_bytes.stride(0), 1))


def _backend_shaped_views(runner: Any, owners: set[str]) -> GroupViews:
    """0.26: a layer holds one tensor shaped by its attention back end, or a list of states."""
    layers = require(runner, "compilation_config.static_forward_context")
    views = {}
    for attention_groups in require(runner, "attn_groups"):
        for group in attention_groups:
            for name in owners.intersection(group.layer_names):
                cache = layers[name].kv_cache
                is_attention = isinstance(cache, torch.Tensor)
                block_dim = _block_dim(runner, group) if is_attention else 0
                views[name] = [
                    CacheView(part, block_dim, part.shape[block_dim] // _num_blocks(runner))
                    for part in ([cache] if is_attention else cache)
                ]
    return views


def _block_dim(runner: Any, group: Any) -> int:
    sizes_name = "kernel_block_sizes" if _is_v2(runner) else "_kernel_block_sizes"
    block_dim: int = require(group.backend, "get_kv_cache_block_dim")(
        require(runner, sizes_name)[group.kv_cache_group_id],
        group.kv_cache_spec.num_kv_heads,
        group.kv_cache_spec.head_size,
        cache_dtype_str=runner.cache_config.cache_dtype,
    )
    return block_dim


def _num_blocks(runner: Any) -> int:
    return int(runner.kv_cache_config.num_blocks)


def has_host_resident_pool(kv_cache_config: Any) -> bool:
    """0.35's HiSparse keeps some groups in a second pool, whose ids overlap the device's."""
    return any(getattr(group, "host_resident", False) for group in kv_cache_config.kv_cache_groups)


def copy_destinations(scheduler_output: Any) -> set[int]:
    """The blocks that a step fills from others. 0.23 copies none."""
    copies = getattr(scheduler_output, "kv_cache_block_copies", None)
    return {copy.dst_block_id for copy in copies or ()}


def request_update_method(runner: Any) -> str:
    """The runner's method that clears and copies a step's blocks, before any layer runs."""
    return "update_requests" if _is_v2(runner) else "_update_states"


def _is_v2(runner: Any) -> bool:
    return hasattr(runner, "kv_block_zeroer")
