"""The engine's half of a reset: prove that nothing needs the cache, then have it zeroed.

The prefix cache is also reset when the workers have slept without the engine's knowledge. vLLM's
own `sleep` drops the hashes first, but RL frameworks call the workers' `sleep` directly.
"""

from collections import Counter

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.connector_internals import overrides
from kvscrub.plugin.compat.engine import (
    abort_requests,
    deferred_frees,
    is_pause_pending,
    let_weight_updates_borrow_cache,
    waiting_with_blocks,
    waits_for_load,
    waits_for_streamed_input,
)
from kvscrub.plugin.compat.protocols import EngineCore, KVConnector
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.offload.tiers import OffloadTiers
from kvscrub.plugin.engine.support import check_workers_can_clear
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.ranks import refusal_of_any_rank
from kvscrub.plugin.messages.reset import ResetReport
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.settings import STRICT


class Resetter:
    def __init__(
        self,
        engine: EngineCore,
        is_strict: bool,
        ledger: Ledger,
        transfers: TransferRules,
        offload: OffloadTiers,
    ) -> None:
        self._engine, self._scheduler, self._offload = engine, engine.scheduler, offload
        self._is_strict, self._ledger, self._transfers = is_strict, ledger, transfers

    def check_can_reset(self, abort: bool) -> str | None:
        """Return why a reset would not be safe now, or None.

        vLLM's `reset_prefix_cache` preempts every request before it finds that it must fail, so
        check first.
        """
        if is_pause_pending(self._engine):
            return "the engine is still pausing for another caller; try again when it has"
        return (
            check_workers_can_clear(self._engine)
            or self._check_stores_can_be_emptied()
            or self._check_all_blocks_can_be_freed(abort)
            or self._check_connector_can_stop_storing()
        )

    def reset_prefix_cache(self, abort: bool) -> str | None:
        """Preempt every request, and drop the prefix hashes and the connector's cache.

        Returns the reason if it refuses. `abort` ends only the requests that cannot be preempted.
        """
        answer = self._drop_caches(abort)
        return answer if isinstance(answer, str) else None

    def reset(self, abort: bool) -> ResetReport | str:
        """Reset the prefix cache and zero the blocks in one call, so that nothing runs in between.

        Returns the reason if it refuses, and has then cleared nothing.
        """
        engine, answer = self._engine, self._drop_caches(abort)
        # Under `external_launcher`, one rank's connector can still refuse after all have agreed.
        refusal = answer if isinstance(answer, str) else None
        answer = refusal_of_any_rank(engine.vllm_config, "zero the cache", refusal) or answer
        if isinstance(answer, str):
            return answer
        # After a weight update, the cached encoder outputs are as outdated as the cached blocks.
        engine.reset_encoder_cache()
        call_workers(engine, worker_calls.clear_all)
        self._ledger.note_forgotten()
        self._offload.zero_all()
        let_weight_updates_borrow_cache(engine)
        if abort:
            abort_requests(engine, list(self._scheduler.requests))
        return answer

    def have_workers_slept(self) -> bool:
        """Whether the cache has lost its contents in sleep since the last such call."""
        executor = self._engine.model_executor
        # Some executors refuse every call while they sleep. Their wake ends in a resume.
        return not executor.is_sleeping and any(
            call_workers(executor, worker_calls.has_newly_woken)
        )

    def reset_after_sleep(self) -> None:
        """Drop the prefix hashes, and preempt the requests that have lost their blocks."""
        engine, pool = self._engine, self._ledger.pool
        cached = {block.block_id for block in pool.blocks if block.block_hash is not None}
        if not (cached or self._requests_with_blocks()):
            return
        logger.info("kvscrub resets the prefix cache, because the workers have slept.")
        for request_id in self._requests_with_blocks():
            self._transfers.refuse_stores(request_id)
        try:
            engine.reset_prefix_cache(reset_running_requests=True, reset_connector=False)
        except RuntimeError:
            pool.evict_blocks(cached)
            self._restart_waiting_requests()

    def _restart_waiting_requests(self) -> None:
        """Take the lost blocks from the requests that vLLM cannot preempt, as they do not run."""
        scheduler, sessions, num_sending = self._scheduler, [], 0
        for request in map(scheduler.requests.__getitem__, self._requests_with_blocks()):
            if request.is_finished():
                num_sending += 1
            elif require(request, "resumable"):
                # With its next input, vLLM drops all of a session's tokens that are not computed.
                sessions.append(request.request_id)
            elif waits_for_load(request):
                # When a load that has failed ends, vLLM frees its blocks and starts again.
                require(scheduler, "failed_recving_kv_req_ids").add(request.request_id)
                request.num_computed_tokens = 0
            else:
                require(scheduler, "kv_cache_manager.free")(request)
                request.num_computed_tokens = 0
        if sessions:
            logger.warning(
                "kvscrub aborts %d sessions of streamed input, which lost their blocks in sleep.",
                len(sessions),
            )
            abort_requests(self._engine, sessions)
        if num_sending:
            logger.warning(
                "kvscrub: %d finished requests lost their blocks in sleep while a KV transfer held "
                "them. A peer that reads those blocks gets wrong data.",
                num_sending,
            )

    def _drop_caches(self, abort: bool) -> ResetReport | str:
        """`reset_prefix_cache`, with a report where it succeeds."""
        engine, transfers = self._engine, self._transfers
        if not engine.is_scheduler_paused():
            return "another caller resumed the engine meanwhile"
        if reason := self.check_can_reset(abort):
            return reason
        if abort:
            # `reset` aborts the other requests, once it can no longer be refused.
            abort_requests(engine, [one.request_id for one in waiting_with_blocks(self._scheduler)])
        transfers.emptied.clear()
        try:
            succeeded = engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        except RuntimeError as error:
            return f"vLLM could not drop the prefix hashes: {error}"
        not_reset = [
            member
            for member in transfers.plan.with_own_cache
            if not self._offload.finish_reset(member, has_confirmed=member in transfers.emptied)
        ]
        if not_reset and self._is_strict:
            return _strict_refusal(not_reset[0], "did not confirm that it emptied its store")
        if not succeeded:
            return "the KV connector could not drop its own cache, perhaps for a transfer in flight"
        return ResetReport(connectors_not_reset=[type(member).__name__ for member in not_reset])

    def _requests_with_blocks(self) -> list[str]:
        get_blocks = self._scheduler.kv_cache_manager.get_blocks
        return [name for name in self._scheduler.requests if any(get_blocks(name).blocks)]

    def _check_stores_can_be_emptied(self) -> str | None:
        """In strict mode, return a reason if a connector is sure to keep its store."""
        for member in self._transfers.plan.with_own_cache if self._is_strict else ():
            if self._offload.can_empty(member):
                continue
            if overrides(member, "reset_cache"):
                return _strict_refusal(member, "is not known to empty all of its store")
            return _strict_refusal(member, "has no reset_cache to empty its store")
        return None

    def _check_all_blocks_can_be_freed(self, abort: bool) -> str | None:
        """Return a reason if a block would still be held after preempting or aborting requests."""
        scheduler, manager = self._scheduler, self._scheduler.kv_cache_manager
        releasing = [request.request_id for request in scheduler.running]
        # vLLM preempts only running requests, so a reset can take these blocks only by an abort.
        for request in waiting_with_blocks(scheduler):
            name, awaited = request.request_id, "its turn; try again when it runs or has ended"
            if waits_for_streamed_input(request):
                awaited = "more streamed input; end it"
            if not abort:
                return f"request {name} holds blocks while it waits for {awaited}, or ask to abort"
            releasing.append(name)
        references_to_drop = Counter(block.block_id for block in deferred_frees(scheduler))
        for name in releasing:
            references_to_drop.update(i for group in manager.get_block_ids(name) for i in group)
        held = sum(
            block.ref_cnt > references_to_drop[block.block_id] and not block.is_null
            for block in manager.block_pool.blocks
        )
        if not held:
            return None
        return f"a KV transfer holds {held} of its blocks; try again when it ends"

    def _check_connector_can_stop_storing(self) -> str | None:
        """Return a reason if a connector may go on reading the running requests' blocks.

        A connector can read them from another process, without holding a reference. Only its
        `reset_cache` can stop that.
        """
        transfer = self._engine.vllm_config.kv_transfer_config
        if transfer is None or not transfer.is_kv_producer or not self._scheduler.running:
            return None
        for member in self._transfers.plan.without_multi:
            if not overrides(member, "reset_cache"):
                return (
                    f"{type(member).__name__} may still be storing the running requests' blocks, "
                    "and cannot be told to stop; let them finish first"
                )
        return None


def _strict_refusal(connector: KVConnector, fault: str) -> str:
    return (
        f"{STRICT} is on, and the KV connector {type(connector).__name__} {fault}, so it could go "
        "on serving KV from before the reset"
    )
