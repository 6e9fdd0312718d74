"""The worker's side: hooks and RPC methods on the wrapper that every platform's worker sits in."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from kvscrub.integration.hooks import require
from kvscrub.plugin import NOT_LOADED
from kvscrub.plugin.idle_cache import IdleCache
from kvscrub.plugin.patching import wrap
from kvscrub.plugin.scan import Scan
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
        kvscrub_obstacle,
        kvscrub_is_cache_away,
        kvscrub_clear_all,
        kvscrub_clear_freed,
        kvscrub_scan,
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


def kvscrub_stand_by(wrapper: Any, limits: list[str], num_blocks: int) -> None:
    wrapper._kvscrub.stand_by(wrapper.worker, limits, num_blocks)


def kvscrub_needs_groups(wrapper: Any) -> bool:
    return bool(wrapper._kvscrub.needs_groups)


def kvscrub_status(wrapper: Any) -> WorkerStatus:
    scrubber: Scrubber | None = wrapper._kvscrub
    rank = wrapper.global_rank
    return status_when_off(rank) if scrubber is None else scrubber.status(rank)


def kvscrub_obstacle(wrapper: Any) -> str | None:
    """Asked first, because a call that fails can put an executor's workers out of step."""
    return NOT_LOADED if wrapper._kvscrub is None else _idle_cache(wrapper).obstacle()


def kvscrub_is_cache_away(wrapper: Any) -> bool:
    return _idle_cache(wrapper).why_away() is not None


def kvscrub_clear_all(wrapper: Any) -> None:
    """Not `clear_kv_cache`, which may be a model package's own."""
    _idle_cache(wrapper).clear_all()


def kvscrub_clear_freed(wrapper: Any, block_ids: list[int]) -> bool:
    return _idle_cache(wrapper).clear_freed(block_ids)


def kvscrub_scan(wrapper: Any, free: list[int], live: Mapping[int, list[int]]) -> Scan:
    return _idle_cache(wrapper).scan(wrapper.global_rank, free, live)


def _idle_cache(wrapper: Any) -> IdleCache:
    idle_cache: IdleCache = wrapper._kvscrub.idle_cache
    return idle_cache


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
