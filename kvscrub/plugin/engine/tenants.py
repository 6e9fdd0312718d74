"""Records which tenant's request last received each block.

vLLM keeps no way back from a block to a `cache_salt`. A prefix hit needs the same salt, so a block
has only that tenant's data until the pool hands it out again.
"""

from array import array

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.plugin.compat.protocols import KVCacheBlock, Request, Scheduler
from kvscrub.plugin.compat.salts import client_salt
from kvscrub.plugin.messages.forget import NO_TENANT, Tenant, tenant_of
from kvscrub.plugin.patching import Attachment, call_after, call_before

DISABLED = "kvscrub is disabled for this engine, so it does not know whose data a block has"

_TENANT: Attachment[Tenant] = Attachment("tenant")


def tenant_of_request(request: Request) -> Tenant:
    return _TENANT.get_or(request, NO_TENANT)


class BlockTenants:
    """Takes 9 bytes for each block of the pool, and nothing for each salt."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._manager = scheduler.kv_cache_manager
        num_blocks = self._manager.block_pool.num_gpu_blocks
        # A step stores single items, which is several times quicker in these than in NumPy's.
        self._tenants = array("Q", [NO_TENANT]) * num_blocks
        self._is_cleared = bytearray(num_blocks)
        self._requests, self._config = scheduler.requests, scheduler.vllm_config
        self._allocating_for = ""
        self.has_seen_salt = False
        # Before, because a scheduler can rewrite the salt when it adds the request.
        call_before(scheduler, "add_request", self._note_request)

    def blocks_of(self, tenant: Tenant) -> IdArray:
        """Return the blocks that the tenant was the last to receive, cleared since or not."""
        return np.flatnonzero(np.frombuffer(self._tenants, np.uint64) == np.uint64(tenant))

    def with_data_of(self, tenant: Tenant, block_ids: IdArray) -> IdArray:
        """Return those of the blocks that are still the tenant's, and that were not cleared."""
        is_tenants = np.frombuffer(self._tenants, np.uint64)[block_ids] == np.uint64(tenant)
        is_cleared = np.frombuffer(self._is_cleared, np.bool_)[block_ids]
        return block_ids.compress(is_tenants & ~is_cleared)

    def note_cleared(self, block_ids: list[int] | slice) -> None:
        np.frombuffer(self._is_cleared, np.bool_)[block_ids] = True

    def _note_request(self, request: Request) -> None:
        if salt := client_salt(request, self._config):
            _TENANT.set(request, tenant_of(salt))
            if not self.has_seen_salt:
                self.has_seen_salt = True
                self._watch_allocations()

    def _watch_allocations(self) -> None:
        """This starts with the first salt, because it adds a call for each request in each step."""
        allocate_slots = self._manager.allocate_slots

        def allocate_for(request: Request, *args: object, **kwargs: object) -> object:
            self._allocating_for = request.request_id
            return allocate_slots(request, *args, **kwargs)

        vars(self._manager)["allocate_slots"] = allocate_for
        call_after(self._manager.block_pool, "get_new_blocks", self._note_new_blocks)

    def _note_new_blocks(self, blocks: list[KVCacheBlock]) -> None:
        request = self._requests.get(self._allocating_for)
        tenant = tenant_of_request(request) if request else NO_TENANT
        for block in blocks:
            self._tenants[block.block_id] = tenant
            self._is_cleared[block.block_id] = False


TENANTS: Attachment[BlockTenants] = Attachment("block_tenants")
"""Kept on the engine core. It is not set if kvscrub is off or disabled."""
