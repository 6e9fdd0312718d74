"""The engine's half of `kvscrub.forget`: evict and clear one tenant's blocks, without a pause."""

import time
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeAlias

from kvscrub.adapters.block_ids import IdArray
from kvscrub.plugin.compat.engine import abort_requests, has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.compat.salts import stores_auxiliary_outputs
from kvscrub.plugin.engine.ledger import DISABLED, Ledger, Obstacle, tenant_of_request
from kvscrub.plugin.engine.offload.tiers import HOW_TO_REACH_LMCACHE, Erased, OffloadTiers
from kvscrub.plugin.engine.steps import Steps
from kvscrub.plugin.engine.support import check_workers_can_clear, distinct_limits
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.forget import EngineReceipt, Tenant, describe_unfinished
from kvscrub.plugin.messages.ranks import gather, refusal_of_any_rank
from kvscrub.plugin.messages.rpc import call_workers

SECONDS_FOR_TRANSFERS = 10
_ACTION = "clear a tenant's blocks"
_Answer: TypeAlias = EngineReceipt | str
_Progress: TypeAlias = Generator[list[int], None, _Answer]
"""Each `yield` waits for one more step, which ends the stores from the blocks that it gives."""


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
        ledger: Ledger,
        steps: Steps,
        transfers: TransferRules,
        offload: OffloadTiers,
    ) -> None:
        self._engine, self._ledger, self._steps, self._transfers = engine, ledger, steps, transfers
        self._offload = offload
        self._calls: set[_Call] = set()

    def check_can_forget(self, tenant: Tenant) -> list[str] | str:
        """Return the ids of the tenant's unfinished requests, or why no tenant can be forgotten."""
        if reason := check_workers_can_clear(self._engine):
            return reason
        if not self._ledger.is_kept:
            return f"{DISABLED}; reset the whole cache instead"
        if untracked := self._transfers.plan.with_untracked_stores:
            return (
                f"the KV connector {type(untracked[0]).__name__} may still be storing any free "
                "block, and cannot be asked; reset the whole cache instead"
            )
        return [
            request_id
            for request_id, request in self._engine.scheduler.requests.items()
            if tenant_of_request(request) == tenant and not request.is_finished()
        ]

    def forget(self, tenant: Tenant, abort: bool) -> _Answer | Future[_Answer]:
        unfinished = self.check_can_forget(tenant)
        if isinstance(unfinished, str):
            return unfinished
        if unfinished and not abort:
            return describe_unfinished(len(unfinished))
        abort_requests(self._engine, unfinished)
        answer = self.start(_Call(tenant, abort, num_requests=len(unfinished)))
        if has_busy_loop(self._engine):
            return answer
        self._steps.run_while(lambda: not answer.done())
        return answer.result()

    def start(self, call: _Call) -> Future[_Answer]:
        self._calls.add(call)
        self._advance(call, self._erase(call))
        return call.answer

    def note_request(self, request: Request) -> None:
        """Count a new request of a tenant that is being forgotten, since it could use the blocks.

        That makes the call refuse, or with `abort`, ends the request.
        """
        for call in self._calls:
            if call.tenant == tenant_of_request(request):
                call.num_requests += 1
                if call.abort:
                    abort_requests(self._engine, [request.request_id])

    def _advance(self, call: _Call, progress: _Progress) -> None:
        try:
            to_flush = next(progress)
        except StopIteration as end:
            call.answer.set_result(end.value)
        except Exception as error:
            call.answer.set_exception(error)
        else:
            self._steps.ask_for_step(lambda: self._advance(call, progress), to_flush)
            return
        self._calls.remove(call)

    def _erase(self, call: _Call) -> _Progress:
        """The cache goes first, because a connector could store its blocks again."""
        answer = yield from self._wait_then_clear(call)
        if isinstance(answer, str) or not (self._offload.pools or self._offload.servers):
            return answer
        return (yield from self._erase_offloaded(call, answer))

    def _erase_offloaded(self, call: _Call, receipt: EngineReceipt) -> _Progress:
        deadline, erased = time.monotonic() + SECONDS_FOR_TRANSFERS, Erased()
        progress = self._offload.forget(call.tenant, erased)
        while call.abort or not call.num_requests:
            if self._engine.model_executor.is_sleeping:
                return "the engine was put to sleep meanwhile; wake it up first"
            held = next(progress, None)
            needs_step, num_held, is_late = self._largest_of_all_ranks(
                held is not None, held or 0, time.monotonic() > deadline
            )
            if not needs_step:
                receipt["offloaded_blocks"], receipt["files"] = erased.slots, erased.files
                receipt["aborted_requests"] = call.num_requests
                receipt["not_reached"] += erased.not_reached
                return receipt
            if num_held and is_late:
                return f"a KV transfer holds {num_held} of its copies; try again when it ends"
            yield []
        return describe_unfinished(call.num_requests)

    def _wait_then_clear(self, call: _Call) -> _Progress:
        """A refusal has evicted and cleared nothing."""
        deadline = time.monotonic() + SECONDS_FOR_TRANSFERS
        has_waited_for_step = False
        # The only scan of the pool. The tenant receives no more blocks while the call goes on.
        received = self._ledger.blocks_of(call.tenant)
        held = received[:0]
        while call.abort or not call.num_requests:
            # While a transfer lasts, look only at the blocks that it held.
            if not (held := self._blocked_by(Obstacle.HELD, call, held)).size:
                held = self._blocked_by(Obstacle.HELD, call, received)
            # A step in flight can still write to a free block, and a store can still read one.
            in_use = bool(self._steps.in_flight) or self._transfers.may_be_storing_free_blocks()
            num_held, is_late, may_be_in_use = self._largest_of_all_ranks(
                held.size, time.monotonic() > deadline, in_use
            )
            if num_held and is_late:
                return f"a KV transfer holds {num_held} of its blocks; try again when it ends"
            if num_held:
                has_waited_for_step = False
                yield []
                continue
            block_ids = self._ledger.with_data_of(call.tenant, received)
            if has_waited_for_step or not may_be_in_use:
                refusal = self._check_leases(call, block_ids)
                refusal = refusal_of_any_rank(self._engine.vllm_config, _ACTION, refusal)
                return refusal or self._clear(call, block_ids.tolist())
            has_waited_for_step = True
            yield block_ids.tolist()
        return describe_unfinished(call.num_requests)

    def _largest_of_all_ranks(self, *values: int) -> list[int]:
        """Under `external_launcher`, the ranks must wait for the same steps, and answer alike."""
        by_rank = gather(self._engine.vllm_config, _ACTION, values)
        return [max(column) for column in zip(*by_rank, strict=True)]

    def _blocked_by(self, obstacle: Obstacle, call: _Call, block_ids: IdArray) -> IdArray:
        """Return those of the blocks that have the tenant's data, and this obstacle to a clear."""
        with_data = self._ledger.with_data_of(call.tenant, block_ids)
        return with_data[[self._ledger.why_not_clear(i) is obstacle for i in with_data.tolist()]]

    def _check_leases(self, call: _Call, block_ids: IdArray) -> str | None:
        """Return a refusal if a late peer may read a block. `abort` accepts that it reads zeros."""
        if call.abort or not self._transfers.plan.leases:
            return None
        if not (count := self._blocked_by(Obstacle.EXPIRED_LEASE, call, block_ids).size):
            return None
        return (
            f"a late peer may still read {count} of its blocks, whose lease has run out; "
            "forget the salt on the peers first, and then here with abort"
        )

    def _clear(self, call: _Call, block_ids: list[int]) -> _Answer:
        if reason := check_workers_can_clear(self._engine):
            return reason
        self._ledger.erase(set(block_ids), "forget")
        # The receipt cannot wait for a step. Call even with no block, because that also waits for
        # the steps that clear the blocks that other tenants have received since.
        bytes_by_worker = call_workers(self._engine, worker_calls.forget, block_ids)
        self._ledger.note_forgotten(block_ids)
        return EngineReceipt(
            blocks=len(block_ids),
            bytes=sum(bytes_by_worker),
            offloaded_blocks=0,
            files=0,
            aborted_requests=call.num_requests,
            not_reached=self._not_reached(),
        )

    def _not_reached(self) -> list[str]:
        config, plan, places = self._engine.vllm_config, self._transfers.plan, []
        for member in plan.without_multi:
            if self._offload.reaches(member) or member in plan.without_salted_data:
                continue
            place = "store" if member in plan.with_own_cache else "peers and buffers"
            advice = (
                f" (to reach it, {HOW_TO_REACH_LMCACHE})" if member in plan.like_lmcache else ""
            )
            places.append(f"the {place} of the KV connector {type(member).__name__}{advice}")
        if config.ec_transfer_config is not None:
            places.append("the store of the encoder-cache connector")
        if stores_auxiliary_outputs(config):
            places.append("the store of auxiliary outputs, such as routed experts")
        if self._ledger.has_missed_an_owner:
            places.append("any blocks that a plugin handed out outside vLLM's cache managers")
        # What was not cleared when another request received it can still be the tenant's.
        return places + distinct_limits(call_workers(self._engine, worker_calls.status))
