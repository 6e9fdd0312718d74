"""Attaches kvscrub's RPC handlers to `WorkerWrapperBase`, which holds any platform's worker."""

from types import ModuleType

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.worker import (
    audit,
    cache,
    lmcache,
    nan,
    offload,
    reads,
    self_test,
    startup,
    status,
    tenant_data,
)


def patch_worker(module: ModuleType) -> None:
    wrapper_class: type[WorkerWrapperBase] = require(module, "WorkerWrapperBase")
    require(wrapper_class, "initialize_from_config")
    require(wrapper_class, "shutdown")

    worker_calls.configure.add_handler(wrapper_class, startup.configure)
    worker_calls.vendor.add_handler(wrapper_class, startup.vendor)
    worker_calls.enable.add_handler(wrapper_class, startup.enable)
    worker_calls.self_test.add_handler(wrapper_class, self_test.self_test)
    worker_calls.check_can_handle_nans.add_handler(wrapper_class, self_test.check_can_handle_nans)
    worker_calls.stop_handling_nans.add_handler(wrapper_class, startup.stop_handling_nans)
    worker_calls.disable.add_handler(wrapper_class, startup.disable)
    worker_calls.needs_groups.add_handler(wrapper_class, startup.needs_groups)
    worker_calls.accept_freed_entries.add_handler(wrapper_class, startup.accept_freed_entries)
    worker_calls.start_zeroing_gaps.add_handler(wrapper_class, startup.start_zeroing_gaps)
    worker_calls.watch_weights.add_handler(wrapper_class, startup.watch_weights)
    worker_calls.digest_weights.add_handler(wrapper_class, startup.digest_weights)
    worker_calls.digest_adapter.add_handler(wrapper_class, startup.digest_adapter)
    worker_calls.status.add_handler(wrapper_class, status.status)
    worker_calls.is_cache_available.add_handler(wrapper_class, cache.is_cache_available)
    worker_calls.has_newly_woken.add_handler(wrapper_class, cache.has_newly_woken)
    worker_calls.check_can_clear.add_handler(wrapper_class, cache.check_can_clear)
    worker_calls.clear_all.add_handler(wrapper_class, cache.clear_all)
    worker_calls.clear_freed.add_handler(wrapper_class, cache.clear_freed)
    worker_calls.forget.add_handler(wrapper_class, cache.forget)
    worker_calls.drop_tenant_data.add_handler(wrapper_class, tenant_data.drop_tenant_data)
    worker_calls.zero_host_slots.add_handler(wrapper_class, offload.zero_host_slots)
    worker_calls.empty_lmcache.add_handler(wrapper_class, lmcache.empty_lmcache)
    worker_calls.expire_lmcache.add_handler(wrapper_class, lmcache.expire_lmcache)
    worker_calls.id_in_lmcache.add_handler(wrapper_class, lmcache.id_in_lmcache)
    worker_calls.scan.add_handler(wrapper_class, audit.scan)
    worker_calls.find_nans.add_handler(wrapper_class, nan.find_nans)
    worker_calls.prepare_reads.add_handler(wrapper_class, reads.prepare_reads)
    worker_calls.read_blocks.add_handler(wrapper_class, reads.read_blocks)
    worker_calls.undo_steps.add_handler(wrapper_class, nan.undo_steps)
    worker_calls.count_nan_requests.add_handler(wrapper_class, nan.count_nan_requests)
