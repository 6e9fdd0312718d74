"""All that kvscrub knows of each block of the pool, and whether a block may be cleared now.

A block is cleared at one of two moments. A new block is cleared by the step that receives it, so
the ledger collects the blocks that the pool hands out. A free block is cleared early if free mode
is on, or if a client has asked to `erase` it. Such a block passes through two sets:

    released, evicted  ->  due  ->  flushed  ->  on a step's list, or in a call to the workers
    or erased

A block is `flushed` once no store can be reading it. With a KV connector, that can take a step
that tells the connector to end its stores. Whether a block may be cleared is decided when it
leaves a set, and not when it enters one, because in between it can be hit or handed out again.
"""

from array import array
from collections.abc import Container, Iterable, Sequence
from enum import Enum, auto
from math import inf
from time import monotonic
from typing import get_args

import numpy as np
import numpy.typing as npt

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.step_ids import Cause, StepIds
from kvscrub.plugin.compat.protocols import KVCacheBlock, Request, Scheduler
from kvscrub.plugin.compat.salts import client_salt
from kvscrub.plugin.messages.forget import NO_TENANT, Tenant, tenant_of
from kvscrub.plugin.patching import Attachment

DISABLED = "kvscrub is disabled for this engine, so it does not know whose data a block has"

_TENANT: Attachment[Tenant] = Attachment("tenant")
_CAUSES: Sequence[Cause] = ("free", *get_args(Cause))
"""By a block's entry in the array of causes. It is 0 unless the block was erased."""
_LEASE_EXPIRED, _FORGOTTEN = 1, 2


class Obstacle(Enum):
    """Why a block may not be cleared now."""

    HELD = auto()
    """A request or a KV transfer has a reference to it, or it is the null block."""
    EXPIRED_LEASE = auto()
    """A late peer may still read it, and would get zeros with no error."""
    CACHED = auto()
    """It has a prefix hash, so a request can hit it."""
    PENDING_STORE = auto()
    """The flush that must precede a clear would make the connector drop its store of the block."""


def tenant_of_request(request: Request) -> Tenant:
    return _TENANT.get_or(request, NO_TENANT)


