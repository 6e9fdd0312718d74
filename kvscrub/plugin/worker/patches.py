"""Every patch of a worker, in one table, with one wrapper for each method.

The zeroer needs none, because a `RunnerAdapter` puts it where the runner looks for its own.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from kvscrub.integration.protocols import KVCacheConfig
from kvscrub.plugin.compat import probes, sampling
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.runner import build_vllms_zeroer, request_update_method
from kvscrub.plugin.compat.weights import methods_that_write_weights
from kvscrub.plugin.patching import Patch, Patches, replaced
from kvscrub.plugin.worker import cache
from kvscrub.plugin.worker.drafts import verify_sound_drafts
from kvscrub.plugin.worker.prepare import prepare
from kvscrub.plugin.worker.state import STATE
from kvscrub.plugin.worker.step import WorkerStep

_WEIGHTS_TAG = "weights"


def _table(wrapper: WorkerWrapperBase) -> Iterator[Patch]:
    """Yield the patches that the worker needs. A row serves every release unless it names some."""
    state, worker = STATE.get(wrapper), wrapper.worker
    check, guard, transfers = state.logits_check, state.graph_guard, state.transfer_order
    # Ray copies the methods of the wrapper's class before any plugin loads, but not these.
    yield Patch(wrapper, "initialize_from_config", partial(_initialize_from_config, wrapper))
    yield Patch(wrapper, "shutdown", partial(_shutdown, wrapper))
    if check:
        # A NaN in the drafter's probabilities would make the rejection sampler pick any token.
        for drafter, method in sampling.draft_logits_methods(worker.model_runner):
            yield Patch(drafter, method, check.compute_draft_logits)
    if state.runs_as_stock or not (state.has_started or check or state.rewinder):
        return

    runner, step = worker.model_runner, WorkerStep(state, worker.model_runner)
    if state.is_enabled:
        # Follows new cache tensors, flushes stores, and checks that the step's list was cleared.
        yield Patch(runner, "execute_model", step.execute_model)
    if guard and runner.parallel_config.pipeline_parallel_size > 1:
        # For V1, and V2 before 0.28. It can go from 0.34.
        yield Patch(worker, "execute_model", step.execute_pipeline_stage)

    if (
        # Marks the point in the step that a connector's loads wait for.
        (transfers and transfers.delays_loads)
        # For R-SWA, and for windows that the runner does not mask, as none does before 0.33.
        or state.rewrites_block_tables
        # These two are for V1, and can go from 0.34.
        or state.drops_pooled_chunks
        or state.rewinder
    ):
        yield Patch(runner, request_update_method(runner), step.update_requests)
    if transfers and transfers.waits_on_host:
        # This connector's loads run on no stream that could wait for the clear.
        yield Patch(transfers.connector, "start_load_kv", transfers.start_load_kv)
    for gaps in state.gap_zeroers.values():
        # A store that is smaller than its slot would leave an earlier copy's bytes in the rest.
        yield Patch(gaps.layout.copier, gaps.layout.submit_method, gaps.submit)
        yield Patch(gaps.layout.copier, "wait", gaps.wait)
        yield Patch(gaps.layout.copier, "get_finished", gaps.get_finished)

    if (
        # Reports the requests that have a NaN.
        check
        # An engine that has queued the sampling does not see an error from `execute_model`.
        or (state.is_enabled and state.settings.strict)
        # For V1, and for V2's drafter before 0.28. They can go from 0.34.
        or state.rewinder
        or (guard and guard.covers_drafter)
    ):
        yield Patch(runner, "sample_tokens", step.sample_tokens)
    if check:
        # V2 computes the logits inside `sample_tokens`, so they are checked where they are made.
        for owner, method in sampling.logits_methods(runner):
            yield Patch(owner, method, check.compute_logits)
    if check and check.verifier:
        # For the drafters that compute their logits in kernels of their own.
        yield Patch(check.verifier, "rejection_sample", verify_sound_drafts)
    if (state.is_enabled or (check and check.head)) and probes.CAPTURE_MODEL.exists_on(runner):
        # Captures the check for NaN too, and clears what the capture left in the null block.
        yield Patch(runner, "capture_model", partial(_capture_model, wrapper))

    # RL frameworks put workers to sleep without telling the engine. With sleep mode on, a worker
    # that lacks these methods stops start-up.
    can_sleep = probes.SLEEP.exists_on(worker) or worker.vllm_config.model_config.enable_sleep_mode
    if state.has_started and can_sleep:
        yield Patch(worker, "sleep", partial(_sleep, wrapper))
        yield Patch(worker, "wake_up", partial(_wake_up, wrapper))
    if state.has_started and probes.DISCARD.exists_on(worker):
        yield Patch(worker, "discard", partial(_discard, wrapper))

    if watcher := state.weights:
        # A trainer in this process calls these without going through the engine.
        for owner, method in methods_that_write_weights(worker):
            yield Patch(owner, method, watcher.write)
        if watcher.lora_manager:
            # vLLM also loads adapters by itself, in a step.
            yield Patch(watcher.lora_manager, "_load_adapter", watcher.load_adapter)


def install(wrapper: WorkerWrapperBase) -> None:
    """Install the rows of the table that are not in place yet. Each phase of start-up calls this.

    The others are left alone, because another plugin may have wrapped them since.
    """
    state, worker = STATE.get(wrapper), wrapper.worker
    rows = [row for row in _table(wrapper) if (id(row.owner), row.method) not in state.patched]
    state.patched.update((id(row.owner), row.method) for row in rows)
    patches = Patches(rows)
    state.patches.callback(patches.uninstall)
    patches.install()
    # vLLM refuses a worker extension that repeats a name of the worker's class, so this method for
    # users goes on the instance.
    if state.has_started and "clear_kv_cache" not in dir(worker):
        clear_all = partial(cache.clear_all, wrapper)
        state.patches.enter_context(replaced(worker, "clear_kv_cache", clear_all))


def uninstall(wrapper: WorkerWrapperBase) -> None:
    state = STATE.get(wrapper)
    state.patches.close()
    state.patched.clear()


def run_as_stock(wrapper: WorkerWrapperBase, is_stock: bool) -> None:
    """For benchmarks: switch an idle worker to vLLM's own step and zeroer, or back to kvscrub's.

    The patch on a draft model's logits stays, because a CUDA graph may have captured it.
    """
    state, runner = STATE.get(wrapper), wrapper.worker.model_runner
    if is_stock == state.runs_as_stock:
        return
    uninstall(wrapper)
    members = vars(runner)
    present = {name: members.pop(name) for name in state.zeroer_attributes & members.keys()}
    if state.other_zeroer is not None:
        members.update(state.other_zeroer)
    elif present:
        build_vllms_zeroer(runner, present)
    state.runs_as_stock, state.other_zeroer = is_stock, present
    install(wrapper)


def _initialize_from_config(
    wrapper: WorkerWrapperBase,
    initialize: Callable[[Sequence[KVCacheConfig]], object],
    kv_cache_configs: Sequence[KVCacheConfig],
) -> object:
    """Prepare after vLLM has allocated the cache, outside the pool that sleep frees.

    That is also before vLLM's warm-up, which captures a draft model's logits in CUDA graphs, and
    after which vLLM reports any compilation as a fault.
    """
    result = initialize(kv_cache_configs)
    prepare(wrapper, kv_cache_configs[wrapper.global_rank])
    install(wrapper)
    return result


def _capture_model(
    wrapper: WorkerWrapperBase, capture_model: Callable[..., int], *args: object, **kwargs: object
) -> int:
    """Return the bytes of vLLM's graphs and of kvscrub's, which vLLM then counts as its own.

    By now vLLM has tuned its kernels, and has yet to size an extensible cache by the free memory.
    """
    num_bytes = capture_model(*args, **kwargs)
    for_activations = probes.PEAK_ACTIVATION_BYTES.read(wrapper.worker) or 0
    if (check := STATE.get(wrapper).logits_check) and (own_bytes := check.capture(for_activations)):
        num_bytes += own_bytes
    cache.clear_null_block(wrapper)
    return num_bytes


def _sleep(
    wrapper: WorkerWrapperBase, sleep: Callable[..., object], *args: object, **kwargs: object
) -> object:
    if watcher := STATE.get(wrapper).weights:
        watcher.note_sleep(True)
    return cache.on_sleep(wrapper, sleep, *args, **kwargs)


def _discard(
    wrapper: WorkerWrapperBase, discard: Callable[..., object], tags: Collection[str]
) -> object:
    if (watcher := STATE.get(wrapper).weights) and _WEIGHTS_TAG in tags:
        watcher.note_sleep(True)
    return cache.on_discard(wrapper, discard, tags)


def _wake_up(
    wrapper: WorkerWrapperBase, wake_up: Callable[..., object], tags: Collection[str] | None = None
) -> object:
    result = cache.on_wake_up(wrapper, wake_up, tags)
    if watcher := STATE.get(wrapper).weights:
        # A trainer writes the weights between their wake and that of the cache.
        watcher.note_sleep(watcher.are_asleep and tags is not None and _WEIGHTS_TAG not in tags)
    return result


def _shutdown(wrapper: WorkerWrapperBase, shutdown: Callable[[], object]) -> object:
    """Let go first, so that vLLM's shutdown drops the last references to the cache and model."""
    uninstall(wrapper)
    STATE.get(wrapper).close()
    return shutdown()
