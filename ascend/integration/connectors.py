"""The KV connectors that vllm-ascend ships. `docs/connectors.md` has the evidence."""

from kvscrub.integration import connectors as kinds
from kvscrub.integration.attributes import require
from kvscrub.integration.connectors import ConnectorTable, Loads, Stores, Transfers

_STORES_AFTER_FREE = Transfers(Loads.ORDERED, Stores.FLUSHED_ON_REUSE)


def _ascend_store(connector: object) -> Transfers:
    if require(connector, "use_layerwise"):
        return Transfers(forbids_clearing="loads layer by layer, without telling the scheduler")
    return _STORES_AFTER_FREE


_PEER_TO_PEER: ConnectorTable = {
    "hisparse_pd._HiSparseMooncakePullConnector": kinds.USES_FREED_BLOCKS,
    "mooncake.connector.MooncakePullConnector": kinds.ORDERED,
    "mooncake.connector.MooncakePushConnector": kinds.pushed_by_producer,
    "mooncake_connector.MooncakeConnector": kinds.ORDERED,
    "mooncake_d2rh_connector.MooncakeD2RHConnectorV1": kinds.ORDERED_WITH_CACHE,
    "mooncake_hybrid_connector.MooncakeConnector": kinds.ORDERED,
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
    "recompute_cpu_offload.recompute_cpu_offload_connector.RecomputeCPUOffloadConnectorV1": (
        _STORES_AFTER_FREE
    ),
    "simple_cpu_offload.simple_cpu_offload_connector.AscendSimpleCPUOffloadConnector": (
        kinds.ORDERED_WITH_CACHE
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
