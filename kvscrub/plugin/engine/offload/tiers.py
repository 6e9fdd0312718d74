"""Erases offloaded copies for a forget, for retention and for a reset, without holding up a step.

A copy in host memory is erased in three moves:

1. Between two steps, its entry is dropped and its slot is taken out of the pool. A slot that a
   transfer reads or writes is left for later.
2. Each worker zeroes its share of the slot, on a thread of its own.
3. When all have done so, the slot goes back to the pool. No store could receive it meanwhile.

An engine in its caller's process has no loop that could come back for the third move, so it waits.

LMCache's server owns its memory, so it is asked to delete its objects, and nothing zeroes them.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from time import monotonic

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.attributes import MissingHookError
from kvscrub.integration.connectors import Reset
from kvscrub.plugin.compat.connector_pools import keys_of
from kvscrub.plugin.compat.connectors import metadata_by_member
from kvscrub.plugin.compat.engine import has_busy_loop
from kvscrub.plugin.compat.lmcache_server import URLS, Deletion, Servers, configured_urls
from kvscrub.plugin.compat.protocols import EngineCore, KVConnector, Request
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.offload.lmcache import ServerLedger
from kvscrub.plugin.engine.offload.pools import LAST_USE, OffloadingLedger, PoolLedger, SimpleLedger
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.forget import Tenant
from kvscrub.plugin.messages.rpc import call_workers
from kvscrub.plugin.patching import Patch

MOST_SLOTS_BETWEEN_STEPS = 1024
"""Each takes the engine a few microseconds."""
_SECONDS_BETWEEN_POLLS = 0.05
"""A call to the workers waits for the step in flight, and so ends one step's overlap."""
SECONDS_FOR_LOCKS = 10
_SECONDS_FOR_LOCKS_IN_RESET = 1
"""A waiting request's lookup can hold a lock in LMCache's server for as long as the pause lasts."""
HOW_TO_REACH_LMCACHE = f"set {URLS} in kv_connector_extra_config to the server's HTTP address"


@dataclass
class Erased:
    """What a forget has done so far."""

    slots: int = 0
    files: int = 0
    not_reached: list[str] = field(default_factory=list)


