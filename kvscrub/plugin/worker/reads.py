"""A worker's half of checksums: it reads the blocks that it is asked for, and keeps no sum."""

import time
from collections.abc import Mapping
from functools import partial

import numpy as np

from kvscrub.adapters.block_ids import IdArray
from kvscrub.adapters.errors import ReadInterruptedError
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.worker import answer_later
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.checksums import Coverage, GroupCoverage, Readings
from kvscrub.plugin.worker.cache import is_cache_available, synchronized
from kvscrub.plugin.worker.cache_reader import CacheReader
from kvscrub.plugin.worker.self_test import find_wrong_read, reason_or_error_of
from kvscrub.plugin.worker.state import STATE
from kvscrub.plugin.worker.zeroer import follow_new_tensors

# A read that takes this long hides the fixed cost of a call.
_LONG_READ_SECONDS = 0.001


def prepare_reads(wrapper: WorkerWrapperBase) -> Coverage:
    state, rank = STATE.get(wrapper), wrapper.worker.rank
    if not state.planned_blocks:
        return Coverage(rank, {}, True, "0 of 0 layers", state.cannot_rewind_because)
    groups: dict[int, GroupCoverage] = {}
    fault = state.cannot_rewind_because or reason_or_error_of(
        partial(_test_and_measure, wrapper, groups)
    )
    if fault or state.reader is None:
        state.reader, state.cannot_read_because = None, fault
        return Coverage(rank, {}, False, "no layers", fault)
    return Coverage(rank, groups, state.reader.is_quick, state.reader.checksum_coverage)


def read_blocks(
    wrapper: WorkerWrapperBase, blocks_by_group: Mapping[int, IdArray], is_queued: bool
) -> Readings | None:
    state = STATE.get(wrapper)
    if not state.planned_blocks:
        count = sum(map(len, blocks_by_group.values()))
        return Readings(np.zeros(count, np.int64), np.zeros(count, np.bool_), 0, 0)
    if (reader := _present_reader(wrapper)) is None:
        return None
    try:
        wait = reader.start(blocks_by_group)
    except ReadInterruptedError as error:
        logger.info("kvscrub takes its checksums anew, because %s.", error)
        state.reader = None
        state.num_losses += 1
        state.num_layouts += 1
        return None
    losses_and_layouts = state.num_losses, state.num_layouts

    def answer() -> Readings:
        return Readings(*wait(), *losses_and_layouts)

    return answer_later(answer) if is_queued else answer()


def _present_reader(wrapper: WorkerWrapperBase) -> CacheReader | None:
    """Return a reader of the cache's present tensors, or None if they cannot be read now."""
    state, runner = STATE.get(wrapper), wrapper.worker.model_runner
    # A block that a step did not clear has old bytes, which can look like NaN.
    if state.step_limit or state.cannot_read_because or not is_cache_available(wrapper):
        return None
    if state.bindings and not state.bindings.look_unchanged():
        follow_new_tensors(state, runner)
    if state.limits or state.zeroer is None:
        return None
    if state.reader is not None and state.reader.has_cache_moved():
        state.reader = None
        state.num_losses += 1
    if state.reader is None:
        state.reader = CacheReader(runner, state.zeroer)
        geometry = state.reader.geometry()
        state.num_layouts += state.read_geometry not in (None, geometry)
        state.read_geometry = geometry
    return state.reader


def _test_and_measure(wrapper: WorkerWrapperBase, groups: dict[int, GroupCoverage]) -> str | None:
    """Fill in `groups`, or return why blocks cannot be read."""
    if (reader := _present_reader(wrapper)) is None:
        return "the cache cannot be read"
    num_blocks = STATE.get(wrapper).num_blocks
    with synchronized(wrapper):
        # One group at a time, because groups overlay each other.
        for group, views in reader.views.items():
            if fault := find_wrong_read(wrapper.worker.model_runner, reader, group, num_blocks):
                return f"the read of blocks failed its self-test: {fault}"
            groups[group] = GroupCoverage(
                has_checksums=any(read.is_summed for read in views),
                is_searched=any(read.searched_as for read in views),
                seconds_per_block=_seconds_per_block(reader, group, num_blocks),
            )
    return None


def _seconds_per_block(reader: CacheReader, group: int, num_blocks: int) -> float:
    """Time ever longer reads, so that a slow back end reads little."""

    def seconds_for(count: int) -> float:
        start = time.perf_counter()
        reader.start({group: np.arange(count)})()
        return time.perf_counter() - start

    count = 1
    # The quicker of two, because a read may have to allocate memory, or wait for a core.
    while (seconds := min(seconds_for(count), seconds_for(count))) < _LONG_READ_SECONDS:
        if count == num_blocks:
            break
        count = min(8 * count, num_blocks)
    return seconds / count
