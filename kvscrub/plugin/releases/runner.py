"""vLLM's two model runners, V1 (gone from 0.34) and V2, and what the scheduler sends them."""

from collections.abc import Mapping
from typing import Any

from kvscrub.adapters.selection import create_zeroer
from kvscrub.integration.hooks import require
from kvscrub.integration.runner import GroupViews, RunnerAdapter
from kvscrub.integration.vendor import integration_for
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.releases import views


def adapt(runner: Any) -> RunnerAdapter:
    if load_vendors_own := integration_for(runner.device.type).load_runner_adapter:
        return load_vendors_own()(runner, views.layer_specs(require(runner, "kv_cache_config")))
    return VllmRunnerAdapter(runner)


class VllmRunnerAdapter(RunnerAdapter):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner, views.layer_specs(require(runner, "kv_cache_config")))

    def cache_views(self) -> list[GroupViews]:
        return views.cache_views(self._runner, self._specs)

    def value_views(self) -> list[GroupViews]:
        layers = self._runner.compilation_config.static_forward_context
        return [
            {name: views.in_own_dtypes(layers[name], raw) for name, raw in group.items()}
            for group in self.cache_views()
        ]

    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        return RunnerZeroer([create_zeroer(self.cache_views(), num_blocks, backend)])

    def install(self, zeroer: RunnerZeroer) -> None:
        runner: Any = self._runner
        require(runner, "_init_kv_zero_meta")
        if is_v2(runner):
            runner.kv_block_zeroer = zeroer
        else:
            require(runner, "_zero_block_ids")
            runner._kv_block_zeroer = zeroer
            # V1's CPU runner overrides this method with a loop that ignores the zeroer.
            runner._zero_block_ids = zeroer.zero_block_ids


def has_host_resident_pool(kv_cache_config: Any) -> bool:
    """From 0.30, HiSparse keeps some groups in a second pool, whose ids overlap the device's."""
    return any(getattr(group, "host_resident", False) for group in kv_cache_config.kv_cache_groups)


def copy_destinations(scheduler_output: Any) -> set[int]:
    """The blocks that a step fills from others. Before 0.26 it copies none."""
    copies = getattr(scheduler_output, "kv_cache_block_copies", None)
    return {copy.dst_block_id for copy in copies or ()}


def request_update_method(runner: Any) -> str:
    """The runner's method that clears and copies a step's blocks, before any layer runs."""
    return "update_requests" if is_v2(runner) else "_update_states"


def is_v2(runner: Any) -> bool:
    return hasattr(runner, "kv_block_zeroer")
