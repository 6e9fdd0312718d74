"""Set-ups in which a block that the pool hands out can hold bytes that something still needs."""

from kvscrub.integration.protocols import KVCacheConfig, VllmConfig
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.connector_patches import methods_patched_by
from kvscrub.plugin.compat.protocols import Worker
from kvscrub.plugin.compat.safe_classes import limits_for_unknown_classes
from kvscrub.plugin.compat.views import layer_specs
from kvscrub.plugin.compat.worker import worker_connector


def worker_limits(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> list[str]:
    """Describe each reason why kvscrub must not clear this worker's cache."""
    limits = []
    if any(map(probes.HOST_RESIDENT.read, kv_cache_config.kv_cache_groups)):
        limits.append("part of the cache is in a host-resident pool, with block ids of its own")
    layers = vllm_config.compilation_config.static_forward_context.values()
    if any(map(probes.SINK_LENGTH.read, layers)):
        limits.append("the model keeps static sink blocks in the cache")
    specs = [spec for group in layer_specs(kv_cache_config) for spec in group.values()]
    return limits + limits_for_unknown_classes(specs, vllm_config.device_config.device_type)


def connector_limits(worker: Worker) -> list[str]:
    """Code that a connector has put into the runner can write to a block before its clear."""
    connector = worker_connector()
    if connector is None or not (patched := methods_patched_by(connector, worker)):
        return []
    return [
        f"the package of the KV connector {type(connector).__name__} has replaced "
        f"{', '.join(patched)}, so it can write to blocks outside vLLM's connector interface"
    ]
