"""The ledger of one connector's pool in host memory: whose copy each slot has, and how old it is.

It goes by slot and not by key, because the bytes outlast their entry after vLLM's own reset, or
after a store that has failed.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from math import inf
from time import monotonic

import numpy as np
import numpy.typing as npt

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.connector_internals import offloaded_requests
from kvscrub.plugin.compat.connector_pools import (
    HostPool,
    OffloadingPool,
    SimplePool,
    folder_of,
    secondary_tiers,
)
from kvscrub.plugin.compat.protocols import KVConnector, SchedulerOutput
from kvscrub.plugin.engine.ledger import Ledger, tenant_of_request
from kvscrub.plugin.engine.offload.files import FileTier
from kvscrub.plugin.messages.forget import NO_TENANT, Tenant
from kvscrub.plugin.patching import Attachment, Patch
from kvscrub.plugin.workarounds import file_tier

LAST_USE: Attachment[float] = Attachment("last_use")
"""Kept on a request that has ended. An idle engine can start its last stores much later."""
_ANY_TENANT = np.uint64(2**64 - 1)
"""For a slot whose write has failed, which can have the bytes of several. Every forget takes it."""


class PoolLedger:
    """Takes 24 bytes for each slot. A subclass learns of its connector's stores."""

    def __init__(self, connector: KVConnector, pool: HostPool) -> None:
        self.connector, self.pool = connector, pool
        self.file_tiers: list[FileTier] = []
        self.other_tiers: list[str] = []
        """The types of the connector's tiers that kvscrub cannot delete from."""
        self.has_missed_an_owner = False
        self.can_be_zeroed = True
        self.may_keep_bytes_in_gaps = False
        """Whether a store can leave an earlier copy's bytes in the part that it does not fill."""
        self._taken: set[int] = set()
        """The slots that are out of the pool until the workers have zeroed them."""
        self._tenants = np.zeros(pool.num_slots, np.uint64)
        self._earlier_tenants = np.zeros(pool.num_slots, np.uint64)
        """A slot has its earlier tenant's bytes until the store that received it has ended."""
        self._used_at = np.full(pool.num_slots, inf)
        """It is infinite for a slot that is zero, or that is being zeroed."""

    def patches(self) -> Iterator[Patch]:
        raise NotImplementedError

    def is_in_transfer(self, key: bytes) -> bool:
        """Only a pool with file tiers is asked."""
        raise NotImplementedError

    def slots_of(self, tenant: Tenant) -> IdArray:
        return _slots_of(tenant, self._tenants)

    def count_being_overwritten(self, tenant: Tenant) -> int:
        slots = _slots_of(tenant, self._earlier_tenants)
        return len(self.pool.being_written(slots.tolist()))

    def used_before(self, time: float) -> IdArray:
        return np.flatnonzero(self._used_at <= time)

    def oldest_use(self) -> float:
        of_files = (tier.ages.oldest_use() for tier in self.file_tiers)
        return min([self._used_at.min(initial=inf), *of_files])

    def take(self, slots: IdArray, most: int) -> list[int]:
        """Take about `most` of the slots that no transfer uses. The caller has them zeroed."""
        taken: list[int] = []
        for start in range(0, len(slots), most):
            if len(taken) < most:
                taken += self.pool.take(slots[start : start + most].tolist())
        self._taken.update(taken)
        self._tenants[taken] = NO_TENANT
        self._used_at[taken] = inf
        return taken

    def give_back(self, slots: list[int]) -> None:
        self._taken.difference_update(slots)
        with self.pool.locked():
            self.pool.give_back(slots)

    def note_used(self, keys: Sequence[bytes], now: float) -> None:
        self._used_at[self.pool.slots_with(keys)] = now
        for tier in self.file_tiers:
            tier.ages.note_used(keys, now)

    def _note_stores(
        self, slots: list[int], tenants: Tenant | Sequence[int], used_at: float | Sequence[float]
    ) -> None:
        self._earlier_tenants[slots] = self._tenants[slots]
        self._tenants[slots], self._used_at[slots] = tenants, used_at

    def _reset_around_taken_slots(self, reset: Callable[[], object]) -> object:
        """vLLM's reset frees every slot, but one that is being zeroed must receive no store."""
        self.pool.give_back(self._taken)
        try:
            return reset()
        finally:
            self.pool.take(self._taken)


