"""`KVSCRUB_RETENTION`: evict and zero the cached blocks that have been unused for that long."""

import time
from itertools import chain, islice
from math import inf
from time import monotonic

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import has_busy_loop
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.ledger import Ledger, Obstacle
from kvscrub.plugin.engine.offload.tiers import OffloadTiers
from kvscrub.plugin.engine.steps import Steps
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.ranks import is_one_of_launched_replicas
from kvscrub.plugin.settings import RETENTION

MOST_BLOCKS_BETWEEN_STEPS = 8192
"""Each takes the engine a few microseconds, and no step should wait longer than about 50 ms."""
_SECONDS_BETWEEN_SCANS = 0.25
"""Blocks that expire this close together are evicted together."""
_SECONDS_FOR_STORES = 10

ONLY_WHEN_CALLED = (
    "this engine runs in its caller's process and has no loop, so while it is idle an expired "
    "block waits for the next request, which cannot hit it"
)


class Retention:
    """Scans the ledger's ages when the oldest block is due, so a hit or a release costs nothing."""

    def __init__(
        self,
        engine: EngineCore,
        seconds: float,
        ledger: Ledger,
        steps: Steps,
        offload: OffloadTiers,
    ) -> None:
        self._engine, self._ledger, self._steps, self._offload = engine, ledger, steps, offload
        self._seconds = seconds
        offload.start_retention(seconds)
        self._next_scan = -inf
        self._wants_step = False
        if not has_busy_loop(engine):
            logger.warning("kvscrub: %s is set, but %s.", RETENTION, ONLY_WHEN_CALLED)

    def evict_some_expired(self) -> bool:
        """Erase a batch of expired blocks, if a scan is due. Return whether more may be left."""
        now, ledger = monotonic(), self._ledger
        # Some executors refuse every call while they sleep. vLLM has dropped the hashes by then.
        if now < self._next_scan or self._engine.model_executor.is_sleeping:
            return False
        if self._wants_step:
            self._wants_step = False
            self._steps.ask_for_step()
        # A block that a KV transfer holds is left for a later scan.
        too_old = map(int, ledger.cached_since_before(now - self._seconds))
        not_held = (i for i in too_old if ledger.why_not_clear(i) is not Obstacle.HELD)
        if expired := set(islice(not_held, MOST_BLOCKS_BETWEEN_STEPS)):
            ledger.erase(expired, "retention")
        if self._offload.expire(now - self._seconds) or len(expired) == MOST_BLOCKS_BETWEEN_STEPS:
            return True
        _, oldest_block = ledger.count_and_oldest()
        oldest = max(oldest_block or 0, now - self._offload.oldest_use())
        self._next_scan = now + max(self._seconds - oldest, 0) + _SECONDS_BETWEEN_SCANS
        if self._has_expired_copies(now) and has_busy_loop(self._engine):
            self._steps.ask_for_step()
        return False

    def evict_all_expired(self) -> None:
        """This is for an engine with no loop, whose last stores have had no step to end in."""
        engine, start = self._engine, monotonic()
        deadline = time.monotonic() + _SECONDS_FOR_STORES
        # Under `external_launcher`, even an empty step waits for the other data-parallel ranks.
        can_step = not is_one_of_launched_replicas(engine.vllm_config)
        while True:
            while self.evict_some_expired():
                pass
            is_stuck = time.monotonic() > deadline or engine.model_executor.is_sleeping
            if is_stuck or not (can_step and self._has_expired_copies(start)):
                return
            self._take_step()
            self._next_scan = -inf

    def _take_step(self) -> None:
        ended: list[bool] = []
        self._steps.ask_for_step(lambda: ended.append(True))
        self._steps.run_while(lambda: not ended)

    def _has_expired_copies(self, now: float) -> bool:
        """After a scan, a transfer holds them. Only a step tells the connector of its end."""
        return self._offload.oldest_use() <= now - self._seconds

    def seconds_until_due(self) -> float:
        """Return how long an idle engine may wait for input."""
        if self._engine.model_executor.is_sleeping:
            return inf
        # A block starts to age only when a store has released it. Only a step ends that store, and
        # before 0.30 an idle engine takes none by itself.
        self._wants_step = self._does_transfer_hold_blocks()
        if self._wants_step:
            self._next_scan = min(self._next_scan, monotonic() + _SECONDS_BETWEEN_SCANS)
        return self._next_scan - monotonic()

    def _does_transfer_hold_blocks(self) -> bool:
        scheduler, pool = self._engine.scheduler, self._ledger.pool
        if scheduler.get_kv_connector() is None:
            return False
        tables = chain(*map(scheduler.kv_cache_manager.get_block_ids, scheduler.requests))
        of_requests = {NULL_BLOCK}.union(*tables)
        return pool.num_gpu_blocks - pool.get_num_free_blocks() > len(of_requests)
