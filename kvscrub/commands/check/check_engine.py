"""A real engine in this process, whose block pool the check controls."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from kvscrub.bench.hooks import forget_checksums
from kvscrub.commands.check import worker_cache, worker_model
from kvscrub.commands.check.answers import ANSWER_TOKENS, ENDED_WITH_ERROR, Answer, is_finite
from kvscrub.commands.check.findings import Residue
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.engine import (
    block_tables,
    cache_groups_of,
    copy_destinations,
)
from kvscrub.plugin.compat.probes import POOLING_ERROR
from kvscrub.plugin.compat.runner import adapter_for
from kvscrub.plugin.frontend.errors.outputs import EndedRequestError
from kvscrub.plugin.patching import replaced, wrap

_WORKING_BLOCKS = 4096
_MOST_IDLE_STEPS = 1000

Placement = Literal["first blocks", "last blocks", "as in a server"]
"""Which of the free blocks a request receives."""
Blocks = Mapping[int, int]
"""The cache group of each block, by the block's id."""


class Reply(NamedTuple):
    answer: Answer
    exposure: worker_cache.Exposure
    """What the request's new blocks held when it received them."""
    blocks: Blocks
    """The blocks that it received."""
    has_hit: bool
    """Whether it took any block from the prefix cache."""
    cached_tokens: int
    """The tokens that came from the prefix cache or from a KV connector."""


