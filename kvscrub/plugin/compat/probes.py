"""Every attribute that only some of vLLM's releases or classes have, and where it is defined."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import torch

from kvscrub.integration.attributes import Definition, Probe
from kvscrub.integration.protocols import AttentionGroup, KVCacheSpec, VllmConfig
from kvscrub.plugin.compat.protocols import KVCacheBlock, LLMEngine


class BlockCopy(Protocol):
    src_block_id: int
    dst_block_id: int


class ExtensibleKVCache(Protocol):
    physical_bytes: int


class LogprobsLists(Protocol):
    logprob_token_ids: np.ndarray
    logprobs: np.ndarray
    sampled_token_ranks: np.ndarray

    def slice_request(self, req_idx: int) -> "LogprobsLists": ...
    def _replace(self, **fields: object) -> "LogprobsLists": ...


_SPECS = "vllm.v1.kv_cache_interface"
_PLANNER = "vllm.v1.core.kv_cache_utils"
_ENGINE = "vllm.v1.engine.core"
_REQUEST = "vllm.v1.request:Request"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_V1_RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
_V2_MODULE = "vllm.v1.worker.gpu.model_runner"
_V2_RUNNER = f"{_V2_MODULE}:GPUModelRunner"
_V2_DRAFTERS = "vllm.v1.worker.gpu.spec_decode"
_QWEN4 = "vllm.models.qwen4_exp.common"

# Signs of danger. If one of these is renamed, kvscrub clears or reads what it must not.
SINK_LENGTH: Probe[int] = Probe(
    "sink_len",
    Definition("vllm.model_executor.layers.attention.static_sink_attention:StaticSinkAttention"),
)
HOST_RESIDENT: Probe[bool] = Probe(
    "host_resident",
    Definition(f"{_SPECS}:KVCacheGroupSpec", since="0.30", until="0.34"),
    Definition(f"{_SPECS}:KVCacheGroup", since="0.35"),
)
EXTENSIBLE_CACHE: Probe[ExtensibleKVCache] = Probe(
    "extensible_kv_cache", Definition(_V2_RUNNER, since="0.34")
)
SLEEP: Probe[object] = Probe("sleep", Definition(_WORKER))
DISCARD: Probe[object] = Probe("discard", Definition(_WORKER, since="0.31"))
POP_BLOCKS_FOR_FREE: Probe[object] = Probe(
    "pop_blocks_for_free", Definition("vllm.v1.core.kv_cache_manager:KVCacheManager", since="0.24")
)

# The front end and the engine core.
LLM_ENGINE: Probe[LLMEngine] = Probe("llm_engine", Definition("vllm.entrypoints.llm:LLM"))
COLLECTIVE_RPC: Probe[object] = Probe(
    "collective_rpc",
    Definition("vllm.entrypoints.llm:LLM"),
    Definition("vllm.v1.engine.async_llm:AsyncLLM"),
)
CALL_UTILITY: Probe[Callable[..., object]] = Probe(
    "call_utility", Definition("vllm.v1.engine.core_client:SyncMPClient")
)
BUSY_LOOP: Probe[object] = Probe("run_busy_loop", Definition(f"{_ENGINE}:EngineCoreProc"))
DEFERRED_INPUTS: Probe[deque[object]] = Probe(
    "_deferred_inputs", Definition(f"{_ENGINE}:EngineCoreProc", since="0.34")
)
ELASTIC_SCALING: Probe[object] = Probe(
    "eep_scaling_state", Definition(f"{_ENGINE}:DPEngineCoreProc")
)
SET_CACHE_RECLAIMABLE: Probe[Callable[[bool], None]] = Probe(
    "_set_kv_cache_reclaimable", Definition(f"{_ENGINE}:EngineCore", since="0.34")
)
DEFERRED_FREES: Probe[Iterable[tuple[int, list[KVCacheBlock]]]] = Probe(
    "deferred_frees", Definition(_SCHEDULER, since="0.24")
)
RECORD_BLOCKS_FOR_ZEROING: Probe[object] = Probe(
    "record_blocks_for_zeroing",
    Definition("vllm.v1.core.kv_cache_manager:KVCacheManager", since="0.26"),
)
BLOCK_COPIES: Probe[Sequence[BlockCopy]] = Probe(
    "kv_cache_block_copies", Definition("vllm.v1.core.sched.output:SchedulerOutput", since="0.26")
)
PREFILL_CHECKPOINTS: Probe[Mapping[int, Mapping[str, tuple[int, int]]]] = Probe(
    "mamba_prefill_checkpoints",
    Definition("vllm.v1.core.sched.output:SchedulerOutput", since="0.36"),
)
AUXILIARY_OUTPUTS: Probe[object] = Probe(
    "aux_output_config", Definition("vllm.config.vllm:VllmConfig", since="0.31")
)
RETURNS_ROUTED_EXPERTS: Probe[bool] = Probe(
    "enable_return_routed_experts", Definition("vllm.config.model:ModelConfig", until="0.30")
)
OBJECT_KEY_PREFIX: Probe[str] = Probe(
    "object_key_prefix", Definition("vllm.config.aux_output:AuxOutputConfig", since="0.36")
)

# The caches of images, audio and video.
_RENDERER = "vllm.renderers.base:BaseRenderer"
_ENCODER_CACHE = "vllm.v1.core.encoder_cache_manager:EncoderCacheManager"
RENDER_ONLY_CACHE: Probe[object] = Probe(
    "_mm_processor_only_cache", Definition(_RENDERER, since="0.31")
)
RENDER_ONLY_PROCESSOR: Probe[object] = Probe(
    "_readonly_mm_processor", Definition(_RENDERER, until="0.30")
)
METADATA_FIELDS: Probe[Callable[[str], set[str]]] = Probe(
    "placeholder_metadata_fields",
    Definition("vllm.multimodal.parse:MultiModalDataParser", since="0.28"),
)
SHARED_MEDIA_STORE: Probe[object] = Probe(
    "_shm_cache",
    Definition("vllm.multimodal.cache:ShmObjectStoreSenderCache", until="0.30"),
    Definition("vllm.multimodal.cache.shm:ShmObjectStoreSenderCache", since="0.31"),
)
EVICT_ENCODER_OUTPUT: Probe[Callable[..., int]] = Probe(
    "_evict", Definition(_ENCODER_CACHE, since="0.36")
)
ENCODER_OUTPUT_SIZES: Probe[dict[str, int]] = Probe(
    "num_embeds_by_hash", Definition(_ENCODER_CACHE, since="0.31")
)

# The buffers of token ids that only some runners have.
V1_NGRAM_TOKENS: Probe[torch.Tensor] = Probe(
    "token_ids_gpu_tensor", Definition(_V1_RUNNER, until="0.33")
)
V1_DRAFTER_TOKENS: Probe[torch.Tensor] = Probe(
    "input_ids",
    Definition("vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer", until="0.33"),
)
V2_DRAFTER_INPUTS: Probe[object] = Probe(
    "input_buffers", Definition(f"{_V2_DRAFTERS}.speculator:DraftModelSpeculator")
)
STAGED_CONTENTS: Probe[object] = Probe(
    "write_contents", Definition("vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor", since="0.29")
)
PENALTIES: Probe[object] = Probe(
    "penalties_state", Definition("vllm.v1.worker.gpu.sample.sampler:Sampler")
)

# The runners and their drafters.
ZEROING_HOOK: Probe[object] = Probe(
    "_init_kv_zero_meta", Definition(_V2_RUNNER), Definition(_V1_RUNNER, until="0.33")
)
V2_ZEROER: Probe[object] = Probe("kv_block_zeroer", Definition(_V2_RUNNER))
CAPTURE_MODEL: Probe[object] = Probe(
    "capture_model", Definition(_V2_RUNNER), Definition(_V1_RUNNER, until="0.33")
)
V2_DRAFTER: Probe[object] = Probe("speculator", Definition(_V2_RUNNER))
V2_DRAFTER_GROUPS: Probe[Sequence[Sequence[AttentionGroup]]] = Probe(
    "attn_groups", Definition(f"{_V2_DRAFTERS}.speculator:DraftModelSpeculator")
)
V1_DRAFTER: Probe[object] = Probe("drafter", Definition(_V1_RUNNER, until="0.33"))
V1_DRAFTER_GROUPS: Probe[Sequence[AttentionGroup]] = Probe(
    "draft_attn_groups",
    Definition("vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer", until="0.33"),
)
UNANSWERED_CALLS: Probe[Sequence[Future[object]]] = Probe(
    "futures_queue", Definition("vllm.v1.executor.multiproc_executor:MultiprocExecutor")
)
V2_DRAFTER_LAYERS: Probe[Iterable[str]] = Probe(
    "draft_attn_layer_names", Definition(f"{_V2_DRAFTERS}.speculator:DraftModelSpeculator")
)
V1_DRAFTER_LAYERS: Probe[Iterable[str]] = Probe(
    "_draft_attn_layer_names",
    Definition("vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer", until="0.33"),
)
V1_KERNEL_BLOCK_SIZES: Probe[Sequence[int]] = Probe(
    "_kernel_block_sizes", Definition(_V1_RUNNER, until="0.33")
)

# Recovering from a NaN.
BROADCAST_PP_OUTPUT: Probe[bool] = Probe(
    "broadcast_pp_output", Definition(_V1_RUNNER, until="0.33")
)
RAISES_ON_NAN: Probe[bool] = Probe(
    "VLLM_RAISE_ON_LOGIT_NANS", Definition("vllm.envs", since="0.28")
)
PEAK_ACTIVATION_BYTES: Probe[int] = Probe("peak_activation_memory", Definition(_WORKER))
BATCH_SHARDER: Probe[object] = Probe("batch_sharder", Definition(_V2_RUNNER, since="0.29"))
FUSED_LM_HEAD: Probe[object] = Probe(
    "_mono_head",
    Definition("vllm.models.deepseek_v41.amd.model_state:DeepseekV41RocmModelState", since="0.36"),
)
IS_DIFFUSION: Probe[bool] = Probe(
    "is_diffusion", Definition("vllm.config.model:ModelConfig", since="0.24")
)
ADAPTIVE_VERIFICATION: Probe[object] = Probe(
    "adaptive_verification", Definition(_V2_RUNNER, since="0.28")
)
PCP_MANAGER: Probe[object] = Probe("pcp_manager", Definition(_V2_RUNNER, since="0.26"))
DRAFT_MODEL: Probe[object] = Probe(
    "model",
    Definition(f"{_V2_DRAFTERS}.speculator:DraftModelSpeculator"),
    Definition("vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer", until="0.33"),
)
COMPUTE_LOGITS: Probe[object] = Probe(
    "compute_logits",
    Definition("vllm.model_executor.models.interfaces_base:VllmModelForTextGeneration"),
)
COMPUTE_DRAFT_LOGITS: Probe[object] = Probe(
    "compute_draft_logits",
    Definition("vllm.model_executor.models.qwen3_dspark:Qwen3DSparkForCausalLM", since="0.25"),
)
HEAD_DTYPE: Probe[torch.dtype] = Probe(
    "head_dtype",
    Definition("vllm.model_executor.layers.logits_processor:LogitsProcessor", since="0.26"),
)
OPAQUE_HEAD: Probe[object] = Probe(
    "opaque_head",
    Definition("vllm.model_executor.models.transformers.causal:CausalMixin", since="0.35"),
)
COMPUTE_SAMPLE_LOGITS: Probe[object] = Probe(
    "compute_sample_logits",
    Definition("vllm.v1.worker.gpu.model_states.interface:ModelState", since="0.34"),
)
PROMPT_TOKEN_ID_LOGPROBS: Probe[dict[str, object]] = Probe(
    "prompt_token_id_logprobs_dict", Definition("vllm.v1.outputs:ModelRunnerOutput", since="0.31")
)
PACKED_LOGPROBS: Probe[LogprobsLists] = Probe(
    "packed_logprobs", Definition("vllm.v1.engine.__init__:EngineCoreOutputs", since="0.36")
)
RESUMED_REQUESTS: Probe[set[str]] = Probe(
    "resumed_req_ids", Definition("vllm.v1.core.sched.output:CachedRequestData", until="0.33")
)
SKIP_PREFIX_CACHE: Probe[bool] = Probe(
    "skip_reading_prefix_cache", Definition(_REQUEST, until="0.33")
)
PREFIX_HIT_LIMIT: Probe[int] = Probe("prefix_cache_hit_limit", Definition(_REQUEST, since="0.34"))
TOKENS_TO_DISCARD: Probe[int] = Probe("async_tokens_to_discard", Definition(_REQUEST, until="0.26"))
PREEMPTED_BETWEEN_STEPS: Probe[set[str]] = Probe(
    "reset_preempted_req_ids", Definition(_SCHEDULER, since="0.25")
)
LAST_STEPS_REQUESTS: Probe[set[str]] = Probe(
    "prev_step_scheduled_req_ids", Definition(_SCHEDULER, until="0.33")
)
POOLING_ERROR: Probe[object] = Probe(
    "error", Definition("vllm.outputs:PoolingRequestOutput", since="0.32")
)

# The cache's plan and its views.
SPECS_BY_LAYER: Probe[Mapping[str, KVCacheSpec]] = Probe(
    "kv_cache_specs",
    Definition(f"{_SPECS}:UniformTypeKVCacheSpecs", until="0.34"),
    Definition(f"{_SPECS}:KVCacheGroup", since="0.35"),
)
SHARED_BY: Probe[Sequence[str]] = Probe(
    "shared_by", Definition(f"{_SPECS}:KVCacheTensor", until="0.28")
)
FULL_ATTENTION_SPEC: Probe[type] = Probe("FullAttentionSpec", Definition(_SPECS, until="0.34"))
CACHES_BY_LAYER: Probe[Mapping[str, torch.Tensor]] = Probe(
    "kv_caches_by_layer", Definition(_V2_RUNNER, since="0.34")
)
KERNEL_BLOCK_STRIDE: Probe[int] = Probe(
    "kernel_block_stride", Definition("vllm.v1.worker.utils:AttentionGroup", since="0.32")
)
LAYER_CACHE: Probe[object] = Probe(
    "kv_cache", Definition("vllm.model_executor.layers.attention.attention:Attention")
)
CACHE_DTYPE_NAME: Probe[str] = Probe(
    "kv_cache_dtype", Definition("vllm.model_executor.layers.attention.attention:Attention")
)
ROPE_POSITIONS: Probe[torch.Tensor] = Probe(
    "rope_position_cache",
    Definition(f"{_QWEN4}.qsa_cache:QSAKeyStateCache", since="0.29", until="0.33"),
    Definition(f"{_QWEN4}.qsa_indexer:QSARawKeyCache", since="0.34"),
)

# The weights, and what else a block's bytes depend on.
LOAD_WEIGHTS: Probe[object] = Probe(
    "load_weights", Definition("vllm.model_executor.models.llama:LlamaForCausalLM")
)
RELOAD_WEIGHTS: Probe[object] = Probe(
    "reload_weights", Definition(_V2_RUNNER), Definition(_V1_RUNNER, until="0.33")
)
UPDATE_WEIGHTS: Probe[object] = Probe("update_weights", Definition(_WORKER))
FINISH_WEIGHT_UPDATE: Probe[object] = Probe("finish_weight_update", Definition(_WORKER))
WEIGHT_UPDATE_ACTIVE: Probe[bool] = Probe("_weight_update_active", Definition(_WORKER))
MODULES_TO_SAVE: Probe[Mapping[str, object]] = Probe(
    "modules_to_save", Definition("vllm.lora.lora_model:LoRAModel", since="0.31")
)
CACHE_LAYOUT: Probe[object] = Probe(
    "kv_cache_layout", Definition("vllm.config.cache:CacheConfig", since="0.30")
)

# Which workarounds a release needs.
HIT_PER_GROUP: Probe[object] = Probe(
    "find_longest_cache_hit_per_group",
    Definition("vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator", since="0.24"),
)
HASHED_TOKENS: Probe[int] = Probe(
    "block_hash_num_tokens", Definition(f"{_PLANNER}:KVCacheBlock", since="0.24")
)
PARTIAL_HITS: Probe[bool] = Probe(
    "enable_partial_hash_hits",
    Definition("vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator", since="0.26"),
)
CACHE_PARTIAL_TAIL: Probe[object] = Probe(
    "_cache_partial_tail_block",
    Definition("vllm.v1.core.single_type_kv_cache_manager:MambaManager", since="0.26"),
)
GROUPS_BY_SPEC: Probe[object] = Probe(
    "attention_groups", Definition("vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator")
)
DEFERS_HIT: Probe[object] = Probe(
    "defers_hit", Definition("vllm.v1.core.kv_cache_manager:KVCacheManager", since="0.36")
)
DRAFTS_BY_BATCH_SIZE: Probe[list[int]] = Probe(
    "dynamic_sd_lookup", Definition(_SCHEDULER, since="0.24")
)
REFERENCE_WINDOW: Probe[int] = Probe(
    "rswa_window", Definition("vllm.v1.core.single_type_kv_cache_manager:RSWAManager", since="0.25")
)
MASKED_WINDOWS: Probe[Sequence[int]] = Probe(
    "_sliding_window_reach", Definition("vllm.v1.worker.gpu.block_table:BlockTables", since="0.33")
)
HOST_ROW_LENGTHS: Probe[object] = Probe(
    "num_blocks_np", Definition("vllm.v1.worker.cpu.block_table:CPUBlockTables", since="0.34")
)
PREFILL_AWARE_GRAPH_CHOICE: Probe[object] = Probe(
    "gather_batch_req_state", Definition(_V2_RUNNER, since="0.28")
)
UNIFORM_TOKEN_COUNT: Probe[object] = Probe(
    "get_uniform_token_count", Definition(_V2_MODULE, until="0.27")
)
GROUP_LAYERS: Probe[object] = Probe("get_kv_cache_groups", Definition(_PLANNER, until="0.32"))
WARN_OF_UNKNOWN_DRAFTER: Probe[Callable[[VllmConfig, Sequence[object]], None]] = Probe(
    "_warn_if_unannotated_eagle_mamba", Definition(_PLANNER, since="0.29", until="0.32")
)
USE_EAGLE_BLOCK_DROP: Probe[Callable[[], bool]] = Probe(
    "use_eagle_block_drop",
    Definition("vllm.config.speculative:SpeculativeConfig", since="0.30", until="0.34"),
)