class Ledger:
    """Takes 18 bytes for each block of the pool, and nothing for each salt."""

    def __init__(self, scheduler: Scheduler, is_free_mode: bool, can_clear_early: bool) -> None:
        """Without `can_clear_early`, a connector may be using any free block, so none is due."""
        self.pool = scheduler.kv_cache_manager.block_pool
        self._config = scheduler.vllm_config
        self.can_clear_early = can_clear_early
        self._is_free_mode = is_free_mode and can_clear_early
        self.is_kept = False
        """While kvscrub is disabled, the ledger is told of nothing and stays empty."""
        self.has_seen_salt = False
        self.has_missed_an_owner = False
        self.needs_owners = False
        """Whether to find the request that receives each block."""

        self.new_blocks: dict[int, Request | None] = {}
        """The blocks that were handed out for the step being scheduled, and their owners."""
        self.due: set[int] = set()
        self.flushed: set[int] = set()

        # A step stores single items, which is several times quicker in these than in NumPy's.
        num_blocks = self.pool.num_gpu_blocks
        self._tenants = array("Q", [NO_TENANT]) * num_blocks
        """vLLM keeps no way back from a block to a `cache_salt`. A prefix hit needs the same salt,
        so a block has only its last owner's data until the pool hands it out again."""
        self._released_at = array("d", [inf]) * num_blocks
        """Since when the prefix cache alone has kept the block. It is infinite for any other."""
        self._causes = bytearray(num_blocks)
        self._marks = bytearray(num_blocks)

    # Whether and when a block is cleared.

    def why_not_clear(self, block_id: int, in_stores: Container[int] = ()) -> Obstacle | None:
        """`in_stores` has the blocks whose stores a flush would drop."""
        block = self.pool.blocks[block_id]
        if block.ref_cnt or block.is_null:
            return Obstacle.HELD
        if self._marks[block_id] == _LEASE_EXPIRED:
            return Obstacle.EXPIRED_LEASE
        if block.block_hash is not None:
            return Obstacle.CACHED
        # An erased block must go now, even at the cost of its store.
        if block_id in in_stores and not self._causes[block_id]:
            return Obstacle.PENDING_STORE
        return None

    def erase(self, block_ids: set[int], cause: Cause) -> None:
        """Evict the blocks now, and have each one cleared as soon as that is safe."""
        causes, code = self._causes, _CAUSES.index(cause, 1)
        for block_id in block_ids:
            causes[block_id] = code
        self.mark_due(block_ids)
        self.pool.evict_blocks(block_ids)

    def mark_due(self, block_ids: Iterable[int]) -> None:
        """In free mode all of these blocks become due, and otherwise those that were erased."""
        if self._is_free_mode:
            self.due.update(block_ids)
        elif self.can_clear_early:
            self.due.update(filter(self._causes.__getitem__, block_ids))

    def take_due(self, in_stores: Container[int]) -> set[int]:
        """Return the due blocks that may be cleared. The caller must flush their stores.

        They count as `flushed` from now on. The others become due again when their obstacle goes,
        except that nothing announces the end of a store, so such a block stays due.
        """
        due, self.due = self.due, set()
        self.flushed -= due
        clearable = set()
        for block_id in due:
            if (obstacle := self.why_not_clear(block_id, in_stores)) is None:
                clearable.add(block_id)
            elif obstacle is Obstacle.PENDING_STORE:
                self.due.add(block_id)
        self.flushed |= clearable
        return clearable

    def append_flushed_to(self, listed: StepIds) -> StepIds:
        """Append to `listed` the flushed blocks that may still be cleared, each with its cause.

        The caller empties `flushed` once the list is on its way.
        """
        by_cause: dict[Cause, list[int]] = {}
        # A block that is due again has had another owner since its flush.
        for block_id in sorted(self.flushed.difference(self.due, listed)):
            code = self._causes[block_id]
            if (code or self._is_free_mode) and self.why_not_clear(block_id) is None:
                by_cause.setdefault(_CAUSES[code], []).append(block_id)
                listed.append(block_id)
        listed.freed = by_cause
        return listed

    # Tenants and ages.

    def blocks_of(self, tenant: Tenant) -> IdArray:
        """Return the blocks that the tenant was the last to receive, forgotten since or not."""
        return np.flatnonzero(np.frombuffer(self._tenants, np.uint64) == np.uint64(tenant))

    def with_data_of(self, tenant: Tenant, block_ids: IdArray) -> IdArray:
        """Return those of the blocks that are still the tenant's, and were not forgotten."""
        is_tenants = np.frombuffer(self._tenants, np.uint64)[block_ids] == np.uint64(tenant)
        is_forgotten = np.frombuffer(self._marks, np.uint8)[block_ids] == _FORGOTTEN
        return block_ids.compress(is_tenants & ~is_forgotten)

    def tenants_and_ages(self, block_ids: list[int]) -> tuple[list[int], list[float]]:
        """Return each block's tenant, and since when the prefix cache alone has kept it, or inf."""
        return [self._tenants[i] for i in block_ids], [self._released_at[i] for i in block_ids]

    def cached_since_before(self, time: float) -> IdArray:
        return np.flatnonzero(np.frombuffer(self._released_at) <= time)

    def are_only_cached(self, block_ids: IdArray) -> npt.NDArray[np.bool_]:
        return np.frombuffer(self._released_at)[block_ids] < inf

    def count_and_oldest(self, among: IdArray | slice = slice(None)) -> tuple[int, float | None]:
        """Return how many blocks the prefix cache alone keeps, and the oldest's age in seconds."""
        times = np.frombuffer(self._released_at)[among]
        count = int(np.count_nonzero(times < inf))
        return count, monotonic() - float(times.min()) if count else None

    # What happens to requests and blocks.

    def note_request(self, request: Request) -> None:
        """Call this before the scheduler has the request, because it can rewrite the salt."""
        if salt := client_salt(request, self._config):
            _TENANT.set(request, tenant_of(salt))
            self.has_seen_salt = self.needs_owners = True

    def note_allocated(self, blocks: list[KVCacheBlock], owner: Request | None) -> None:
        new_blocks, times = self.new_blocks, self._released_at
        causes, marks = self._causes, self._marks
        for block in blocks:
            block_id = block.block_id
            new_blocks[block_id] = owner
            times[block_id] = inf
            causes[block_id] = marks[block_id] = 0
        if self.has_seen_salt:
            self.has_missed_an_owner |= owner is None
            tenants, tenant = self._tenants, tenant_of_request(owner) if owner else NO_TENANT
            for block in blocks:
                tenants[block.block_id] = tenant

    def note_hit(self, blocks_by_group: Sequence[Sequence[KVCacheBlock]]) -> None:
        """A request does not take the blocks that lie before its window, so they keep their age."""
        times = self._released_at
        for blocks in blocks_by_group:
            for block in blocks:
                if block.ref_cnt:
                    times[block.block_id] = inf

    def note_freed(self, blocks: list[KVCacheBlock]) -> None:
        """The blocks have lost a reference. One that a connector's store held keeps its age."""
        if not (free := [block for block in blocks if not block.ref_cnt]):
            return
        times, now = self._released_at, monotonic()
        for block in free:
            if block.block_hash is not None and times[block.block_id] == inf:
                times[block.block_id] = now
        self.mark_due([block.block_id for block in free])

    def note_evicted(self, block_ids: set[int]) -> None:
        times = self._released_at
        for block_id in block_ids:
            times[block_id] = inf
        self.mark_due(block_ids)

    def note_all_evicted(self) -> None:
        times = np.frombuffer(self._released_at)
        self.mark_due(np.flatnonzero(times < inf).tolist())
        times.fill(inf)

    def note_expired_lease(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            self._marks[block_id] = _LEASE_EXPIRED

    def note_forgotten(self, block_ids: list[int] | None = None) -> None:
        """A forget has zeroed these blocks, or with None, a reset has zeroed all."""
        selected = slice(None) if block_ids is None else block_ids
        np.frombuffer(self._marks, np.uint8)[selected] = _FORGOTTEN
        for waiting in (self.due, self.flushed):
            waiting.difference_update(waiting.copy() if block_ids is None else block_ids)
