"""The KV connectors that vLLM ships, and how to tell what a given connector is."""

import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from kvscrub.integration import connectors as kinds
from kvscrub.integration.attributes import require
from kvscrub.integration.connectors import ConnectorTable, Loads, Stores, Transfers
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.protocols import KVConnector
from kvscrub.plugin.compat.versions import leading_numbers

_ORDERED_LOADS_ONLY = Transfers(Loads.ORDERED, Stores.NEVER_FLUSHED)
_OLD_LMCACHE_MP = replace(_ORDERED_LOADS_ONLY, loads_unasked=True)
_BENCHMARK = Transfers(
    keeps_cache=False, forbids_clearing="fills the cache with dummy values for a benchmark"
)
_NIXL = Transfers(Loads.ORDERED, Stores.LIKE_NIXL, keeps_cache=False)


def _moriio(connector: object) -> Transfers:
    is_read_mode = require(connector, "mode.name") == "READ"
    return kinds.ORDERED if is_read_mode else kinds.pushed_by_producer(connector)


def _mooncake_store(connector: object) -> Transfers:
    """From 0.28 it takes the block pool, so that a store can hold its blocks."""
    holds_blocks = overrides(connector, "bind_gpu_block_pool")
    return kinds.ORDERED_WITH_CACHE if holds_blocks else _ORDERED_LOADS_ONLY


def _simple_cpu_offload(connector: object) -> Transfers:
    """Without prefix caching it does nothing, and so has no cache to reset."""
    is_active = require(connector, "scheduler_manager") is not None
    return kinds.ORDERED_WITH_CACHE if is_active else kinds.ORDERED


def _lmcache_mp(connector: object) -> Transfers:
    """Before LMCache 0.5.6, its flush does not wait for the stores from a GPU."""
    with suppress(metadata.PackageNotFoundError):  # A source tree on the path has no version.
        if leading_numbers(metadata.version("lmcache")) >= (0, 5, 6):
            return Transfers(Loads.ORDERED, Stores.LIKE_LMCACHE_MP)
    return _OLD_LMCACHE_MP


_IN_VLLM: ConnectorTable = {
    "decode_bench_connector.DecodeBenchConnector": _BENCHMARK,
    "example_connector.ExampleConnector": kinds.ORDERED_WITH_CACHE,
    "example_hidden_states_connector.ExampleHiddenStatesConnector": kinds.ORDERED,
    "flexkv_connector.FlexKVConnectorV1": kinds.UNKNOWN,
    "hf3fs.hf3fs_connector.HF3FSKVConnector": _ORDERED_LOADS_ONLY,
    "hisparse.connector.HiSparseConnector": kinds.USES_FREED_BLOCKS,
    "lmcache_connector.LMCacheConnectorV1": kinds.ORDERED_WITH_CACHE,
    "lmcache_mp_connector.LMCacheMPConnectorUpstream": _OLD_LMCACHE_MP,
    "mooncake.mooncake_connector.MooncakeConnector": kinds.ORDERED,
    "mooncake.mooncake_pull_connector.MooncakePullConnector": kinds.ORDERED,
    "mooncake.store.connector.MooncakeStoreConnector": _mooncake_store,
    "mooncake_store.connector.MooncakeStoreConnector": _mooncake_store,
    "moriio.moriio_connector.MoRIIOConnector": _moriio,
    "multi_connector.MultiConnector": kinds.ORDERED,
    "nixl.connector.NixlConnector": _NIXL,
    "nixl.connector.NixlPullConnector": _NIXL,
    "nixl.connector.NixlPushConnector": replace(_NIXL, loads=Loads.ORDERED_WITH_ONE_RANK),
    "offloading_connector.OffloadingConnector": kinds.OFFLOADING,
    "p2p.p2p_nccl_connector.P2pNcclConnector": replace(_ORDERED_LOADS_ONLY, keeps_cache=False),
    "prefill_bench_connector.PrefillBenchConnector": _BENCHMARK,
    "simple_cpu_offload_connector.SimpleCPUOffloadConnector": _simple_cpu_offload,
    "umbp.connector.UMBPStoreConnector": kinds.ORDERED_WITH_CACHE,
}
_LMCACHE_DYNAMIC = "integration.vllm.lmcache_connector_v1.LMCacheConnectorV1Dynamic"
KNOWN_CONNECTORS: ConnectorTable = {
    **{f"vllm.distributed.kv_transfer.kv_connector.v1.{name}": _IN_VLLM[name] for name in _IN_VLLM},
    "lmcache.integration.vllm.lmcache_mp_connector.LMCacheMPConnector": _lmcache_mp,
    f"lmcache.{_LMCACHE_DYNAMIC}": kinds.ORDERED_WITH_CACHE,
    f"lmcache.inprocess.{_LMCACHE_DYNAMIC}": kinds.ORDERED_WITH_CACHE,
}

