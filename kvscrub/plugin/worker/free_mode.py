"""A worker's half of free mode, for freed blocks that no step will carry."""

from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.worker.cache_access import check_can_clear, require_zeroer, synchronized


def clear_freed(wrapper: WorkerWrapperBase, block_ids: StepIds) -> bool:
    """Zero the blocks. Returns False, and touches nothing, if the cache cannot be cleared now."""
    if check_can_clear(wrapper):
        return False
    if zeroer := require_zeroer(wrapper):
        with synchronized(wrapper):
            zeroer.zero_block_ids(block_ids)
    return True
