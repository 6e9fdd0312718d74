"""The engine's half of `kvscrub.forget`: evict and clear one tenant's blocks, without a pause."""

import time
import weakref
from collections.abc import Callable, Container, Generator
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeAlias

from kvscrub.adapters.block_ids import IdArray
from kvscrub.plugin.compat.connectors import without_multi
from kvscrub.plugin.compat.engine import abort_requests, has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.compat.salts import stores_auxiliary_outputs
from kvscrub.plugin.engine.connector.plan import PLAN
from kvscrub.plugin.engine.connector.stores import StoreFlusher
from kvscrub.plugin.engine.free_mode import FreedBlockClearer
from kvscrub.plugin.engine.limits import check_workers_can_clear, distinct_limits
from kvscrub.plugin.engine.stepping import call_after_next_step, step_in_process
from kvscrub.plugin.engine.tenants import DISABLED, TENANTS, tenant_of_request
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.forget import EngineReceipt, Tenant, describe_unfinished
from kvscrub.plugin.messages.ranks import gather, refusal_of_any_rank
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import Attachment, wrap

SECONDS_FOR_TRANSFERS = 10
_SECONDS_BETWEEN_EMPTY_STEPS = 0.001
_ACTION = "clear a tenant's blocks"
_Answer: TypeAlias = EngineReceipt | str


def check_can_forget(engine: EngineCore, tenant: Tenant) -> list[str] | str:
    """Return the ids of the tenant's unfinished requests, or why no tenant can be forgotten."""
    if reason := check_workers_can_clear(engine):
        return reason
    if not FORGETTER.is_set(engine):
        return f"{DISABLED}; reset the whole cache instead"
    if PLAN.is_set(engine) and (untracked := PLAN.get(engine).with_untracked_stores):
        return (
            f"the KV connector {type(untracked[0]).__name__} may still be storing any free block, "
            "and cannot be asked; reset the whole cache instead"
        )
    return [
        request_id
        for request_id, request in engine.scheduler.requests.items()
        if tenant_of_request(request) == tenant and not request.is_finished()
    ]


def forget(engine: EngineCore, tenant: Tenant, abort: bool) -> _Answer | Future[_Answer]:
    unfinished = check_can_forget(engine, tenant)
    if isinstance(unfinished, str):
        return unfinished
    if unfinished and not abort:
        return describe_unfinished(len(unfinished))
    abort_requests(engine, unfinished)
    answer = FORGETTER.get(engine).start(_Call(tenant, abort, num_requests=len(unfinished)))
    if has_busy_loop(engine):
        return answer
    while not answer.done():
        if not step_in_process(engine):
            time.sleep(_SECONDS_BETWEEN_EMPTY_STEPS)
    return answer.result()


@dataclass(eq=False)
class _Call:
    tenant: Tenant
    abort: bool
    num_requests: int
    """The tenant's requests that the call has met. With `abort`, it has aborted them."""
    answer: Future[_Answer] = field(default_factory=Future)