class OffloadingLedger(PoolLedger):
    def __init__(self, connector: KVConnector, ledger: Ledger, has_retention: bool) -> None:
        self._pool = OffloadingPool(connector)
        super().__init__(connector, self._pool)
        self._ledger, self._has_retention = ledger, has_retention
        self._vllms_file_tiers = []
        for tier in secondary_tiers(connector):
            if (folder := folder_of(tier)) is None:
                self.other_tiers.append(require(tier, "tier_type"))
                continue
            self._vllms_file_tiers.append(tier)
            self.file_tiers.append(FileTier(folder, require(tier, "file_mapper.get_file_name")))

    def patches(self) -> Iterator[Patch]:
        manager = self._pool.manager
        for method in self._pool.allocating_methods:
            yield Patch(manager, method, self._allocate)
        yield Patch(manager, self._pool.freeing_method, self._free)
        if connector_probes.DEFER_RELEASE.exists_on(manager):
            yield Patch(manager, connector_probes.DEFER_RELEASE.name, self._free_later)
        yield Patch(manager, "reset_cache", self._reset_around_taken_slots)
        for tier, files in zip(self._vllms_file_tiers, self.file_tiers, strict=True):
            yield Patch(tier, "submit_store", partial(self._write_files, files))
            yield Patch(tier, "shutdown", partial(_close_then_shut_down, files))
        yield from file_tier.patches_for(self.connector)

    def is_in_transfer(self, key: bytes) -> bool:
        return self._pool.is_in_transfer(key)

    def _allocate(
        self,
        original: Callable[..., object],
        keys: Collection[bytes],
        req_context: object,
        **kwargs: object,
    ) -> object:
        """From 0.36, a file tier's thread calls this too. It holds the manager's lock."""
        answer = original(keys, req_context, **kwargs)
        if answer is None:
            return None
        new_keys, slots = self._pool.note_allocated(answer)
        if slots:
            tenant, used_at = NO_TENANT, monotonic()
            if state := offloaded_requests(self.connector).get(require(req_context, "req_id")):
                tenant, used_at = tenant_of_request(state.req), LAST_USE.get_or(state.req, used_at)
            else:
                self.has_missed_an_owner = True
            self._note_stores(slots, tenant, used_at)
            for tier in self.file_tiers if self._has_retention else ():
                tier.ages.start(new_keys, used_at)
        return answer

    def _free(self, original: Callable[..., None], *arguments: object) -> None:
        """A store or a file's read that has failed leaves the earlier copy's bytes in its slot."""
        if (slot := self._pool.unwritten_slot(arguments)) is not None:
            self._note_failed_write(slot)
        original(*arguments)

    def _free_later(self, original: Callable[[object], list[int]], keys: object) -> list[int]:
        """A peer's write that has timed out can still land, so vLLM keeps its slots for a while."""
        for slot in (slots := original(keys)):
            self._note_failed_write(slot)
        return slots

    def _note_failed_write(self, slot: int) -> None:
        if self._earlier_tenants[slot] not in (NO_TENANT, self._tenants[slot]):
            self._tenants[slot] = _ANY_TENANT
        # The earlier bytes are older than the write, and no request can load them.
        self._used_at[slot] = -inf

    def _write_files(self, files: FileTier, submit: Callable[[object], None], job: object) -> None:
        """A job has the keys of one request, and each of them is in the pool."""
        keys = list(require(job, "keys"))
        if self.has_missed_an_owner or not self._ledger.is_kept:
            files.note_unknown_tenant()
        for slot in self.pool.slots_with(keys[:1]):
            if tenant := Tenant(int(self._tenants[slot])):
                files.note_written(tenant, keys)
        submit(job)


class SimpleLedger(PoolLedger):
    def __init__(self, connector: KVConnector, ledger: Ledger) -> None:
        self._pool = SimplePool(connector)
        super().__init__(connector, self._pool)
        self._ledger = ledger

    def patches(self) -> Iterator[Patch]:
        manager = self._pool.manager
        yield Patch(manager, "build_connector_meta", self._build_metadata)
        if connector_probes.SIMPLE_RESET.exists_on(manager):
            yield Patch(manager, connector_probes.SIMPLE_RESET.name, self._reset_around_taken_slots)

    def _build_metadata(
        self, original: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput
    ) -> object:
        """With `lazy_offload`, a block is stored long after its request, so ask the ledger."""
        metadata = original(scheduler_output)
        if slots := require(metadata, "store_cpu_blocks"):
            tenants, released_at = self._ledger.tenants_and_ages(
                require(metadata, "store_gpu_blocks")
            )
            now = monotonic()
            self._note_stores(slots, tenants, [min(time, now) for time in released_at])
        return metadata


def _slots_of(tenant: Tenant, tenants: npt.NDArray[np.uint64]) -> IdArray:
    return np.flatnonzero((tenants == np.uint64(tenant)) | (tenants == _ANY_TENANT))


def _close_then_shut_down(files: FileTier, shut_down: Callable[[], None]) -> None:
    files.close()
    shut_down()
