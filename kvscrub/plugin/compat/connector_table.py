"""What is known about each KV connector that vLLM or LMCache ships.

`docs/development.md` has the evidence for the rows, and `connectors.py` looks a connector up.
"""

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
from kvscrub.plugin.compat import connector_internals, connector_probes
from kvscrub.plugin.compat.connector_internals import overrides
from kvscrub.plugin.compat.versions import leading_numbers

_ONLY_TOKENS = Omits.SALT | Omits.ADAPTER | Omits.EMBEDDINGS
_TOKENS_AND_SALT = OwnKey(Omits.EMBEDDINGS | Omits.MEDIA, Label.SALT)
_ORDERED_LOADS_ONLY = Transfers(Loads.ORDERED, Stores.NEVER_FLUSHED)
_LMCACHE = replace(kinds.ORDERED_WITH_CACHE, own_key=OwnKey(_ONLY_TOKENS, Label.LMCACHE_TAG))
_LMCACHE_MP = Transfers(
    Loads.ORDERED,
    Stores.LIKE_LMCACHE_MP,
    own_key=OwnKey(Omits.ADAPTER | Omits.EMBEDDINGS, Label.TOKENS),
    loads_over_hits=False,
)
_OLD_LMCACHE_MP = replace(
    _ORDERED_LOADS_ONLY,
    own_key=_LMCACHE_MP.own_key,
    forbids_nan_handling="cannot be kept from loading a bad block",
)
_BENCHMARK = Transfers(
    keeps_cache=False, forbids_clearing="fills the cache with dummy values for a benchmark"
)
_NIXL = replace(kinds.PULLED, lease=connector_internals.nixl_lease, always_loads_state=True)
_LMCACHE_SHARED_STORES = (
    "enable_nixl_storage",
    "enable_p2p",
    "gds_path",
    "maru_path",
    "remote_storage_plugins",
    "remote_url",
    "storage_plugins",
)
"""The settings with which LMCache can load what another engine, or an earlier run, has stored."""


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
        return _LMCACHE
    settings |= settings.get("extra_config") or {}
    is_lasting = any(map(settings.get, _LMCACHE_SHARED_STORES))
    is_shared = is_lasting or bool(settings.get("enable_pd"))
    is_compressed = is_shared and settings.get("remote_serde") not in (None, "naive")
    reset = Reset.KEEPS if is_shared else Reset.LEAVES_LOCAL_LMCACHE
    row = replace(_LMCACHE, reset=reset, outlives_engine=is_lasting)
    if settings.get("enable_pd"):
        key = OwnKey(
            Omits.EMBEDDINGS,
            Label.LMCACHE_TAG,
            is_awaited=True,
            goes_by_digests=not is_lasting,
            is_sender=settings.get("pd_role") == "sender",
        )
        row = replace(row, own_key=key)
    if is_compressed or settings.get("enable_blending"):
        return replace(row, changes_bytes=True)
    return replace(row, returns_exact_bytes=not is_shared)


def _lmcache_mp(connector: object) -> Transfers:
    """Before LMCache 0.5.6, its flush does not wait for the stores from a GPU.

    Its reset keeps the server's locked objects and its second tier, and still returns True.
    """
    with suppress(metadata.PackageNotFoundError):  # A source tree on the path has no version.
        if leading_numbers(metadata.version("lmcache")) >= (0, 5, 6):
            return _LMCACHE_MP
    return _OLD_LMCACHE_MP


def _lmcache_mp_in_vllm(connector: object) -> Transfers:
    """From 0.36, vLLM's fallback is a copy of LMCache's own class. Before, it had no flush."""
    return _lmcache_mp(connector) if overrides(connector, "handle_preemptions") else _OLD_LMCACHE_MP


# Any other row that cannot be read might have forbidden clearing, so it disables kvscrub.
ROWS_THAT_ALWAYS_ALLOW_CLEARING = (_mooncake, _mooncake_store, _simple_cpu_offload)

_IN_VLLM: ConnectorTable = {
    "decode_bench_connector.DecodeBenchConnector": _BENCHMARK,
    "example_connector.ExampleConnector": replace(
        kinds.ORDERED_WITH_CACHE,
        own_key=OwnKey(_ONLY_TOKENS, Label.TOKENS),
        returns_exact_bytes=True,
    ),
    "example_hidden_states_connector.ExampleHiddenStatesConnector": kinds.ORDERED,
    "flexkv_connector.FlexKVConnectorV1": replace(
        kinds.UNORDERED, reset=Reset.EMPTIES, own_key=_TOKENS_AND_SALT
    ),
    "hf3fs.hf3fs_connector.HF3FSKVConnector": replace(
        _ORDERED_LOADS_ONLY,
        own_key=OwnKey(_ONLY_TOKENS | Omits.MEDIA, Label.TOKENS),
        loads_over_hits=False,
    ),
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
    "kvbm.vllm_integration.connector.dynamo_connector.DynamoConnector": replace(
        kinds.UNORDERED, own_key=_TOKENS_AND_SALT
    ),
    "lmcache.integration.vllm.lmcache_mp_connector.LMCacheMPConnector": _lmcache_mp,
    f"lmcache.{_LMCACHE_DYNAMIC}": _lmcache,
    f"lmcache.inprocess.{_LMCACHE_DYNAMIC}": _lmcache,
}


def is_known_to_keep_no_store(class_name: str) -> bool:
    """For an API server, which has only the connector's name and cannot look at its members."""
    return class_name != "MultiConnector" and any(
        name.endswith(f".{class_name}") and not (callable(row) or row.keeps_cache)
        for name, row in KNOWN_CONNECTORS.items()
    )
