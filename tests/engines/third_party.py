"""Connectors that kvscrub does not know, for an in-process engine on the CPU."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from tests.engines.transfers import HostMemory, Store


class OffloadingWithStats(OffloadingConnector):
    """Overrides nothing that transfers."""

    def get_kv_connector_stats(self):
        return None

    def describe(self):
        return "a method that vLLM never calls"


class OffloadingWithOwnLoads(OffloadingConnector):
    def start_load_kv(self, forward_context, **kwargs):
        super().start_load_kv(forward_context, **kwargs)


class SpecOfAPlugin(CPUOffloadingSpec):
    """A back end for `OffloadingConnector` that is not vLLM's own, as llm-d's is not."""


@dataclass
class Shared:
    """What the scheduler's instance and the worker's both see, and the test controls."""

    memory: HostMemory = field(default_factory=HostMemory)
    is_async: bool = True
    blocks_filled: int | None = None
    """If set, a load fills only this many of its blocks."""
    reports_failures: bool = True
    is_stalled: bool = False
    """While set, no load reports its end."""
    pages_of: object = None
    stores: list = field(default_factory=list)
    loaded: set = field(default_factory=set)
    invalid: set = field(default_factory=set)


@dataclass
class _Step(KVConnectorMetadata):
    loads: list
    reused: set


class NeverFlushes(KVConnectorBase_V1):
    """Stores a finished request's full blocks without holding them, and loads in `start_load_kv`.

    It serves a model with one cache group. Set `shared` before the engine starts.
    """

    shared: Shared

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._size = vllm_config.cache_config.block_size
        self._first_missing, self._loads, self._reused = {}, [], set()
        if role is KVConnectorRole.WORKER:
            self._num_blocks = kv_cache_config.num_blocks

    def register_kv_caches(self, kv_caches):
        def pages_of(prefix, block):
            return [
                ((prefix, layer), cache.select(cache.shape.index(self._num_blocks), block))
                for layer, cache in enumerate(kv_caches.values())
            ]

        self.shared.pages_of = pages_of

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        first = self._first_missing[request.request_id] = num_computed_tokens // self._size
        count = 0
        for prefix in self._prefixes(request, request.num_tokens - 1)[first:]:
            if (prefix, 0) not in self.shared.memory:
                break
            count += 1
        return count * self._size, bool(count) and self.shared.is_async

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        first = self._first_missing.pop(request.request_id, None)
        if num_external_tokens:
            (table,) = blocks.get_block_ids()
            self._reused.update(table[first:])
            prefixes = self._prefixes(request, first * self._size + num_external_tokens)
            self._admit(request.request_id, list(zip(prefixes, table, strict=False))[first:])

    def build_connector_meta(self, scheduler_output):
        tables = [request.block_ids for request in scheduler_output.scheduled_new_reqs]
        tables += filter(None, scheduler_output.scheduled_cached_reqs.new_block_ids)
        step = _Step(self._loads, self._reused.union(*(table for (table,) in tables)))
        self._loads, self._reused = [], set()
        return step

    def request_finished(self, request, block_ids):
        if request.num_output_tokens:
            written = request.num_prompt_tokens + request.num_output_tokens - 1
            written = min(written, request.num_computed_tokens)
            for prefix, block in zip(self._prefixes(request, written), block_ids, strict=False):
                pages = self.shared.pages_of(prefix, block)
                self.shared.stores.append((block, Store(self.shared.memory, pages)))
        return False, None

    def start_load_kv(self, forward_context, **kwargs):
        for load in self._get_connector_metadata().loads:
            self._load(*load)

    def get_finished(self, finished_req_ids):
        shared = self.shared
        shared.stores = [(block, store) for block, store in shared.stores if not store.query()]
        loaded = set() if shared.is_stalled else set(shared.loaded)
        shared.loaded -= loaded
        return None, loaded

    def get_block_ids_with_load_errors(self):
        invalid, self.shared.invalid = self.shared.invalid, set()
        return invalid

    def _admit(self, request_id, blocks):
        self._loads.append((request_id, blocks))

    def _load(self, request_id, blocks):
        shared = self.shared
        filled = blocks[: shared.blocks_filled]
        for prefix, block in filled:
            shared.memory.load([block], shared.pages_of(prefix, block))
        if shared.reports_failures:
            shared.invalid.update(block for _, block in blocks[len(filled) :])
        if shared.is_async:
            shared.loaded.add(request_id)

    def _prefixes(self, request, num_tokens):
        tokens = tuple(request.all_token_ids)
        return [tokens[:end] for end in range(self._size, num_tokens + 1, self._size)]

    def _move_nothing(self, *args, **kwargs):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = _move_nothing


class LoadsInStep(NeverFlushes):
    """Keeps to vLLM's contract: it ends a block's store before a step reuses the block."""

    def handle_preemptions(self, kv_connector_metadata):
        self._flush(kv_connector_metadata.reused)

    def reset_cache(self):
        self.shared.stores.clear()
        return True

    def _flush(self, block_ids):
        for block, store in self.shared.stores:
            if block in block_ids:
                store.synchronize()


class KeysBySalt(LoadsInStep):
    """Its key has the tokens and the salt, as FlexKV's and Dynamo's do."""

    def _prefixes(self, request, num_tokens):
        return [(request.cache_salt, one) for one in super()._prefixes(request, num_tokens)]


class UnlistsItsLoads(LoadsInStep):
    """Takes its loads' blocks off the step's list of blocks to zero, as UMBP and MoRIIO do."""

    def build_connector_meta(self, scheduler_output):
        loading = {block for _, blocks in self._loads for _, block in blocks}
        listed = scheduler_output.new_block_ids_to_zero or ()
        scheduler_output.new_block_ids_to_zero = [i for i in listed if i not in loading] or None
        return super().build_connector_meta(scheduler_output)


class LoadsAtOnce(LoadsInStep):
    """Writes as soon as the scheduler has the blocks, as a peer does that is told their ids."""

    def _admit(self, request_id, blocks):
        self._flush({block for _, block in blocks})
        self._load(request_id, blocks)


class TakesRanges(LoadsAtOnce):
    """From vLLM 0.36, a `MultiConnector` can ask it for one part of a prefix."""

    supports_load_range = True

    def update_state_after_alloc_for_range(self, request, blocks, load_range):
        (table,) = blocks.get_block_ids()
        pairs = list(zip(self._prefixes(request, load_range.end_token), table, strict=False))
        self._admit(request.request_id, pairs[load_range.start_token // self._size :])


class HasOneBlock(TakesRanges):
    """Leaves the rest of a prefix to the next member. Give it a `shared` of its own."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        num_tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return min(num_tokens, self._size), is_async


