"""The KV connectors that vllm-ascend ships. `docs/development.md` has the evidence."""

from dataclasses import replace
from importlib import import_module

from kvscrub.integration import connectors as kinds
from kvscrub.integration.attributes import require
from kvscrub.integration.connectors import ConnectorTable, Loads, Reset, Stores, Transfers

DEFAULT_PULL_LEASE_SECONDS = 120
_STORES_AFTER_FREE = Transfers(Loads.ORDERED, Stores.FLUSHED_ON_REUSE, reset=Reset.EMPTIES)


def _ascend_store(connector: object) -> Transfers:
    if require(connector, "use_layerwise"):
        return Transfers(forbids_clearing="loads layer by layer, without telling the scheduler")
    return _STORES_AFTER_FREE


def _abort_timeout(connector: object, request_id: str) -> float:
    return float(require(import_module("vllm.envs"), "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT"))


def _pull_lease(connector: object, request_id: str) -> float:
    """From 0.35 it has a lease in place of the timeout. The shorter is safe for every release."""
    setting = require(connector, "_kv_transfer_config.get_from_extra_config")
    lease: float = setting("kv_lease_duration", DEFAULT_PULL_LEASE_SECONDS)
    return min(lease, _abort_timeout(connector, request_id))


_PULLED = replace(kinds.PULLED, lease=_abort_timeout)
_PULLED_THROUGH_HOST = replace(_PULLED, keeps_cache=True, loads_over_hits=True)
_PEER_TO_PEER: ConnectorTable = {
    "hisparse_pd._HiSparseMooncakePullConnector": kinds.USES_FREED_BLOCKS,
    "mooncake.connector.MooncakePullConnector": replace(_PULLED, lease=_pull_lease),
    "mooncake.connector.MooncakePushConnector": kinds.pushed_by_producer,
    "mooncake_connector.MooncakeConnector": _PULLED,
    "mooncake_d2rh_connector.MooncakeConnector": _PULLED_THROUGH_HOST,
    "mooncake_d2rh_connector.MooncakeD2RHConnectorV1": _PULLED_THROUGH_HOST,
    "mooncake_hybrid_connector.MooncakeConnector": _PULLED,
    "mooncake_layerwise_connector.MooncakeLayerwiseConnector": kinds.pushed_by_producer,
    "mooncake_sfa.connector.MooncakeSFACompatibleConnector": kinds.USES_FREED_BLOCKS,
    "sfa_pd_rd2h.connector.SfaRemoteD2HConnector": kinds.STORES_FREED_BLOCKS,
}
_POOLS: ConnectorTable = {
    "ascend_store.ascend_store_connector.AscendStoreConnector": _ascend_store,
    "cpu_offload.cpu_offload_connector.CPUOffloadingConnector": kinds.UNKNOWN,
    "kv_offload.native.offloading_connector.AscendOffloadingConnector": kinds.OFFLOADING,
    "kv_offload.preempt_offload.preempt_offload_connector.PreemptOffloadConnectorV1": (
        _STORES_AFTER_FREE
    ),
    "kv_offload.simple.simple_cpu_offload_connector.AscendSimpleCPUOffloadConnector": (
        kinds.SIMPLE_OFFLOADING
    ),
    "recompute_cpu_offload.recompute_cpu_offload_connector.RecomputeCPUOffloadConnectorV1": (
        _STORES_AFTER_FREE
    ),
    "simple_cpu_offload.simple_cpu_offload_connector.AscendSimpleCPUOffloadConnector": (
        kinds.SIMPLE_OFFLOADING
    ),
    "ucm_connector.UCMConnectorV1": kinds.UNKNOWN,
    "ucm_connector.connector.UCMConnectorV1": kinds.UNKNOWN,
}
_PACKAGE = "vllm_ascend.distributed.kv_transfer"

CONNECTORS: ConnectorTable = {
    **{f"{_PACKAGE}.kv_p2p.{name}": row for name, row in _PEER_TO_PEER.items()},
    **{f"{_PACKAGE}.kv_pool.{name}": row for name, row in _POOLS.items()},
    f"{_PACKAGE}.ascend_multi_connector.AscendMultiConnector": kinds.ORDERED,
    f"{_PACKAGE}.pd_pool.connector.LayerwisePoolConnector": kinds.UNKNOWN,
    # On Ascend, the lmcache_ascend package replaces this connector's transfers.
    "vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector.LMCacheConnectorV1": (
        kinds.UNKNOWN
    ),
}
