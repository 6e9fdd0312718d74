"""The private attributes of KV connectors that kvscrub uses, and where each is defined."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch

from kvscrub.integration.attributes import Definition, Probe
from kvscrub.plugin.compat.protocols import KVConnector

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_OFFLOADING = f"{_CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler"

MEMBER_CONNECTORS: Probe[Sequence[KVConnector]] = Probe(
    "_connectors", Definition(f"{_CONNECTORS}.multi_connector:MultiConnector")
)
PUBLIC_MEMBER_CONNECTORS: Probe[Sequence[KVConnector]] = Probe(
    "sub_connectors", Definition(f"{_CONNECTORS}.multi_connector:MultiConnector", since="0.30")
)
HYBRID_REQUEST_FINISHED: Probe[object] = Probe(
    "request_finished_all_groups", Definition(f"{_CONNECTORS}.base:SupportsHMA")
)
OFFLOADING_BLOCKS_IN_STORES: Probe[Mapping[int, object]] = Probe(
    "_block_id_to_pending_jobs", Definition(_OFFLOADING)
)
MORIIO_LEASE_SECONDS: Probe[float] = Probe(
    "_defer_timeout", Definition(f"{_CONNECTORS}.moriio.moriio_connector:MoRIIOConnectorScheduler")
)
OFFLOADING_REUSED_BLOCKS: Probe[set[int]] = Probe(
    "_current_batch_write_candidate_block_ids", Definition(_OFFLOADING, since="0.36")
)
OFFLOADING_ALLOCATED_BLOCKS: Probe[set[int]] = Probe(
    "_current_batch_allocated_block_ids", Definition(_OFFLOADING, until="0.35")
)
HAS_UNORDERED_LOADS: Probe[bool] = Probe(
    "has_unordered_loads",
    Definition(f"{_CONNECTORS}.offloading_connector:OffloadingConnector", since="0.36"),
)
OFFLOADING_REQUESTS: Probe[Mapping[str, object]] = Probe("_req_status", Definition(_OFFLOADING))
RANGE_LOAD: Probe[object] = Probe(
    "update_state_after_alloc_for_range",
    Definition(f"{_CONNECTORS}.base:KVConnectorBase_V1", since="0.36"),
)
SIMPLE_LOAD_STREAM: Probe[object] = Probe(
    "load_stream", Definition("vllm.v1.simple_kv_offload.worker:SimpleCPUOffloadWorker")
)
NIXL_NEW_LEASES: Probe[Mapping[str, float]] = Probe(
    "_reqs_need_send",
    Definition(f"{_CONNECTORS}.nixl.scheduler:NixlConnectorScheduler", until="0.23"),
    Definition(f"{_CONNECTORS}.nixl.base_scheduler:NixlBaseConnectorScheduler", since="0.24"),
)
SIMPLE_OFFLOAD_SCHEDULER: Probe[object] = Probe(
    "scheduler_manager",
    Definition(f"{_CONNECTORS}.simple_cpu_offload_connector:SimpleCPUOffloadConnector"),
)
SIMPLE_STORE_COMPLETION: Probe[object] = Probe(
    "_process_store_completion",
    Definition("vllm.v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler"),
)
OFFLOADING_SCHEDULER: Probe[object] = Probe(
    "connector_scheduler", Definition(f"{_CONNECTORS}.offloading_connector:OffloadingConnector")
)
OFFLOADING_JOBS: Probe[Mapping[int, object]] = Probe("_jobs", Definition(_OFFLOADING, until="0.34"))
HASHES_PER_OFFLOADED_BLOCK: Probe[int] = Probe(
    "hash_block_size_factor",
    Definition(f"{_CONNECTORS}.offloading.scheduler:GroupOffloadConfig", until="0.25"),
)
HASHES_PER_CHUNK: Probe[int] = Probe(
    "hashes_per_chunk",
    Definition(f"{_CONNECTORS}.offloading.scheduler:GroupOffloadConfig", "0.26", "0.33"),
    Definition(f"{_CONNECTORS}.offloading.state:GroupOffloadConfig", since="0.35"),
)
FILE_LOOKUP: Probe[object] = Probe(
    "_fs_lookup", Definition("vllm.v1.kv_offload.fs.manager:FSOffloadingManager", since="0.35")
)
FILE_LOOKUP_MAPPER: Probe[object] = Probe(
    "_file_mapper", Definition("vllm.v1.kv_offload.fs.lookup:FsAsyncLookupManager", since="0.35")
)
ENABLE_KV_CHECKSUM: Probe[bool] = Probe(
    "enable_kv_checksum", Definition("vllm.config.kv_transfer:KVTransferConfig", since="0.36")
)
KV_CHECKSUM: Probe[object] = Probe(
    "kv_checksum", Definition("vllm.v1.core.sched.scheduler:Scheduler", since="0.36")
)
LOADS_WITH_CHECKSUMS: Probe[Mapping[str, object]] = Probe(
    "_recvs",
    Definition(
        "vllm.distributed.kv_transfer.kv_checksum.scheduler:KVChecksumScheduler", since="0.36"
    ),
)
OFFLOADING_JOBS_TO_FLUSH: Probe[set[int]] = Probe(
    "_current_batch_jobs_to_flush", Definition(_OFFLOADING)
)

_CPU_MANAGER = "vllm.v1.kv_offload.cpu.manager:CPUOffloadingManager"
_CPU_WORKER = "vllm.v1.kv_offload.cpu.gpu_worker"
_FILE_TIER = "vllm.v1.kv_offload.tiering.fs.manager:FileSystemTierManager"

LOCK_MANAGER: Probe[Callable[[], AbstractContextManager[None]]] = Probe(
    "_manager_locked", Definition(_OFFLOADING, since="0.33")
)
NUM_CHUNKS: Probe[int] = Probe("_num_chunks", Definition(_CPU_MANAGER, since="0.30"))
NUM_EVICTABLE_BLOCKS: Probe[int] = Probe(
    "_num_evictable_cache_blocks", Definition(_CPU_MANAGER, "0.24", "0.28")
)
NUM_EVICTABLE_CHUNKS: Probe[int] = Probe(
    "_num_evictable_cache_chunks", Definition(_CPU_MANAGER, since="0.30")
)
PREPARE_ANY_STORE: Probe[object] = Probe("_prepare_store", Definition(_CPU_MANAGER, since="0.35"))
REMOVE_CHUNK: Probe[Callable[[bytes, object], None]] = Probe(
    "_remove_chunk", Definition(_CPU_MANAGER, since="0.36")
)
SIMPLE_RESET: Probe[object] = Probe(
    "reset", Definition("vllm.v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler", since="0.24")
)
TIER_LOOKUPS: Probe[object] = Probe("_lookup_manager", Definition(_FILE_TIER, since="0.24"))
MARK_MISS: Probe[object] = Probe(
    "mark_miss",
    Definition("vllm.v1.kv_offload.tiering.async_lookup:AsyncLookupManager", "0.28", "0.33"),
    Definition("vllm.v1.kv_offload.async_lookup:AsyncLookupManager", since="0.35"),
)
TIER_ACCESS_MODE: Probe[object] = Probe(
    "access_mode", Definition("vllm.v1.kv_offload.tiering.base:SecondaryTierManager", since="0.35")
)
COPIERS_BY_DIRECTION: Probe[Mapping[tuple[str, str], object]] = Probe(
    "transfer_type_to_handler",
    Definition("vllm.v1.kv_offload.worker.worker:OffloadingWorker", until="0.24"),
)
COPY_TARGETS: Probe[Sequence[torch.Tensor]] = Probe(
    "dst_tensors", Definition(f"{_CPU_WORKER}:SingleDirectionOffloadingHandler", until="0.33")
)
HOST_ENDPOINT: Probe[object] = Probe(
    "_endpoint", Definition("vllm.v1.kv_offload.cpu.worker:CPUOffloadingWorker", since="0.36")
)
DEFER_RELEASE: Probe[object] = Probe(
    "defer_write_release",
    Definition("vllm.v1.kv_offload.tiering.manager:CPUPrimaryTierOffloadingManager", since="0.34"),
)
BLOCKS_PER_CHUNK: Probe[int] = Probe(
    "blocks_per_chunk", Definition("vllm.v1.kv_offload.base:OffloadingSpec", since="0.26")
)
GROUP_BLOCK_COUNTS: Probe[Sequence[int]] = Probe(
    "group_block_counts", Definition("vllm.v1.kv_offload.base:DevicePointers", since="0.34")
)
_COPY_PLANNERS = (
    Definition(f"{_CPU_WORKER}:SingleDirectionOffloadingHandler", "0.28", "0.35"),
    Definition("vllm.v1.kv_offload.cpu.worker:CopyPlanner", since="0.36"),
)
LAYERS_BY_GROUP: Probe[Sequence[Sequence[object]]] = Probe("layer_refs_per_group", *_COPY_PLANNERS)
CANONICAL_COPY_PLANS: Probe[object] = Probe("_canonical_copy_plans", *_COPY_PLANNERS)