class CheckEngine:
    """Runs one request at a time, and gives each the same blocks in the same order.

    A request then receives the blocks of the one before it, as in a server that has used its whole
    pool. It also rules out that an answer changes because its blocks lie somewhere else.
    """

    def __init__(self, llm: Any) -> None:
        self.llm = llm
        self.config = llm.llm_engine.vllm_config
        self._core = require(llm, "llm_engine.engine_core.engine_core")
        self.scheduler = scheduler = self._core.scheduler
        pool = scheduler.kv_cache_manager.block_pool
        self.tokens_per_block: int = self.config.cache_config.block_size
        self.tokens_per_hit: int = scheduler.block_size
        """A prefix hit is a multiple of this, which is a whole number of each group's blocks."""
        # With a draft model, vLLM computes the last block of a hit again.
        hits = 2 if self.config.speculative_config else 1
        self.shortest_prompt_that_hits = hits * self.tokens_per_hit + 1
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._is_recurrent = [isinstance(manager, MambaManager) for manager in managers]
        """By cache group."""
        self._num_blocks: int = pool.num_gpu_blocks
        self._free_blocks = pool.free_block_queue
        self._num_free_when_idle: int = self._free_blocks.num_free_blocks
        self._blocks = pool.blocks
        self._set_aside: list[Any] = []
        self._new_ids: set[int] = set()
        self._received: dict[int, int] = {}
        self._saved: Blocks = {}
        self._has_hit = False
        wrap(pool, "get_new_blocks", self._record_new_blocks)
        wrap(scheduler, "schedule", self._attach_received_blocks)
        coordinator = scheduler.kv_cache_manager.coordinator
        wrap(coordinator, "allocate_new_computed_blocks", self._record_hit)
        llm.collective_rpc(worker_cache.watch_received_blocks)
        self.is_poison_nan = all(llm.collective_rpc(_is_poison_nan))

    @property
    def is_pooling(self) -> bool:
        return bool(self.config.model_config.runner_type == "pooling")

    def zero_cache(self) -> None:
        self._fill(1, self._num_blocks - 1, poison=False)

    def zero_null_block(self) -> None:
        self._fill(0, 1, poison=False)

    def poison_cache(self) -> None:
        self._fill(1, self._num_blocks - 1, poison=True)

    def poison_blocks(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            self._fill(block_id, 1, poison=True)

    def save_blocks(self, blocks: Blocks) -> None:
        self._saved = blocks
        self.llm.collective_rpc(worker_cache.save_blocks, args=(self._by_group(blocks),))

    def write_saved_blocks(self, blocks: Blocks) -> bool:
        """Give these blocks the bytes that were saved from them. Returns whether any had some."""
        saved = dict(blocks.items() & self._saved.items())
        self.llm.collective_rpc(worker_cache.write_saved_blocks, args=(self._by_group(saved),))
        return bool(saved)

    @contextmanager
    def calling_after_tokens(self, tokens: int, call: Callable[[str], None]) -> Iterator[None]:
        """Call once with the running request's id, between two steps, when it has these tokens."""
        schedule, called = self.scheduler.schedule, set()

        def call_then_schedule(*args: Any, **kwargs: Any) -> Any:
            for request in self.scheduler.running:
                if request.num_output_tokens >= tokens and request.request_id not in called:
                    called.add(request.request_id)
                    call(request.request_id)
            return schedule(*args, **kwargs)

        with replaced(self.scheduler, "schedule", call_then_schedule):
            yield

    def first_blocks_of(self, request_id: str) -> Blocks:
        """Return the request's first block in each cache group that has not given it up."""
        tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
        return {table[0]: group for group, table in enumerate(tables) if table and table[0]}

    def run_request(
        self,
        prompt: Sequence[int],
        placement: Placement = "first blocks",
        salt: str | None = None,
        tokens: int = ANSWER_TOKENS,
    ) -> Reply:
        """Run one request to its end. It can hit only the prefix of one that had the same salt."""
        if placement != "as in a server":
            self._sort_free_list(backwards=placement == "last blocks")
        self._received, self._has_hit = {}, False
        request = _request(prompt, salt)
        if self.is_pooling:
            answer, cached_tokens = _pool(self.llm, request)
        else:
            (output,) = self.llm.generate([request], _greedy(tokens), use_tqdm=False)
            answer, cached_tokens = _answer_in(output), output.num_cached_tokens
        return Reply(answer, self._take_exposure(), self._received, self._has_hit, cached_tokens)

    def generate_together(self, prompts: Sequence[Sequence[int]], tokens: int) -> list[Answer]:
        """Run the prompts in one batch. Each asks for log-probabilities, as every request does."""
        self._sort_free_list(backwards=False)
        requests = [_request(prompt) for prompt in prompts]
        outputs = self.llm.generate(requests, _greedy(tokens), use_tqdm=False)
        self._take_exposure()
        return [_answer_in(output) for output in outputs]

    def run_nan_request(self, prompt: Sequence[int]) -> bool:
        """Run a request whose first token has a NaN for its embedding.

        Returns whether it answered with NaN or ended with an error.
        """
        self.llm.collective_rpc(worker_model.set_embedding_to_nan, args=(prompt[0],))
        reply = self.run_request(prompt, tokens=1)
        self.llm.collective_rpc(worker_model.restore_embedding)
        return not is_finite(reply.answer)

    def step_until_idle(self) -> None:
        """Take the steps that a server takes after its last request, which end its KV transfers."""
        for _ in range(_MOST_IDLE_STEPS):
            if self._free_blocks.num_free_blocks + len(self._set_aside) < self._num_free_when_idle:
                # Before vLLM 0.30, an idle engine takes no step for a store that holds blocks.
                with replaced(self.scheduler, "has_requests", lambda: True):
                    self.llm.llm_engine.step()
            elif self.scheduler.has_requests() or self._core.batch_queue:
                self.llm.llm_engine.step()
            else:
                return

    def cached_among(self, blocks: Blocks) -> Blocks:
        return {i: group for i, group in blocks.items() if self._blocks[i].block_hash is not None}

    def attention_among(self, blocks: Blocks) -> Blocks:
        """Leave out the blocks that hold a recurrent state."""
        return {i: group for i, group in blocks.items() if not self._is_recurrent[group]}

    def find_free_block(self) -> int | None:
        """Return a block that neither a request nor the prefix cache holds."""
        free = self._free_blocks.get_all_free_blocks()
        return next((block.block_id for block in free if block.block_hash is None), None)

    def residue(self, blocks: Blocks) -> Residue:
        """Count the data in these blocks."""
        by_worker = self.llm.collective_rpc(
            worker_cache.inspect_blocks, args=(self._by_group(blocks),)
        )
        left = sum(by_worker, worker_cache.Exposure())
        return Residue(nonzero_bytes=left.nonzero_bytes, used_bytes=left.received_bytes)

    def restore_free_list(self) -> None:
        """Give back the blocks that were set aside, because a reset needs every block free."""
        self._free_blocks.append_n(self._set_aside)
        self._set_aside = []

    def _fill(self, first: int, count: int, poison: bool) -> None:
        """The bytes pass for what the model wrote, so that a NaN is left to NaN recovery."""
        if self.scheduler.get_kv_connector() is not None:
            # A store that is still running would save these bytes in place of its request's.
            self.step_until_idle()
        self.llm.collective_rpc(worker_cache.fill_blocks, args=(first, count, poison))
        forget_checksums(self.llm)

    def _take_exposure(self) -> worker_cache.Exposure:
        return sum(self.llm.collective_rpc(worker_cache.take_exposure), worker_cache.Exposure())

    def _by_group(self, blocks: Blocks) -> list[list[int]]:
        ids_by_group: list[list[int]] = [[] for _ in self._is_recurrent]
        for block_id, group in sorted(blocks.items()):
            ids_by_group[group].append(block_id)
        return ids_by_group

    def _sort_free_list(self, backwards: bool) -> None:
        free = self._free_blocks.popleft_n(self._free_blocks.num_free_blocks)
        free.sort(key=lambda block: block.block_id)
        # Sorting a million blocks for each request would take most of the check's time.
        working = free[:_WORKING_BLOCKS]
        self._set_aside += free[_WORKING_BLOCKS:]
        self._free_blocks.append_n(working[::-1] if backwards else working)

    def _record_hit(self, allocate: Callable[..., None], **arguments: Any) -> None:
        allocate(**arguments)
        self._has_hit |= any(arguments["new_computed_blocks"])

    def _record_new_blocks(
        self, get_new_blocks: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        blocks = get_new_blocks(*args, **kwargs)
        self._new_ids.update(block.block_id for block in blocks)
        return blocks

    def _attach_received_blocks(
        self, schedule: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        output = schedule(*args, **kwargs)
        received = self._groups_of_new_blocks(output)
        self._new_ids.clear()
        self._received |= received
        # The destination of a copy is meant to hold data.
        copied = copy_destinations(output)
        fresh = {i: group for i, group in received.items() if i not in copied}
        setattr(output, worker_cache.RECEIVED_BLOCKS, self._by_group(fresh))
        return output

    def _groups_of_new_blocks(self, step: Any) -> Blocks:
        """Find each new block's group in the step's block tables, or else in its prefix hash.

        From vLLM 0.36, a Mamba prefill checkpoint is in no block table, but is hashed at once.
        """
        hashes = {i: hashed for i in self._new_ids if (hashed := self._blocks[i].block_hash)}
        groups = dict(zip(hashes, cache_groups_of(hashes.values()).tolist(), strict=True))
        for group, tables in enumerate(zip(*block_tables(step), strict=True)):
            groups |= dict.fromkeys(self._new_ids.intersection(itertools.chain(*tables)), group)
        return groups


def new_salt() -> str:
    return uuid.uuid4().hex


def _is_poison_nan(worker: Any) -> bool:
    """It is a finite number in AMD's `fnuz` fp8, and on a device whose arithmetic saturates."""
    is_fp8 = worker.vllm_config.cache_config.cache_dtype.startswith("fp8")
    is_fnuz = is_fp8 and current_platform.is_fp8_fnuz()
    return not is_fnuz and adapter_for(worker.model_runner).reason_nans_never_arise() is None


def _request(prompt: Sequence[int], salt: str | None = None) -> dict[str, Any]:
    return {"prompt_token_ids": list(prompt), "cache_salt": salt or new_salt()}


def _pool(llm: Any, request: dict[str, Any]) -> tuple[Answer, int]:
    task = llm.model_config.get_pooling_task(llm.supported_tasks)
    (output,) = llm.encode([request], pooling_task=task, use_tqdm=False)
    if POOLING_ERROR.exists_on(output) and output.error:
        return ENDED_WITH_ERROR, 0
    try:
        return tuple(enumerate(output.outputs.data.flatten().tolist())), output.num_cached_tokens
    except EndedRequestError:
        return ENDED_WITH_ERROR, 0


def _greedy(tokens: int) -> Any:
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
    )


def _answer_in(output: Any) -> Answer:
    completion = output.outputs[0]
    if completion.finish_reason == "error":
        return ENDED_WITH_ERROR
    steps = zip(completion.token_ids, completion.logprobs, strict=True)
    return tuple((token, logprobs[token].logprob) for token, logprobs in steps)
