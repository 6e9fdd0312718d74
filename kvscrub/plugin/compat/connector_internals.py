"""What kvscrub reads inside the connectors that it knows, and a check that it is all there."""

import sys
import time
from collections.abc import Collection
from math import inf
from typing import Protocol, cast

from kvscrub.integration.attributes import require
from kvscrub.integration.connectors import Stores, Transfers
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.protocols import KVConnector, Request, Scheduler

LMCACHE_FLUSH = "need_flush_before_forward"
"""The field of an `LMCacheMPConnector`'s metadata that makes its workers end all their stores."""


class OffloadedRequest(Protocol):
    req: Request
    transfer_jobs: set[int]
    max_offload_tokens: int | None


def require_internals(connector: KVConnector, base: type, row: Transfers) -> None:
    """Raise `MissingHookError` if the connector lacks a name on which the row of `base` relies."""
    if row.lease:
        row.lease(connector, "")
    if row.stores is Stores.LIKE_OFFLOADING:
        blocks_reused_in_step(connector)
        uses_third_party_backend(connector)
        offloaded_requests(connector)
        blocks_being_offloaded(connector)
        scheduler = require(connector, "connector_scheduler")
        ours = next(cls for cls in type(scheduler).__mro__ if cls.__module__.startswith("vllm."))
        require(sys.modules[ours.__module__], "RequestOffloadState.max_offload_tokens")
    if row.stores is Stores.LIKE_LMCACHE_MP:
        metadata = require(sys.modules[base.__module__], "LMCacheMPConnectorMetadata")()
        require(metadata, LMCACHE_FLUSH)
        require(metadata, "requests")


def blocks_reused_in_step(offloading: KVConnector) -> set[int]:
    """Return the set of blocks whose stores an `OffloadingConnector` flushes in the next step.

    The connector replaces the set after every step, so do not keep it.
    """
    scheduler = require(offloading, "connector_scheduler")
    reused = connector_probes.OFFLOADING_ALLOCATED_BLOCKS.read(scheduler)
    if reused is None:
        reused = require(scheduler, connector_probes.OFFLOADING_REUSED_BLOCKS.name)
    return reused


def offloaded_requests(offloading: KVConnector) -> dict[str, OffloadedRequest]:
    """An `OffloadingConnector` tracks a request until the last of its stores has ended."""
    path = f"connector_scheduler.{connector_probes.OFFLOADING_REQUESTS.name}"
    return cast("dict[str, OffloadedRequest]", require(offloading, path))


def is_offloading_before_0_35(connector: KVConnector) -> bool:
    """This includes an unknown subclass of `OffloadingConnector`, which has the same faults."""
    scheduler = connector_probes.OFFLOADING_SCHEDULER.read(connector)
    names = connector_probes.OFFLOADING_JOBS, connector_probes.OFFLOADING_REQUESTS
    return all(name.exists_on(scheduler) for name in names)


def blocks_being_offloaded(offloading: KVConnector) -> Collection[int]:
    path = f"connector_scheduler.{connector_probes.OFFLOADING_BLOCKS_IN_STORES.name}"
    return cast("Collection[int]", require(offloading, path))


def drops_stores_of_reused_blocks(offloading: KVConnector) -> bool:
    """From 0.36, a flush drops the stores that a finished request has yet to start."""
    scheduler = require(offloading, "connector_scheduler")
    return connector_probes.OFFLOADING_REUSED_BLOCKS.exists_on(scheduler)


def limit_offloading(offloading: KVConnector, request_id: str, num_tokens: int) -> None:
    """Make an `OffloadingConnector` store no more of this request's blocks after `num_tokens`."""
    if state := offloaded_requests(offloading).get(request_id):
        limit = state.max_offload_tokens
        state.max_offload_tokens = num_tokens if limit is None else min(limit, num_tokens)


def uses_third_party_backend(offloading: KVConnector) -> bool:
    """Whether an `OffloadingConnector` stores through a back end that is not vLLM's own."""
    setting = require(offloading, "_kv_transfer_config.get_from_extra_config")
    manager = require(offloading, "connector_scheduler.manager")
    modules = type(manager).__module__, setting("spec_module_path", None)
    return any(module and not module.startswith("vllm.") for module in modules)


def is_load_checked_by_vllm(scheduler: Scheduler, request_id: str) -> bool:
    """Ask when the load starts. vLLM fails such a load unless it matches the producer's sums."""
    checksums = connector_probes.KV_CHECKSUM.read(scheduler)
    return request_id in (connector_probes.LOADS_WITH_CHECKSUMS.read(checksums) or ())


def nixl_lease(connector: object, request_id: str) -> float:
    """Return the seconds left on this request's lease. A decode node's has another length."""
    deadlines = require(connector, f"connector_scheduler.{connector_probes.NIXL_NEW_LEASES.name}")
    return float(deadlines.get(request_id, inf)) - time.perf_counter()


def moriio_lease(connector: object, request_id: str) -> float:
    path = f"connector_scheduler.{connector_probes.MORIIO_LEASE_SECONDS.name}"
    return float(require(connector, path))


def overrides(connector: object, method: str) -> bool:
    """Whether the connector's class has its own version of a method of vLLM's base class."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    return require(type(connector), method) is not require(KVConnectorBase_V1, method)
