"""vLLM's two model runners: V1, which is gone from 0.34, and V2."""

from collections.abc import Collection, Mapping

from kvscrub.adapters.errors import UnsupportedDeviceError
from kvscrub.adapters.selection import create_zeroer
from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.runner import GroupViews, RunnerAdapter
from kvscrub.integration.selection import integration_for
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat import probes, views
from kvscrub.plugin.compat.bindings import REBOUND_LAYERS
from kvscrub.plugin.compat.connectors import dotted_name


def adapter_for(runner: ModelRunner) -> RunnerAdapter:
    """Return the adapter of the device's vendor, or else the one for vLLM's own runners."""
    if limit := limit_for_unknown_runner(runner):
        raise UnsupportedDeviceError(limit)
    load_adapter = integration_for(runner.device.type).load_runner_adapter
    adapter_class = load_adapter() if load_adapter else VllmRunnerAdapter
    specs = views.layer_specs(require(runner, "kv_cache_config"))
    return adapter_class(runner, specs, REBOUND_LAYERS.get_or(runner, frozenset()))


def limit_for_unknown_runner(runner: ModelRunner | None) -> str | None:
    """Describe a runner that a port wrote from scratch, with no zeroing hook and no adapter.

    Those of vllm-gaudi and tpu-inference take only mixins from vLLM, and may lack any attribute.
    One that derives from a runner of vLLM's is known, so a missing hook there stops start-up.
    """
    from vllm.platforms import current_platform

    if runner is None:
        raise MissingHookError("model runner in its worker")
    derives_from_vllms = any(
        base.__module__.startswith("vllm.") and not base.__name__.endswith("Mixin")
        for base in type(runner).__mro__
    )
    if (
        derives_from_vllms
        or probes.ZEROING_HOOK.exists_on(runner)
        or integration_for(current_platform.device_type).load_runner_adapter
    ):
        return None
    return (
        f"the model runner {dotted_name(type(runner))} is not one of vLLM's and has no hook for "
        "zeroing, so kvscrub cannot tell where it keeps a block or when a clear is safe"
    )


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
        require(runner, probes.ZEROING_HOOK.name)
        if is_v2(runner):
            vars(runner).update(kv_block_zeroer=zeroer)
        else:
            require(runner, "_zero_block_ids")
            # Replace the method too, because V1's CPU runner overrides it and ignores the zeroer.
            vars(runner).update(_kv_block_zeroer=zeroer, _zero_block_ids=zeroer.zero_block_ids)


def install_zeroer(runner: ModelRunner, zeroer: RunnerZeroer) -> set[str]:
    """Have the adapter install the zeroer, and name the runner's attributes that hold it."""
    before = vars(runner).copy()
    adapter_for(runner).install(zeroer)
    names = {name for name, value in vars(runner).items() if value is not before.get(name)}
    # A vendor can leave its own zeroer there, and give that kvscrub's to call.
    return names | {probes.V2_ZEROER.name} if is_v2(runner) else names


def build_vllms_zeroer(runner: ModelRunner, removed: Collection[str]) -> None:
    """Do as vLLM's worker does at start-up, for a runner that has lost these attributes."""
    if probes.V2_ZEROER.name in removed:
        vars(runner)[probes.V2_ZEROER.name] = None
    if require(runner, "kv_cache_config.needs_kv_cache_zeroing"):
        require(runner, probes.ZEROING_HOOK.name)()


def is_v2(runner: ModelRunner) -> bool:
    return probes.V2_ZEROER.exists_on(runner)


def layers_of_drafter(runner: ModelRunner) -> set[str]:
    return {
        *(probes.V2_DRAFTER_LAYERS.read(probes.V2_DRAFTER.read(runner)) or ()),
        *(probes.V1_DRAFTER_LAYERS.read(probes.V1_DRAFTER.read(runner)) or ()),
    }


def attention_layers_of_target(runner: ModelRunner) -> list[str]:
    """Name the layers that have a cache of their own, except recurrent ones and a drafter's."""
    from vllm.v1.kv_cache_interface import MambaSpec

    of_drafter = layers_of_drafter(runner)
    return [
        name
        for group in views.layer_specs(runner.kv_cache_config)
        for name, spec in group.items()
        if name not in of_drafter and not isinstance(spec, MambaSpec)
    ]


def caches_keys_and_values(runner: ModelRunner, layer_name: str) -> bool:
    """Whether the layer is an `Attention` or an `MLAAttention`, and not a model's own class."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    layer = runner.compilation_config.static_forward_context[layer_name]
    return isinstance(layer, Attention | MLAAttention)


def request_update_method(runner: ModelRunner) -> str:
    """Name the runner's method that clears and copies a step's blocks, before any layer runs."""
    return "update_requests" if is_v2(runner) else "_update_states"


def zero_as_in_step(runner: ModelRunner, block_ids: list[int]) -> None:
    """Make the call with which the runner clears a step's blocks."""
    path = "kv_block_zeroer.zero_block_ids" if is_v2(runner) else "_zero_block_ids"
    require(runner, path)(block_ids)
