"""Set-ups in which a block that the pool hands out can hold bytes that something still needs."""

from typing import Any

from kvscrub.plugin import releases

CONNECTOR = "a KV connector is configured, and a clear could erase what it transfers"
"""The one limit under which the cache can still be reset, at a moment with no transfer."""


def worker_limits(vllm_config: Any, kv_cache_config: Any) -> list[str]:
    limits = []
    if vllm_config.kv_transfer_config is not None:
        limits.append(CONNECTOR)
    if releases.has_host_resident_pool(kv_cache_config):
        limits.append("part of the cache is in a host-resident pool, with block ids of its own")
    layers = vllm_config.compilation_config.static_forward_context.values()
    if any(getattr(layer, "sink_len", None) for layer in layers):
        limits.append("the model keeps static sink blocks in the cache")
    return limits


def scheduler_limits(scheduler: Any) -> list[str]:
    manager = scheduler.kv_cache_manager
    groups = manager.coordinator.single_type_managers
    if any(group.block_pool is not manager.block_pool for group in groups):
        return ["the scheduler hands out blocks from more than one pool"]
    return []
