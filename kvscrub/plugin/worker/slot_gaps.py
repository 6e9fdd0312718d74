"""Zeroes the part of a slot in host memory that its new copy does not fill.

That part would keep the bytes of the slot's earlier tenant, and the file tier would write them into
the new tenant's file. It shares no byte with the copy, so a thread zeroes it while the device
copies. The worker reports the store as finished when both have ended.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.slot_layout import Gap, SlotLayout


class GapZeroer:
    def __init__(self, layout: SlotLayout) -> None:
        self.layout = layout
        # A forget's thread can be busy for seconds, which no store should wait for.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kvscrub_zero_gaps")
        self._unfinished: dict[int, Future[None] | None] = {}
        """The zeroing of each store that is still to be reported, by its job's id."""
        self._last_jobs = np.full(layout.num_slots, -1)

    def submit(self, submit: Callable[..., bool], job_id: int, *specs: object) -> bool:
        layout = self.layout
        if (store := layout.store_in(specs)) is None:
            return submit(job_id, *specs)
        # vLLM's reset frees the slots of stores that are still running. Such a store could write
        # into this one's gaps, and its zeroing could erase this one's copy.
        if earlier := self._unfinished.keys() & self._last_jobs[store.slots].tolist():
            require(layout.copier, "wait")(earlier)  # This passes through `wait` below.
        if not submit(job_id, *specs):
            return False
        gaps = list(layout.gaps_of(store))
        self._last_jobs[store.slots] = job_id
        zeroing = self._thread.submit(_zero, gaps) if gaps else None
        self._unfinished[job_id] = zeroing
        if zeroing and layout.is_canonical:
            # After a reset another rank could write these bytes, and it cannot see this thread.
            zeroing.result()
        return True

    def wait(self, wait: Callable[[set[int]], None], job_ids: set[int]) -> None:
        """vLLM takes a store that it has waited for as one that writes to its slots no more."""
        wait(job_ids)
        for job_id in job_ids:
            self._finish(job_id)

    def get_finished(self, get_finished: Callable[[], Sequence[object]]) -> Sequence[object]:
        results = get_finished()
        for result in results:
            self._finish(require(result, "job_id"))
        return results

    def close(self) -> None:
        """Wait for the thread, because vLLM's shutdown unmaps the pool."""
        self._thread.shutdown()

    def _finish(self, job_id: int) -> None:
        if zeroing := self._unfinished.pop(job_id, None):
            zeroing.result()


def _zero(gaps: list[Gap]) -> None:
    for rows, slots in gaps:
        rows[slots] = 0