# A subclass that overrides only these still transfers as its base does. Even `__init__` can
# replace the object that starts the transfers.
_METHODS_THAT_TRANSFER_NOTHING = frozenset(
    [
        "build_kv_connector_stats",
        "build_prom_metrics",
        "get_kv_connector_kv_cache_events",
        "get_kv_connector_stats",
        "reset_cache",
        "shutdown",
        "take_events",
    ]
)


def with_members(connector: KVConnector) -> Iterator[KVConnector]:
    """Yield the connector, then every member of a `MultiConnector`, at any depth."""
    yield connector
    for member in connector_probes.MEMBER_CONNECTORS.read(connector) or ():
        yield from with_members(member)


def without_multi(connector: KVConnector) -> list[KVConnector]:
    """Return the connector, or for a `MultiConnector` the members that do the transfers."""
    return [
        one
        for one in with_members(connector)
        if not connector_probes.MEMBER_CONNECTORS.exists_on(one)
    ]


def blocks_reused_in_step(offloading: KVConnector) -> set[int]:
    """Return the set of blocks whose stores an `OffloadingConnector` flushes in the next step.

    The connector replaces the set after every step, so do not keep it.
    """
    scheduler = require(offloading, "connector_scheduler")
    reused = connector_probes.OFFLOADING_ALLOCATED_BLOCKS.read(scheduler)
    if reused is None:
        reused = require(scheduler, connector_probes.OFFLOADING_REUSED_BLOCKS.name)
    return reused


def overrides(connector: object, method: str) -> bool:
    """Whether the connector's class has its own version of a method of vLLM's base class."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    return require(type(connector), method) is not require(KVConnectorBase_V1, method)


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def transfers_of(connector: KVConnector, device_type: str, vouched: Collection[str]) -> Transfers:
    """Return what can be relied on about the order of this connector's loads and stores.

    `vouched` has the dotted names from `KVSCRUB_ORDERED_CONNECTORS`. A listed class has ordered
    loads, and stores that are flushed on reuse unless the table knows better.
    """
    transfers = _look_up(connector, {**KNOWN_CONNECTORS, **integration_for(device_type).connectors})
    own_class = type(connector)
    if any(_transfers_like(own_class, cls) for cls in own_class.__mro__ if _is_named(cls, vouched)):
        stores = Stores.FLUSHED_ON_REUSE if transfers.stores is Stores.UNKNOWN else transfers.stores
        return replace(transfers, loads=Loads.ORDERED, stores=stores)
    if transfers.stores is Stores.UNKNOWN and not overrides(connector, "handle_preemptions"):
        return replace(transfers, stores=Stores.NEVER_FLUSHED)
    return transfers


def _look_up(connector: KVConnector, table: ConnectorTable) -> Transfers:
    """Return the row of the connector's class, or of its nearest base that has one.

    A subclass that changes how its base transfers is unknown, but keeps its base's dangers.
    """
    base = next((cls for cls in type(connector).__mro__ if dotted_name(cls) in table), None)
    if base is None:
        return kinds.UNKNOWN
    row = table[dotted_name(base)]
    of_base = row(connector) if callable(row) else row
    if of_base.forbids_clearing or _transfers_like(type(connector), base):
        return of_base
    if of_base.stores in (Stores.NEVER_FLUSHED, Stores.LIKE_LMCACHE_MP):
        # LMCache's own flush misses early releases, and kvscrub cannot ask a subclass for more.
        return Transfers(stores=Stores.NEVER_FLUSHED, loads_unasked=of_base.loads_unasked)
    return kinds.UNKNOWN


def _transfers_like(subclass: type, base: type) -> bool:
    """Whether the subclass overrides nothing of its base that could affect a transfer."""
    added = [cls for cls in subclass.__mro__ if cls not in base.__mro__]
    members = {name for cls in added for name in vars(cls) if _is_behaviour(name)}
    return members & set(dir(base)) <= _METHODS_THAT_TRANSFER_NOTHING


def _is_behaviour(name: str) -> bool:
    """False for the entries that Python itself puts in every class, such as `__module__`."""
    if name.startswith("__"):
        return name in ("__new__", "__init__", "__getattribute__", "__setattr__")
    return name != "_abc_impl"


def _is_named(cls: type, dotted_names: Collection[str]) -> bool:
    """A class also goes by its name in any loaded module that imports it."""
    for module, _, name in (dotted.rpartition(".") for dotted in dotted_names):
        if module in sys.modules and vars(sys.modules[module]).get(name) is cls:
            return True
    return dotted_name(cls) in dotted_names
