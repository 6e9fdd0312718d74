"""The KV connectors that vLLM ships, and how to tell what a given connector is."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from kvscrub.integration import connectors as kinds
from kvscrub.integration.attributes import MissingHookError, require
from kvscrub.integration.connectors import (
    ConnectorTable,
    Label,
    Loads,
    Omits,
    OwnKey,
    Reset,
    Stores,
    Transfers,
)
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat import connector_internals, connector_probes
from kvscrub.plugin.compat.connector_files import has_only_exact_tiers, has_only_own_memory
from kvscrub.plugin.compat.connector_pools import (
    folder_of,
    has_offloading_pool,
    is_tiered,
    secondary_tiers,
)
from kvscrub.plugin.compat.protocols import KVConnector
from kvscrub.plugin.compat.versions import leading_numbers

MULTI_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector.MultiConnector"
_ORDERED_LOADS_ONLY = Transfers(Loads.ORDERED, Stores.NEVER_FLUSHED)
_OLD_LMCACHE_MP = replace(
    _ORDERED_LOADS_ONLY, forbids_nan_handling="cannot be kept from loading a bad block"
)
_BENCHMARK = Transfers(
    keeps_cache=False, forbids_clearing="fills the cache with dummy values for a benchmark"
)
_NIXL = replace(kinds.PULLED, lease=connector_internals.nixl_lease, always_loads_state=True)
_LMCACHE_SHARED_STORES = (
    "enable_nixl_storage",
    "enable_p2p",
    "enable_pd",
    "gds_path",
    "maru_path",
    "remote_storage_plugins",
    "remote_url",
    "storage_plugins",
)
"""The settings with which LMCache can load what another engine, or an earlier run, has stored."""

_ONLY_TOKENS = Omits.SALT | Omits.ADAPTER | Omits.EMBEDDINGS
_LMCACHE_KEY = OwnKey(_ONLY_TOKENS, Label.LMCACHE_TAG)
_LMCACHE_MP_KEY = OwnKey(Omits.ADAPTER | Omits.EMBEDDINGS, Label.TOKENS)
_OWN_KEYS = {
    "DynamoConnector": OwnKey(Omits.EMBEDDINGS | Omits.MEDIA, Label.SALT),
    "ExampleConnector": OwnKey(_ONLY_TOKENS, Label.TOKENS),
    "FlexKVConnectorV1": OwnKey(Omits.EMBEDDINGS | Omits.MEDIA, Label.SALT),
    "HF3FSKVConnector": OwnKey(_ONLY_TOKENS | Omits.MEDIA, Label.TOKENS),
    "LMCacheConnectorV1": _LMCACHE_KEY,
    "LMCacheConnectorV1Dynamic": _LMCACHE_KEY,
    "LMCacheMPConnector": _LMCACHE_MP_KEY,
    "LMCacheMPConnectorUpstream": _LMCACHE_MP_KEY,
}
"""By class name. A subclass, and a vendor's port, keep their base's key."""


def _moriio(connector: object) -> Transfers:
    if require(connector, "mode.name") == "READ":
        return replace(kinds.ORDERED, lease=connector_internals.moriio_lease)
    return kinds.pushed_by_producer(connector)


def _mooncake(connector: object) -> Transfers:
    """It needs no `lease`, because it fails a transfer whose blocks have expired."""
    config = require(connector, "_kv_transfer_config")
    if config.is_kv_producer and config.get_from_extra_config("transfer_mode", None) == "layerwise":
        reason = "sends layer by layer, and then stops the engine if a request is preempted"
        return replace(kinds.PULLED, forbids_nan_handling=reason)
    return kinds.PULLED


def _mooncake_store(connector: object) -> Transfers:
    """From 0.28 it takes the block pool, so that a store can hold its blocks."""
    holds_blocks = overrides(connector, "bind_gpu_block_pool")
    row = kinds.ORDERED_WITH_CACHE if holds_blocks else _ORDERED_LOADS_ONLY
    return replace(row, reset=Reset.EMPTIES)


def _simple_cpu_offload(connector: object) -> Transfers:
    """Without prefix caching it does nothing, and so has no cache to reset."""
    if (manager := require(connector, connector_probes.SIMPLE_OFFLOAD_SCHEDULER.name)) is None:
        return kinds.ORDERED
    # Without these, evicting a block with a NaN while it is being stored would stop the engine.
    require(manager, connector_probes.SIMPLE_STORE_COMPLETION.name)
    require(manager, "cpu_block_pool")
    return kinds.SIMPLE_OFFLOADING


def _lmcache(connector: object) -> Transfers:
    """It loads whole chunks, and only some of its copy kernels leave out a local hit."""
    try:
        settings = require(connector, "_lmcache_engine.config.to_dict")()
    except MissingHookError:
        return kinds.ORDERED_WITH_CACHE
    settings |= settings.get("extra_config") or {}
    is_shared = any(map(settings.get, _LMCACHE_SHARED_STORES))
    is_compressed = is_shared and settings.get("remote_serde") not in (None, "naive")
    reset = Reset.KEEPS if is_shared else Reset.LEAVES_LOCAL_LMCACHE
    row = replace(kinds.ORDERED_WITH_CACHE, reset=reset, outlives_engine=is_shared)
    if is_compressed or settings.get("enable_blending"):
        return replace(row, changes_bytes=True)
    return replace(row, returns_exact_bytes=not is_shared)


def _lmcache_mp(connector: object) -> Transfers:
    """Before LMCache 0.5.6, its flush does not wait for the stores from a GPU.

    Its reset keeps the server's locked objects and its second tier, and still returns True.
    """
    with suppress(metadata.PackageNotFoundError):  # A source tree on the path has no version.
        if leading_numbers(metadata.version("lmcache")) >= (0, 5, 6):
            return Transfers(Loads.ORDERED, Stores.LIKE_LMCACHE_MP, loads_over_hits=False)
    return _OLD_LMCACHE_MP


def _lmcache_mp_in_vllm(connector: object) -> Transfers:
    """From 0.36, vLLM's fallback is a copy of LMCache's own class. Before, it had no flush."""
    return _lmcache_mp(connector) if overrides(connector, "handle_preemptions") else _OLD_LMCACHE_MP


# Any other row that cannot be read might have forbidden clearing, so it disables kvscrub.
_ROWS_THAT_ALWAYS_ALLOW_CLEARING = (_mooncake, _mooncake_store, _simple_cpu_offload)

_IN_VLLM: ConnectorTable = {
    "decode_bench_connector.DecodeBenchConnector": _BENCHMARK,
    "example_connector.ExampleConnector": replace(
        kinds.ORDERED_WITH_CACHE, returns_exact_bytes=True
    ),
    "example_hidden_states_connector.ExampleHiddenStatesConnector": kinds.ORDERED,
    "flexkv_connector.FlexKVConnectorV1": replace(kinds.UNORDERED, reset=Reset.EMPTIES),
    "hf3fs.hf3fs_connector.HF3FSKVConnector": replace(_ORDERED_LOADS_ONLY, loads_over_hits=False),
    "hisparse.connector.HiSparseConnector": kinds.USES_FREED_BLOCKS,
    "lmcache_connector.LMCacheConnectorV1": _lmcache,
    "lmcache_mp_connector.LMCacheMPConnectorUpstream": _lmcache_mp_in_vllm,
    "mooncake.mooncake_connector.MooncakeConnector": _mooncake,
    "mooncake.mooncake_pull_connector.MooncakePullConnector": _mooncake,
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
    "umbp.connector.UMBPStoreConnector": replace(
        kinds.ORDERED_WITH_CACHE, reset=Reset.EMPTIES, loads_over_hits=False
    ),
}
_LMCACHE_DYNAMIC = "integration.vllm.lmcache_connector_v1.LMCacheConnectorV1Dynamic"
KNOWN_CONNECTORS: ConnectorTable = {
    **{f"vllm.distributed.kv_transfer.kv_connector.v1.{name}": _IN_VLLM[name] for name in _IN_VLLM},
    # Its `start_load_kv` does nothing: its scheduler side starts the loads.
    "kvbm.vllm_integration.connector.dynamo_connector.DynamoConnector": kinds.UNORDERED,
    "lmcache.integration.vllm.lmcache_mp_connector.LMCacheMPConnector": _lmcache_mp,
    f"lmcache.{_LMCACHE_DYNAMIC}": _lmcache,
    f"lmcache.inprocess.{_LMCACHE_DYNAMIC}": _lmcache,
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


def members_of(connector: KVConnector) -> Sequence[KVConnector] | None:
    """Return a `MultiConnector`'s own members, or None for another connector."""
    members = connector_probes.MEMBER_CONNECTORS.read(connector)
    return connector_probes.PUBLIC_MEMBER_CONNECTORS.read(connector) if members is None else members


