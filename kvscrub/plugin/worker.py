"""The worker's side: hooks and RPC methods on the wrapper that every platform's worker sits in."""

import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from kvscrub.adapters.hooks import require
from kvscrub.plugin.patching import wrap
from kvscrub.plugin.scrubber import Scrubber
from kvscrub.plugin.settings import Settings
from kvscrub.plugin.status import WorkerStatus, status_when_off


def patch(module: ModuleType) -> None:
    wrapper_class = require(module, "WorkerWrapperBase")
    wrapper_class._kvscrub = None
    require(wrapper_class, "initialize_from_config")
    require(wrapper_class, "shutdown")
    for method in (
        kvscrub_configure,
        kvscrub_start,
        kvscrub_stand_by,
        kvscrub_needs_groups,
        kvscrub_status,
    ):
        setattr(wrapper_class, method.__name__, method)


def kvscrub_configure(wrapper: Any, settings: Settings) -> None:
    wrapper._kvscrub = Scrubber(settings)
    # On the instance, since Ray copies the class's methods before any plugin loads.
    wrap(wrapper, "initialize_from_config", partial(_prepare_afterwards, weakref.proxy(wrapper)))
    wrap(wrapper, "shutdown", partial(_close_first, wrapper._kvscrub))


def kvscrub_start(wrapper: Any, num_blocks: int) -> WorkerStatus:
    wrapper._kvscrub.start(wrapper.worker, num_blocks)
    return kvscrub_status(wrapper)


def kvscrub_stand_by(wrapper: Any, limits: list[str]) -> None:
    wrapper._kvscrub.stand_by(limits)


def kvscrub_needs_groups(wrapper: Any) -> bool:
    return bool(wrapper._kvscrub.needs_groups)


def kvscrub_status(wrapper: Any) -> WorkerStatus:
    scrubber: Scrubber | None = wrapper._kvscrub
    rank = wrapper.global_rank
    return status_when_off(rank) if scrubber is None else scrubber.status(rank)


def _prepare_afterwards(
    wrapper: Any, initialize: Callable[..., Any], kv_cache_configs: list[Any]
) -> Any:
    """Afterwards the real cache is bound, and the memory pools that sleep discards are left."""
    result = initialize(kv_cache_configs)
    wrapper._kvscrub.prepare(wrapper, kv_cache_configs[wrapper.global_rank])
    return result


def _close_first(scrubber: Scrubber, shutdown: Callable[[], Any]) -> Any:
    """First, because vLLM's shutdown expects to drop the last reference to the cache."""
    scrubber.close()
    return shutdown()