class LoadsUnasked(LoadsInStep):
    """Matches no tokens, and fills a step's new blocks when its patch of the runner calls it."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def fill(self, step):
        for request in step.scheduled_new_reqs:
            tokens, (table,) = tuple(request.prompt_token_ids), request.block_ids
            count = 0
            while (tokens[: (count + 1) * self._size], 0) in self.shared.memory:
                pages = self.shared.pages_of(tokens[: (count + 1) * self._size], table[count])
                self.shared.memory.load([table[count]], pages)
                count += 1
            request.num_computed_tokens += count * self._size
            step.num_scheduled_tokens[request.req_id] -= count * self._size
            step.total_num_scheduled_tokens -= count * self._size


def load_before_each_step(patches, runner_class):
    """Patch the runner for `LoadsUnasked`, in the way that AIBrix does for its connectors."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    execute_model = runner_class.execute_model

    def load_then_execute(runner, step, *args, **kwargs):
        if has_kv_transfer_group() and step.kv_connector_metadata is not None:
            get_kv_transfer_group().fill(step)
        return execute_model(runner, step, *args, **kwargs)

    patches.setattr(runner_class, "execute_model", load_then_execute)


class HasASecondWayToLoad(LoadsInStep):
    """For a copy of vLLM whose source was patched to call this, as AIBrix's images have."""

    def start_load_kv_before_update(self):
        return {}