def with_members(connector: KVConnector) -> Iterator[KVConnector]:
    """Yield the connector, then every member of a `MultiConnector`, at any depth."""
    yield connector
    for member in members_of(connector) or ():
        yield from with_members(member)


def metadata_by_member(connector: KVConnector, metadata: object) -> dict[KVConnector, object]:
    """Split a step's metadata among a `MultiConnector`'s members, at any depth."""
    by_member = {connector: metadata}
    if members := members_of(connector):
        for member, its in zip(members, require(metadata, "metadata"), strict=True):
            by_member |= metadata_by_member(member, its)
    return by_member


def overrides(connector: object, method: str) -> bool:
    """Whether the connector's class has its own version of a method of vLLM's base class."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    return require(type(connector), method) is not require(KVConnectorBase_V1, method)


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def transfers_of(connector: KVConnector, device_type: str, vouched: Collection[str]) -> Transfers:
    """Return what can be relied on about the order of this connector's loads and stores.

    `vouched` has the dotted names from `KVSCRUB_ORDERED_CONNECTORS`. A listed class has ordered
    loads, and stores that are flushed on reuse, unless the table knows better.
    """
    if reason := _reason_never_to_write(connector):
        return Transfers(forbids_clearing=reason, allows_reset=False)
    transfers = _look_up(connector, {**KNOWN_CONNECTORS, **integration_for(device_type).connectors})
    own_class = type(connector)
    transfers = replace(transfers, own_key=_own_key(connector))
    can_be_vouched_for = transfers.loads is not Loads.UNORDERED and not transfers.missing_name
    if can_be_vouched_for and any(
        _transfers_like(own_class, cls) for cls in own_class.__mro__ if _is_named(cls, vouched)
    ):
        loads = Loads.ORDERED if transfers.loads is Loads.UNKNOWN else transfers.loads
        stores = Stores.FLUSHED_ON_REUSE if transfers.stores is Stores.UNKNOWN else transfers.stores
        return replace(transfers, loads=loads, stores=stores)
    if transfers.stores is Stores.UNKNOWN and not overrides(connector, "handle_preemptions"):
        return replace(transfers, stores=Stores.NEVER_FLUSHED)
    return transfers


def _own_key(connector: KVConnector) -> OwnKey | None:
    # LMCache's proxy for prefill and decode would wait for ever for a request that is left out.
    with suppress(MissingHookError):
        if require(connector, "_lmcache_engine.config.enable_pd"):
            return None
    keys = (_OWN_KEYS.get(cls.__name__) for cls in type(connector).__mro__)
    return next(filter(None, keys), None)


def _reason_never_to_write(connector: KVConnector) -> str | None:
    """Say why the connector may be using any block at any time, whatever its row says."""
    classes = type(connector).__mro__
    if MULTI_CONNECTOR in map(dotted_name, classes) and members_of(connector) is None:
        return (
            f"has no {connector_probes.MEMBER_CONNECTORS.name} in this release, so kvscrub cannot "
            "tell which connectors it holds"
        )
    for cls in classes:
        # Only a patched runner calls such a method, and it can do so before the step's clear.
        if cls.__name__ != "KVConnectorBase_V1" and (
            method := next((name for name in vars(cls) if name.startswith("start_load_kv_")), None)
        ):
            return f"starts loads in {method}, which is outside vLLM's connector interface"
    return None


def _look_up(connector: KVConnector, table: ConnectorTable) -> Transfers:
    """Return the row of the connector's class, or of its nearest base that has one.

    A subclass that changes how its base transfers is unknown, and so is a connector that lacks a
    private name that its row needs.
    """
    base = next((cls for cls in type(connector).__mro__ if dotted_name(cls) in table), None)
    if base is None:
        return kinds.UNKNOWN
    row = table[dotted_name(base)]
    try:
        of_base = row(connector) if callable(row) else row
    except MissingHookError as error:
        reason = f"has no {error.hook} in this release, so kvscrub cannot tell how it uses blocks"
        if row in _ROWS_THAT_ALWAYS_ALLOW_CLEARING:
            return Transfers(forbids_nan_handling=reason, missing_name=error.hook)
        return Transfers(forbids_clearing=reason, allows_reset=False)
    if of_base.forbids_clearing:
        return of_base
    if not _transfers_like(type(connector), base):
        return _as_unknown(of_base)
    try:
        connector_internals.require_internals(connector, base, of_base)
    except MissingHookError as error:
        return replace(_as_unknown(of_base), missing_name=error.hook)
    if of_base.stores is Stores.LIKE_OFFLOADING:
        of_base = _with_tiers(of_base, connector)
    if require(type(connector), "reset_cache") is not require(base, "reset_cache"):
        return replace(of_base, reset=Reset.KEEPS)
    return of_base


def _with_tiers(row: Transfers, offloading: KVConnector) -> Transfers:
    """An `OffloadingConnector` confirms every reset, but empties only its pool in host memory."""
    row = replace(row, returns_exact_bytes=has_only_exact_tiers(offloading))
    row = replace(row, outlives_engine=not has_only_own_memory(offloading))
    with suppress(MissingHookError):
        if has_offloading_pool(offloading):
            if not is_tiered(offloading):
                return row
            has_only_files = all(map(folder_of, secondary_tiers(offloading)))
            return replace(row, reset=Reset.LEAVES_FILES if has_only_files else Reset.KEEPS)
    return replace(row, reset=Reset.KEEPS, has_host_pool=False)


def _as_unknown(row: Transfers) -> Transfers:
    """Treat the connector as unknown, but keep its row's restrictions."""
    has_early_loads = row.loads in (Loads.UNORDERED, Loads.ORDERED_WITH_ONE_RANK)
    # LMCache's own flush misses early releases, and kvscrub cannot ask an unknown class for more.
    is_unflushed = row.stores in (Stores.NEVER_FLUSHED, Stores.LIKE_LMCACHE_MP)
    return Transfers(
        Loads.UNORDERED if has_early_loads else Loads.UNKNOWN,
        Stores.NEVER_FLUSHED if is_unflushed else Stores.UNKNOWN,
        changes_bytes=row.changes_bytes,
        forbids_nan_handling=row.forbids_nan_handling,
    )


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