class OffloadTiers:
    """With no offloading connector, `pools` is empty. An in-process LMCache has none either."""

    def __init__(
        self, engine: EngineCore, plan: ConnectorPlan, ledger: Ledger, retention: float | None
    ) -> None:
        self._engine, self._plan, self._retention = engine, plan, retention
        self._waits = not has_busy_loop(engine)
        self.pools: list[PoolLedger] = []
        for member in plan.with_host_pools:
            # Such a connector is named as not reached.
            with suppress(MissingHookError):
                self.pools.append(
                    OffloadingLedger(member, ledger, has_retention=bool(retention))
                    if member in plan.like_offloading
                    else SimpleLedger(member, ledger)
                )
        self._file_tiers = [tier for pool in self.pools for tier in pool.file_tiers]
        self.zeroing: deque[dict[PoolLedger, list[int]]] = deque()
        """The batches of slots that the workers have yet to finish, the oldest first."""
        self._num_batches, self._next_poll = 0, -inf
        self.servers: dict[KVConnector, ServerLedger] = {}
        """For each `LMCacheMPConnector` whose servers' addresses the user has given."""
        for member in plan.like_lmcache:
            if urls := configured_urls(member):
                ids = call_workers(engine, worker_calls.id_in_lmcache, plan.members.index(member))
                servers = Servers(member, urls, ids)
                self.servers[member] = ServerLedger(servers, engine.scheduler.requests)
                weakref.finalize(engine, self.servers[member].close)

    def patches(self) -> Iterator[Patch]:
        for pool in self.pools:
            yield from pool.patches()

    def reaches(self, member: KVConnector) -> bool:
        return member in self.servers or any(pool.connector is member for pool in self.pools)

    def note_step(self, metadata: object) -> None:
        """Call this with the connector's metadata of each step, if there are `servers`."""
        by_member = metadata_by_member(self._plan.outermost[0], metadata)
        for member, server in self.servers.items():
            server.note_step(by_member[member])

    # Forget.

    def forget(self, tenant: Tenant, erased: Erased) -> Iterator[int]:
        """Yield whenever it needs a step: the number of slots that transfers keep it from, or 0.

        The tenant must have no request, and no block in the prefix cache that could be stored.
        """
        while self.pools:
            taken = self._erase(lambda pool: pool.slots_of(tenant), MOST_SLOTS_BETWEEN_STEPS)
            erased.slots += taken
            if not (num_left := sum(self._count_left(pool, tenant) for pool in self.pools)):
                break
            yield 0 if taken else num_left
        # A store to a file holds its slot, so none is running now.
        deletions = {tier: tier.forget(tenant) for tier in self._file_tiers}
        in_servers = {
            member: server.erase(tenant, SECONDS_FOR_LOCKS)
            for member, server in self.servers.items()
        }
        # Retention may have taken some of the tenant's slots in an earlier batch.
        last_batch = self._num_batches
        while not self._waits and (
            self._num_batches - len(self.zeroing) < last_batch
            or not all(one.done() for one in deletions.values())
            or not all(one.done() for one in in_servers.values())
        ):
            yield 0
        for pool in self.pools:
            results = [deletions[tier].result() for tier in pool.file_tiers]
            erased.files += sum(one.num_files for one in results)
            erased.not_reached += _not_reached(pool, all(one.is_complete for one in results))
        for member, deletion in in_servers.items():
            erased.slots += deletion.result().num_objects
            erased.not_reached += _not_reached_in_server(member, deletion.result())

    def _count_left(self, pool: PoolLedger, tenant: Tenant) -> int:
        with pool.pool.locked():
            return len(pool.slots_of(tenant)) + pool.count_being_overwritten(tenant)

    # Retention.

    def start_retention(self, seconds: float) -> None:
        for tier in self._file_tiers:
            tier.start_sweeps(seconds)
        for index, member in enumerate(self._plan.members):
            if self._plan.reset_of(member) is Reset.LEAVES_LOCAL_LMCACHE:
                call_workers(self._engine, worker_calls.expire_lmcache, index, seconds)
            elif member in self.servers:
                self.servers[member].start_sweeps(seconds)
            elif member in self._plan.like_lmcache:
                logger.warning(
                    "kvscrub cannot apply the retention to LMCache's server unless you %s.",
                    HOW_TO_REACH_LMCACHE,
                )

    def note_use(self, request: Request) -> None:
        """A request restarts the clocks of its prefix's copies when it arrives and when it ends."""
        if self._retention and self.pools:
            groups = self._engine.scheduler.kv_cache_manager.coordinator.single_type_managers
            keys, now = keys_of(request.block_hashes, len(groups)), monotonic()
            if request.is_finished():
                LAST_USE.set(request, now)
            for pool in self.pools:
                pool.note_used(keys, now)

    def oldest_use(self) -> float:
        return min((pool.oldest_use() for pool in self.pools), default=inf)

    def expire(self, before: float) -> bool:
        """Erase a batch of the copies that were last used by then. Return whether more are due."""
        most = MOST_SLOTS_BETWEEN_STEPS
        has_more = self._erase(lambda pool: pool.used_before(before), most) >= most
        for pool in self.pools:
            for tier in pool.file_tiers:
                with pool.pool.locked():
                    has_more |= tier.expire(before, most, pool.is_in_transfer)
                if self._waits:
                    tier.wait_for_deletions()
        return has_more

    # Reset.

    def finish_reset(self, member: KVConnector, has_confirmed: bool) -> bool:
        """Delete what the connector's `reset_cache` has left. Return whether it can serve nothing.

        `has_confirmed` says that its `reset_cache` has just returned True.
        """
        reset, index = self._plan.reset_of(member), self._plan.members.index(member)
        if reset is Reset.LEAVES_LOCAL_LMCACHE:
            return all(call_workers(self._engine, worker_calls.empty_lmcache, index))
        if member in self.servers:
            # Its `reset_cache` leaves the second tier. Other engines' objects stay there even now.
            self.servers[member].erase(None, _SECONDS_FOR_LOCKS_IN_RESET).result()
            return False
        if not has_confirmed:
            return False
        tiers = [tier for one in self.pools if one.connector is member for tier in one.file_tiers]
        deleted = [tier.delete_all() for tier in tiers]
        return self.can_empty(member) and all(deleted)

    def can_empty(self, member: KVConnector) -> bool:
        """Whether a reset can leave the connector with nothing to serve."""
        reset = self._plan.reset_of(member)
        return self.reaches(member) if reset is Reset.LEAVES_FILES else reset is not Reset.KEEPS

    def zero_all(self) -> None:
        """Call this when the cache is zero. A store that a reset has dropped can still land."""
        most = max((pool.pool.num_slots for pool in self.pools), default=0) or 1
        self._erase(lambda pool: pool.used_before(monotonic()), most)
        if self.zeroing:
            self._call_workers({}, wait=True)
        for pool in self.pools:
            pool.has_missed_an_owner = False
            if not pool.can_be_zeroed:
                logger.warning(
                    "kvscrub cannot zero the pool of %s. A reset only drops its entries.",
                    type(pool.connector).__name__,
                )

    # The three moves.

    def give_back_zeroed(self) -> None:
        """Call this after each step while `zeroing` is not empty."""
        # Some executors refuse every call while they sleep.
        if monotonic() >= self._next_poll and not self._engine.model_executor.is_sleeping:
            self._call_workers({}, wait=False)

    def _erase(self, choose: Callable[[PoolLedger], IdArray], most: int) -> int:
        """Start on about `most` of each pool's chosen slots, and return how many that was."""
        batch = {}
        for pool in self.pools:
            with pool.pool.locked():
                if taken := pool.take(choose(pool), most):
                    batch[pool] = taken
        if batch:
            self._call_workers(batch, self._waits)
        return sum(map(len, batch.values()))

    def _call_workers(self, batch: dict[PoolLedger, list[int]], wait: bool) -> None:
        index_of, executor = self._plan.members.index, self._engine.model_executor
        by_member = {index_of(pool.connector): slots for pool, slots in batch.items()}
        try:
            workers = call_workers(executor, worker_calls.zero_host_slots, by_member, wait)
        except BaseException:
            # Nothing tells whether these slots are being zeroed, so they stay out of the pool.
            for pool in batch:
                pool.can_be_zeroed = False
            raise
        if batch:
            self.zeroing.append(batch)
            self._num_batches += 1
        self._next_poll = monotonic() + _SECONDS_BETWEEN_POLLS
        for pool in self.pools:
            if any(index_of(pool.connector) in one.out_of_reach for one in workers):
                pool.can_be_zeroed = False
        while len(self.zeroing) > max(one.batches_left for one in workers):
            for pool, slots in self.zeroing.popleft().items():
                pool.give_back(slots)


