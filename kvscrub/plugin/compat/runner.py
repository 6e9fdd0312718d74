"""vLLM's two model runners: V1, which is gone from 0.34, and V2."""

from collections.abc import Mapping

from kvscrub.adapters.selection import create_zeroer
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.runner import GroupViews, RunnerAdapter
from kvscrub.integration.selection import integration_for
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat import probes, views
from kvscrub.plugin.compat.bindings import REBOUND_LAYERS


def adapter_for(runner: ModelRunner) -> RunnerAdapter:
    """Return the adapter of the device's vendor, or else the one for vLLM's own runners."""
    load_adapter = integration_for(runner.device.type).load_runner_adapter
    adapter_class = load_adapter() if load_adapter else VllmRunnerAdapter
    specs = views.layer_specs(require(runner, "kv_cache_config"))
    return adapter_class(runner, specs, REBOUND_LAYERS.get_or(runner, frozenset()))


class VllmRunnerAdapter(RunnerAdapter):
    def cache_views(self) -> list[GroupViews]:
        return views.cache_views(self._runner, self._specs, self._rebound_layers)

    def value_views(self) -> list[GroupViews]:
        layers = self._runner.compilation_config.static_forward_context
        return [
            {name: views.in_layer_dtypes(layers[name], raw) for name, raw in group.items()}
            for group in self.cache_views()
        ]

    def create_zeroer(
        self, num_blocks: int, backend: str, settings: Mapping[str, str]
    ) -> RunnerZeroer:
        return RunnerZeroer([create_zeroer(self.cache_views(), num_blocks, backend)])

    def install(self, zeroer: RunnerZeroer) -> None:
        runner = self._runner
        require(runner, "_init_kv_zero_meta")
        if is_v2(runner):
            vars(runner).update(kv_block_zeroer=zeroer)
        else:
            require(runner, "_zero_block_ids")
            # Replace the method too, because V1's CPU runner overrides it and ignores the zeroer.
            vars(runner).update(_kv_block_zeroer=zeroer, _zero_block_ids=zeroer.zero_block_ids)


def is_v2(runner: ModelRunner) -> bool:
    return probes.V2_ZEROER.exists_on(runner)


def request_update_method(runner: ModelRunner) -> str:
    """Name the runner's method that clears and copies a step's blocks, before any layer runs."""
    return "update_requests" if is_v2(runner) else "_update_states"


def zero_as_in_step(runner: ModelRunner, block_ids: list[int]) -> None:
    """Make the call with which the runner clears a step's blocks."""
    path = "kv_block_zeroer.zero_block_ids" if is_v2(runner) else "_zero_block_ids"
    require(runner, path)(block_ids)
