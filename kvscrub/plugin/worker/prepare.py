"""Once vLLM has allocated the cache, a worker prepares to clear it, or records why it must not."""

from functools import partial

import torch

from kvscrub.adapters.errors import UnsafeLayoutError, UnsupportedDeviceError
from kvscrub.adapters.selection import backend_for
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import KVCacheConfig, ModelRunner, VllmConfig
from kvscrub.integration.view_checks import require_whole_blocks
from kvscrub.plugin.compat import probes, sampling
from kvscrub.plugin.compat.connector_patches import methods_patched_by
from kvscrub.plugin.compat.protocols import Worker, WorkerWrapperBase
from kvscrub.plugin.compat.runner import adapter_for, is_v2, limit_for_unknown_runner
from kvscrub.plugin.compat.safe_classes import limits_for_unknown_classes
from kvscrub.plugin.compat.v1_requests import V1Rewinder
from kvscrub.plugin.compat.views import layer_specs
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.worker.logits import LogitsCheck
from kvscrub.plugin.worker.logits_self_test import find_wrong_check
from kvscrub.plugin.worker.self_test import reason_or_error_of
from kvscrub.plugin.worker.state import STATE, WorkerState
from kvscrub.plugin.worker.zeroer import build_empty_zeroer, build_zeroer


def prepare(wrapper: WorkerWrapperBase, config: KVCacheConfig) -> None:
    state, runner = STATE.get(wrapper), require(wrapper, "worker.model_runner")
    if limit := limit_for_unknown_runner(runner):
        state.limits = [limit]
        return
    _prepare_zeroer(wrapper, config)
    if state.limits or (state.nans_unhandled_because and state.settings.verify is False):
        return
    state.cannot_rewind_because = reason_or_error_of(partial(_prepare_rewinder, state, runner))
    state.nans_unhandled_because = (
        state.nans_unhandled_because
        or state.cannot_rewind_because
        or reason_or_error_of(partial(_prepare_for_nans, state, runner))
    )


def _prepare_zeroer(wrapper: WorkerWrapperBase, config: KVCacheConfig) -> None:
    """Build a zeroer without installing it, or record the limits that forbid one."""
    state = STATE.get(wrapper)
    if not config.kv_cache_tensors:
        # The engine sends block ids even to a pipeline stage that has no cache.
        build_empty_zeroer(state, config.num_blocks)
        return
    state.planned_blocks = config.num_blocks
    runner = wrapper.worker.model_runner
    adapter = adapter_for(runner)
    state.limits = worker_limits(wrapper.vllm_config, config) or adapter.limits()
    state.limits += _connector_limits(wrapper.worker)
    if state.limits:
        return
    try:
        require_whole_blocks(adapter.cache_views(), config.num_blocks)
        build_zeroer(state, runner, config.num_blocks)
    except (UnsafeLayoutError, UnsupportedDeviceError) as error:
        state.limits = [str(error)]


def _prepare_rewinder(state: WorkerState, runner: ModelRunner) -> None:
    """The engine preempts a request to repair it, after a NaN or a corrupt block."""
    if not is_v2(runner) and not require(runner, "is_pooling_model"):
        state.rewinder = V1Rewinder(runner)


def _prepare_for_nans(state: WorkerState, runner: ModelRunner) -> str | None:
    """Build and test the check of the logits, before vLLM's warm-up uses it, or say why not."""
    never_arise = adapter_for(runner).reason_nans_never_arise()
    if reason := never_arise or sampling.reason_logits_cannot_be_checked(runner):
        return reason
    if sampling.samples_tokens(runner):
        backend = backend_for(runner.device, state.settings.backend)
        guard, model = backend.load_logits_guard()(runner.device), require(runner, "model_config")
        # Some models compute their logits in full precision.
        for dtype in dict.fromkeys([model.dtype, torch.float32]):
            if fault := find_wrong_check(guard, runner.device, dtype, model.get_vocab_size()):
                return f"the check of the logits failed its self-test: {fault}"
        state.logits_check = LogitsCheck(runner, guard)
    return None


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


def _connector_limits(worker: Worker) -> list[str]:
    """Code that a connector has put into the runner can write to a block before its clear."""
    connector = worker_connector()
    if connector is None or not (patched := methods_patched_by(connector, worker)):
        return []
    return [
        f"the package of the KV connector {type(connector).__name__} has replaced "
        f"{', '.join(patched)}, so it can write to blocks outside vLLM's connector interface"
    ]