def _not_reached(pool: PoolLedger, are_files_gone: bool) -> Iterator[str]:
    connector = f"the KV connector {type(pool.connector).__name__}"
    if pool.has_missed_an_owner:
        yield f"the copies that {connector} has made for an unknown request"
    if not pool.can_be_zeroed:
        yield f"the bytes in the pool of {connector}, which can no longer be loaded"
    if pool.may_keep_bytes_in_gaps:
        yield f"the unfilled parts of other tenants' copies in {connector}"
    if not are_files_gone:
        yield f"the files of {connector} that kvscrub has no record of, or could not delete"
    for tier in pool.other_tiers:
        yield f"the {tier} tier of {connector}"


def _not_reached_in_server(member: KVConnector, deletion: Deletion) -> Iterator[str]:
    server = f"the server of the KV connector {type(member).__name__}"
    if deletion.left:
        cause = "did not answer" if deletion.error else "has locked them, or failed to delete them"
        yield f"up to {len(deletion.left)} chunks in {server}, which {cause}; forget again"
    yield f"the objects in {server} that this engine has no record of"
    yield f"the freed bytes in the memory of {server}, which can no longer be loaded"
    # A tier that cannot delete, or has failed to, answers as one that has deleted.
    for tier in sorted(deletion.tiers):
        yield f"the {tier} tier of {server}, which does not confirm a deletion"
