"""A worker's cache between steps: whether it can be reached, and the clears that run then."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.integration.step_ids import StepIds
from kvscrub.integration.zeroer import RunnerZeroer
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.worker import allow_late_compilation, is_cache_lent
from kvscrub.plugin.registration import NOT_LOADED
from kvscrub.plugin.worker.state import STATE
from kvscrub.plugin.worker.zeroer import build_zeroer, follow_new_tensors, require_new_tensors_fit

CACHE_TAG = "kv_cache"


def clear_all(wrapper: WorkerWrapperBase) -> None:
    """Zero this worker's whole cache. Pause the engine and drop the prefix hashes first."""
    if zeroer := require_zeroer(wrapper):
        with synchronized(wrapper):
            zeroer.clear_all()
        STATE.get(wrapper).num_losses += 1
        count = zeroer.counts.by_cause["reset"]
        count["blocks"] += zeroer.num_blocks
        count["bytes"] += zeroer.num_blocks * zeroer.bytes_per_block


def clear_freed(wrapper: WorkerWrapperBase, block_ids: StepIds) -> bool:
    """Zero the blocks. Returns False, and touches nothing, if the cache cannot be cleared now."""
    zeroer = _available_zeroer(wrapper)
    if zeroer is None:
        # A pipeline stage with no cache has nothing to clear.
        return not STATE.get(wrapper).planned_blocks
    with synchronized(wrapper):
        zeroer.zero_block_ids(block_ids)
    return True


def forget(wrapper: WorkerWrapperBase, block_ids: list[int]) -> int:
    """Zero the blocks and the null block, and return the bytes of the former."""
    zeroer = require_zeroer(wrapper)
    if zeroer is None:
        return 0
    count = zeroer.counts.by_cause["forget"]
    bytes_before = count["bytes"]
    with synchronized(wrapper):
        if block_ids:
            zeroer.zero_freed(block_ids, "forget")
        # A padded row computes from what an earlier request left in the runner's buffers.
        zeroer.zero_null_block()
    return count["bytes"] - bytes_before


def clear_null_block(wrapper: WorkerWrapperBase) -> None:
    """Zero block 0, which no allocation clears, after something other than a step has filled it."""
    if STATE.get(wrapper).is_enabled and (zeroer := _available_zeroer(wrapper)):
        with synchronized(wrapper):
            zeroer.zero_null_block()


def is_cache_available(wrapper: WorkerWrapperBase) -> bool:
    return _cache_unavailable_reason(wrapper) is None


def check_can_clear(wrapper: WorkerWrapperBase) -> str | None:
    """Return why `require_zeroer` would raise, or None."""
    if not STATE.is_set(wrapper):
        return NOT_LOADED
    try:
        require_zeroer(wrapper)
    except KVScrubError as error:
        return str(error)
    return None


def _available_zeroer(wrapper: WorkerWrapperBase) -> RunnerZeroer | None:
    """`require_zeroer`, but None where that would raise."""
    try:
        return require_zeroer(wrapper)
    except KVScrubError:
        return None


def require_zeroer(wrapper: WorkerWrapperBase) -> RunnerZeroer | None:
    """Return a zeroer to use between steps, or None if this worker has no cache.

    Raises if the cache is unavailable or unsafe to clear. If a connector has disabled kvscrub,
    there is no zeroer, so the first call builds one.
    """
    state = STATE.get(wrapper)
    if reason := _cache_unavailable_reason(wrapper):
        raise InvalidValueError(reason)
    runner = wrapper.worker.model_runner
    follow_new_tensors(state, runner)
    if not state.allows_reset:
        raise InvalidValueError("; ".join(state.limits))
    if not state.planned_blocks:
        return None
    if state.zeroer is not None:
        return state.zeroer
    with allow_late_compilation():
        require_new_tensors_fit(runner, state.num_blocks)
        return build_zeroer(state, runner, state.num_blocks)


@contextmanager
def synchronized(wrapper: WorkerWrapperBase) -> Iterator[None]:
    """Wait for the device before and after the `with` block.

    The first wait lets work on other streams end. The second is needed because sleep may unmap
    the memory next.
    """
    device = wrapper.worker.model_runner.device
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    yield
    synchronize(device)


def _cache_unavailable_reason(wrapper: WorkerWrapperBase) -> str | None:
    state = STATE.get(wrapper)
    if state.is_asleep:
        return "the cache is asleep; wake it up first"
    if state.planned_blocks and is_cache_lent(wrapper.worker):
        return "the cache's memory is lent to a weight update; finish the update first"
    return None


def on_sleep(
    wrapper: WorkerWrapperBase, sleep: Callable[..., object], *args: object, **kwargs: object
) -> object:
    _give_up_cache(wrapper)
    return sleep(*args, **kwargs)


def on_discard(
    wrapper: WorkerWrapperBase, discard: Callable[..., object], tags: Collection[str]
) -> object:
    if CACHE_TAG in tags:
        _give_up_cache(wrapper)
    return discard(tags)


def _give_up_cache(wrapper: WorkerWrapperBase) -> None:
    """Call this first, because vLLM's own checks can raise after it has unmapped the memory."""
    STATE.get(wrapper).is_asleep = True
    # A read of blocks may still be queued, and not every release waits before it unmaps them.
    device = wrapper.worker.model_runner.device
    torch.get_device_module(device).synchronize(device)


def on_wake_up(
    wrapper: WorkerWrapperBase, wake_up: Callable[..., object], tags: Collection[str] | None = None
) -> object:
    result, state = wake_up(tags), STATE.get(wrapper)
    if state.is_asleep and (tags is None or CACHE_TAG in tags):
        state.is_asleep, state.has_woken = False, True
        state.num_losses += 1
        clear_null_block(wrapper)
    return result


def has_newly_woken(wrapper: WorkerWrapperBase) -> bool:
    """Return whether the cache has woken, and so lost its contents, since the last such call."""
    state = STATE.get(wrapper)
    has_woken, state.has_woken = state.has_woken, False
    return has_woken