class Forgetter:
    """Runs each call between the engine's steps, so that other tenants' requests go on."""

    def __init__(
        self,
        engine: EngineCore,
        flushers: list[StoreFlusher],
        with_expired_lease: Container[int],
        clearer: FreedBlockClearer | None,
    ) -> None:
        self._engine: EngineCore = weakref.proxy(engine)
        self._pool = engine.scheduler.kv_cache_manager.block_pool
        self._tenants = TENANTS.get(engine)
        self._flushers = flushers
        self._with_expired_lease = with_expired_lease
        self._clearer = clearer
        self._calls: set[_Call] = set()
        wrap(engine.scheduler, "add_request", self._add_and_count)

    def start(self, call: _Call) -> Future[_Answer]:
        self._calls.add(call)
        self._advance(call, self._wait_then_clear(call))
        return call.answer

    def _advance(self, call: _Call, progress: Generator[None, None, _Answer]) -> None:
        try:
            next(progress)
        except StopIteration as end:
            call.answer.set_result(end.value)
        except Exception as error:
            call.answer.set_exception(error)
        else:
            call_after_next_step(self._engine, lambda: self._advance(call, progress))
            return
        self._calls.remove(call)

    def _add_and_count(self, add_request: Callable[[Request], None], request: Request) -> None:
        """Count a request of a tenant that is being forgotten, since it could use the blocks.

        That makes the call refuse, or with `abort`, ends the request.
        """
        add_request(request)
        for call in self._calls:
            if call.tenant == tenant_of_request(request):
                call.num_requests += 1
                if call.abort:
                    abort_requests(self._engine, [request.request_id])

    def _wait_then_clear(self, call: _Call) -> Generator[None, None, _Answer]:
        """Each `yield` waits for one more step. A refusal has evicted and cleared nothing."""
        deadline = time.monotonic() + SECONDS_FOR_TRANSFERS
        has_waited_for_step = False
        # The only scan of the pool. The tenant receives no more blocks while the call goes on.
        received = self._tenants.blocks_of(call.tenant)
        held = received[:0]
        while call.abort or not call.num_requests:
            # While a transfer lasts, look only at the blocks that it held.
            if not (held := self._held_among(held, call.tenant)).size:
                held = self._held_among(received, call.tenant)
            num_held, is_late, may_be_in_use = self._largest_of_all_ranks(
                held.size, time.monotonic() > deadline, self._may_be_using_free_blocks()
            )
            if num_held:
                if is_late:
                    return f"a KV transfer holds {num_held} of its blocks; try again when it ends"
                has_waited_for_step = False
            else:
                block_ids = self._tenants.with_data_of(call.tenant, received).tolist()
                if has_waited_for_step or not may_be_in_use:
                    refusal = self._check_leases(call, block_ids)
                    refusal = refusal_of_any_rank(self._engine.vllm_config, _ACTION, refusal)
                    return refusal or self._clear(call, block_ids)
                for flusher in self._flushers:
                    flusher.flush_in_next_step(block_ids)
                has_waited_for_step = True
            yield
        return describe_unfinished(call.num_requests)

    def _largest_of_all_ranks(self, *values: int) -> list[int]:
        """Under `external_launcher`, the ranks must wait for the same steps, and answer alike."""
        by_rank = gather(self._engine.vllm_config, _ACTION, values)
        return [max(column) for column in zip(*by_rank, strict=True)]

    def _held_among(self, block_ids: IdArray, tenant: Tenant) -> IdArray:
        """Return those of the blocks that have the tenant's data and a reference."""
        blocks, with_data = self._pool.blocks, self._tenants.with_data_of(tenant, block_ids)
        return with_data[[blocks[block_id].ref_cnt > 0 for block_id in with_data.tolist()]]

    def _may_be_using_free_blocks(self) -> bool:
        """Whether a step in flight can still write to a free block, or a store still read one."""
        stores = (flusher.may_read_freed_blocks() for flusher in self._flushers)
        return bool(self._engine.batch_queue) or any(stores)

    def _check_leases(self, call: _Call, block_ids: list[int]) -> str | None:
        """Return a refusal if a late peer may read a block. `abort` accepts that it reads zeros."""
        if call.abort or not (count := sum(i in self._with_expired_lease for i in block_ids)):
            return None
        return (
            f"a late peer may still read {count} of its blocks, whose lease has run out; "
            "forget the salt on the peers first, and then here with abort"
        )

    def _clear(self, call: _Call, block_ids: list[int]) -> _Answer:
        engine = self._engine
        if reason := check_workers_can_clear(engine):
            return reason
        with self._clearer.ignoring_evictions() if self._clearer else nullcontext():
            self._pool.evict_blocks(set(block_ids))
        # With no block too: this also waits for the steps that clear the blocks that others reused.
        bytes_by_worker = call_workers(engine, worker_calls.forget, block_ids)
        self._tenants.note_cleared(block_ids)
        return EngineReceipt(
            blocks=len(block_ids),
            bytes=sum(bytes_by_worker),
            aborted_requests=call.num_requests,
            not_reached=_not_reached(engine),
        )


FORGETTER: Attachment[Forgetter] = Attachment("forgetter")
"""Kept on the engine core. It is not set if kvscrub is off or disabled."""


def _not_reached(engine: EngineCore) -> list[str]:
    places = []
    if PLAN.is_set(engine):
        plan = PLAN.get(engine)
        for member in without_multi(plan.connector):
            place = "store" if member in plan.with_own_cache else "peers and buffers"
            places.append(f"the {place} of the KV connector {type(member).__name__}")
    if engine.vllm_config.model_config.is_multimodal_model:
        places.append("the encoder cache and the multimodal processor's cache")
    if engine.vllm_config.ec_transfer_config is not None:
        places.append("the store of the encoder-cache connector")
    if stores_auxiliary_outputs(engine.vllm_config):
        places.append("the store of auxiliary outputs, such as routed experts")
    # What was not cleared when another request received it can still be the tenant's.
    return places + distinct_limits(call_workers(engine, worker_calls.status))
