# mypy: disable-error-code="empty-body"
"""The calls that an engine core makes to its workers."""

from collections.abc import Mapping

from kvscrub.adapters.block_ids import IdArray
from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.protocols import LoRARequest
from kvscrub.plugin.messages.audit import CacheScan
from kvscrub.plugin.messages.checksums import Coverage, Readings
from kvscrub.plugin.messages.connector import ConnectorStatus
from kvscrub.plugin.messages.nan import NanScan, Outcome
from kvscrub.plugin.messages.offload import ZeroingProgress
from kvscrub.plugin.messages.rpc import WorkerCall
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.messages.weights import OnWrite, WeightsDigest
from kvscrub.plugin.settings import Settings


@WorkerCall
def configure(settings: Settings, kvscrub_version: str, /) -> None:
    """Give the worker the engine's settings. Raises if the two have different versions."""


@WorkerCall
def vendor(device_type: str, /) -> str | None:
    """Return the name of the vendor that the worker gives such devices to, or None."""


@WorkerCall
def enable(num_blocks: int, connector_status: ConnectorStatus | None, /) -> None:
    """Replace the runner's zeroer with kvscrub's. `num_blocks` is the pool's final size."""


@WorkerCall
def self_test() -> str | None:
    """Clear a few blocks as a step would, restore them, and return what was wrong, or None."""


@WorkerCall
def check_can_handle_nans() -> str | None:
    """Test the search for NaN on the cache. Return why the worker cannot handle a NaN, or None."""


@WorkerCall
def stop_handling_nans(reason: str, /) -> None:
    """Turn the checks for NaN off before the first step, and give this reason in the status."""


@WorkerCall
def disable(limits: list[str], num_blocks: int, allows_reset: bool, /) -> None:
    """Leave the runner as it is, because of `limits` or because the model has no cache."""


@WorkerCall
def needs_groups() -> bool:
    """Return whether the worker must be told which cache group received each new block."""


@WorkerCall
def accept_freed_entries(groups: list[int], /) -> list[int]:
    """Of these groups with windows, return those whose freed blocks the worker must be told of."""


@WorkerCall
def watch_weights(on_write: OnWrite | str, /) -> None:
    """Prepare the next two calls. A worker in the engine's process is given a function to call
    after a write, and any other the path of a `WriteFlag`."""


@WorkerCall
def digest_weights() -> WeightsDigest | None:
    """Return a digest of this rank's weights, or None while they are asleep or partly updated."""


@WorkerCall
def digest_adapter(adapter: LoRARequest, /) -> str | None:
    """Return a digest of what a request for this adapter will run with, or None if that is open."""


@WorkerCall
def status() -> WorkerStatus:
    """Return the worker's status."""


@WorkerCall
def is_cache_available() -> bool:
    """Return whether the cache has memory behind it: it is neither asleep nor lent out."""


@WorkerCall
def has_newly_woken() -> bool:
    """Return whether the cache has woken from sleep since the last such call."""


@WorkerCall
def check_can_clear() -> str | None:
    """Return why `clear_all`, `forget` or `scan` would raise now, or None.

    Ask this first: a call that raises can leave an executor's workers out of step.
    """


@WorkerCall
def clear_all() -> None:
    """Zero the whole cache, and wait for the device."""


@WorkerCall
def clear_freed(block_ids: StepIds, /) -> bool:
    """Zero these blocks, and wait for the device. Returns False if the cache is unavailable."""


@WorkerCall
def forget(block_ids: list[int], /) -> int:
    """Zero these blocks and the null block, and wait for the device. Returns the former's bytes."""


@WorkerCall
def drop_tenant_data(unfinished: list[str], width: int, encoder_keys: list[str], /) -> bool:
    """Drop these encoder outputs, and zero the token ids of all but the unfinished requests.

    No other request has had more than `width` tokens. Returns False for an unknown runner.
    """


@WorkerCall
def zero_host_slots(slots_by_member: Mapping[int, list[int]], wait: bool, /) -> ZeroingProgress:
    """Queue a batch of slots in the connectors' pools to be zeroed. With none, only report."""


@WorkerCall
def start_zeroing_gaps(member: int, /) -> bool:
    """Have this `OffloadingConnector`'s stores zero the rest of their slots. Say if they can."""


@WorkerCall
def empty_lmcache(member: int, /) -> bool:
    """Empty the LMCache inside this worker, and return whether it has nothing left."""


@WorkerCall
def expire_lmcache(member: int, seconds: float, /) -> None:
    """From now on, delete each of that LMCache's chunks this long after it was stored."""


@WorkerCall
def id_in_lmcache(member: int, /) -> int:
    """Return the id with which this worker has registered with LMCache's server."""


@WorkerCall
def scan(free: IdArray, live_by_group: Mapping[int, IdArray], /) -> CacheScan:
    """Find data in the free blocks, and NaN or infinity in each group's sorted live blocks."""


@WorkerCall
def find_nans(blocks_by_group: Mapping[int, list[int]], /) -> NanScan:
    """Find NaN or infinity in each group's sorted blocks, and zero the null block."""


@WorkerCall
def prepare_reads() -> Coverage:
    """Prepare `read_blocks`, test it on the cache, and measure its speed."""


@WorkerCall
def read_blocks(blocks_by_group: Mapping[int, IdArray], is_queued: bool, /) -> Readings | None:
    """Take each block's checksum, and search it for NaN. Returns None if that is impossible now.

    `is_queued` says that the call has `non_block`, so the worker need not wait for the device.
    """


@WorkerCall
def undo_steps(steps_by_request: Mapping[str, int], /) -> None:
    """Tell the runner how many of each preempted request's last outputs were dropped."""


@WorkerCall
def count_nan_requests(outcomes: list[Outcome], /) -> None:
    """Add these outcomes to the counts in the worker's status."""
