"""The parts of vLLM's front end, engine core, scheduler and worker that every release has.

Each protocol has the name of vLLM's class. A test checks every member against a real engine.
`kvscrub.integration.protocols` describes the configuration and the model runner.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from concurrent.futures import Future
from typing import Protocol

import torch

from kvscrub.integration.protocols import ModelRunner, VllmConfig

# The block pool and the scheduler.


class KVCacheBlock(Protocol):
    block_id: int
    ref_cnt: int
    block_hash: bytes | None
    is_null: bool

    def reset_hash(self) -> None: ...


class KVCacheBlocks(Protocol):
    blocks: Sequence[Sequence[KVCacheBlock]]
    """One request's blocks in each cache group."""


class BlockPool(Protocol):
    num_gpu_blocks: int
    hash_block_size: int
    blocks: Sequence[KVCacheBlock]

    def get_new_blocks(self, num_blocks: int) -> list[KVCacheBlock]: ...
    def get_num_free_blocks(self) -> int: ...
    def get_cached_block(
        self, block_hash: bytes, kv_cache_group_ids: list[int]
    ) -> list[KVCacheBlock] | None: ...
    def free_blocks(self, ordered_blocks: Iterable[KVCacheBlock]) -> None: ...
    def evict_blocks(self, block_ids: set[int]) -> None: ...
    def reset_prefix_cache(self) -> bool: ...


class SingleTypeKVCacheManager(Protocol):
    block_pool: BlockPool


class KVCacheCoordinator(Protocol):
    single_type_managers: Sequence[SingleTypeKVCacheManager]


class KVCacheManager(Protocol):
    block_pool: BlockPool
    coordinator: KVCacheCoordinator

    def allocate_slots(self, request: "Request", *args: object, **kwargs: object) -> object: ...
    def get_blocks(self, request_id: str) -> KVCacheBlocks: ...
    def get_block_ids(self, request_id: str) -> Sequence[list[int]]: ...


class LoRARequest(Protocol):
    lora_name: str
    lora_int_id: int
    lora_path: str


class MultiModalFeatureSpec(Protocol):
    identifier: str
    """The item's name in the encoder cache, and in block hashes."""
    mm_hash: str | None


class Request(Protocol):
    request_id: str
    cache_salt: str | None
    client_index: int
    status: int
    num_tokens: int
    num_prompt_tokens: int
    max_tokens: int
    num_computed_tokens: int
    num_output_placeholders: int
    is_prefill_chunk: bool
    all_token_ids: Sequence[int]
    block_hashes: Sequence[bytes]
    num_preemptions: int
    lora_request: LoRARequest | None
    mm_features: Sequence[MultiModalFeatureSpec]
    prompt_embeds: torch.Tensor | None
    kv_transfer_params: object | None
    sampling_params: object | None
    pooling_params: object | None
    trace_headers: Mapping[str, str] | None

    def is_finished(self) -> bool: ...
    def take_events(self) -> object: ...


class NewRequestData(Protocol):
    req_id: str
    block_ids: Sequence[list[int]]
    num_computed_tokens: int


class CachedRequestData(Protocol):
    req_ids: list[str]
    new_block_ids: Sequence[Sequence[list[int]] | None]
    num_computed_tokens: list[int]
    num_output_tokens: list[int]


class SchedulerOutput(Protocol):
    """One step."""

    scheduled_new_reqs: Sequence[NewRequestData]
    scheduled_cached_reqs: CachedRequestData
    scheduled_spec_decode_tokens: Mapping[str, list[int]]
    num_scheduled_tokens: Mapping[str, int]
    total_num_scheduled_tokens: int
    new_block_ids_to_zero: list[int] | None
    kv_connector_metadata: object | None
    finished_req_ids: set[str]
    preempted_req_ids: set[str] | None


class ModelRunnerOutput(Protocol):
    """One step's result. Its lists are in the order of `req_ids`."""

    req_ids: list[str]
    sampled_token_ids: list[list[int]]
    pooler_output: list[torch.Tensor | None] | None
    prompt_logprobs_dict: dict[str, object]
    num_nans_in_logits: dict[str, int] | None
    kv_connector_output: "KVConnectorOutput | None"


class EngineCoreOutput(Protocol):
    request_id: str
    finish_reason: object | None
    stop_reason: int | str | None


class EngineCoreOutputs(Protocol):
    """What one client is sent after a step."""

    outputs: list[EngineCoreOutput]


class KVConnectorOutput(Protocol):
    finished_recving: set[str] | None
    invalid_block_ids: set[int]


class KVConnector(Protocol):
    """`KVConnectorBase_V1`. The scheduler has one instance, and each worker has another."""

    def handle_preemptions(self, kv_connector_metadata: object) -> None: ...
    def reset_cache(self) -> bool | None: ...


class Scheduler(Protocol):
    vllm_config: VllmConfig
    kv_cache_manager: KVCacheManager
    num_spec_tokens: int
    max_model_len: int
    requests: Mapping[str, Request]
    running: list[Request]

    def schedule(self) -> SchedulerOutput: ...
    def add_request(self, request: Request) -> None: ...
    def has_requests(self) -> bool: ...
    def has_unfinished_requests(self) -> bool: ...
    def get_kv_connector(self) -> KVConnector | None: ...
    def finish_requests(self, request_ids: list[str], finished_status: int) -> object: ...


# The engine core and its workers.


class WorkerGroup(Protocol):
    """Anything that can call all of an engine's workers."""

    def collective_rpc(self, method: str, *, args: tuple[object, ...]) -> list[object]: ...


class Executor(WorkerGroup, Protocol):
    is_sleeping: bool

    def shutdown(self) -> None: ...


class EngineCore(WorkerGroup, Protocol):
    vllm_config: VllmConfig
    model_executor: Executor
    scheduler: Scheduler
    batch_queue: Sequence[tuple[object, SchedulerOutput, object]] | None
    """The steps in flight, newest first, under asynchronous scheduling or pipeline parallelism."""
    step_fn: Callable[[], tuple[object, bool]]
    """Returns a step's outputs, and whether it ran the model."""
    _idle_state_callbacks: Sized
    """The pauses that are waiting for steps or requests to end."""

    def post_step(self, model_executed: bool) -> None: ...
    def pause_scheduler(self, mode: str, clear_cache: bool) -> Future[None] | None: ...
    def resume_scheduler(self) -> None: ...
    def is_scheduler_paused(self) -> bool: ...
    def reset_prefix_cache(self, reset_running_requests: bool, reset_connector: bool) -> bool: ...
    def reset_encoder_cache(self) -> None: ...


class Worker(Protocol):
    rank: int
    vllm_config: VllmConfig
    model_runner: ModelRunner


class WorkerWrapperBase(Protocol):
    """Holds the worker of any platform, and receives the engine's calls."""

    worker: Worker
    global_rank: int
    """The worker's place in its executor, which under `external_launcher` is always 0."""
    vllm_config: VllmConfig


# The front end.


class RequestState(Protocol):
    external_req_id: str


class OutputProcessor(Protocol):
    request_states: Mapping[str, RequestState]


class LLMEngine(WorkerGroup, Protocol):
    vllm_config: VllmConfig
    output_processor: OutputProcessor
    engine_core: object
    """The client through which it calls the engine core."""

    def abort_request(self, request_ids: list[str], internal: bool) -> None: ...


class AsyncMPClient(Protocol):
    client_index: int
    core_engines: Sequence[bytes]
    engine_ranks_managed: Sequence[int]

    async def _call_utility_async(self, method: str, *args: object, engine: bytes) -> object: ...


class AsyncLLM(Protocol):
    vllm_config: VllmConfig
    output_processor: OutputProcessor
    engine_core: AsyncMPClient
    errored: bool
