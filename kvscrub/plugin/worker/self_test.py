"""Proves at start-up, on the real cache and device, that a clear and a read of blocks work.

It reads and writes with plain tensor operations, and none of a back end's code.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from kvscrub.adapters.non_finite import NON_FINITE_BITS
from kvscrub.adapters.selection import backend_for
from kvscrub.adapters.views import ResolvedView, resolve_views
from kvscrub.integration.attributes import MissingHookError
from kvscrub.integration.protocols import ModelRunner
from kvscrub.integration.runner import GroupViews, RunnerAdapter
from kvscrub.integration.step_ids import StepIds
from kvscrub.integration.zeroer import Counts, RunnerZeroer
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.runner import adapter_for, zero_as_in_step
from kvscrub.plugin.compat.worker import allow_late_compilation
from kvscrub.plugin.log import logger
from kvscrub.plugin.patching import replaced
from kvscrub.plugin.worker.cache import synchronized
from kvscrub.plugin.worker.cache_reader import CacheReader
from kvscrub.plugin.worker.state import STATE

# They are adjacent, because each read or write of a 310P's cache converts the whole tensor.
_TESTED_BLOCKS = 4
# As every byte of a value, this is finite and not zero in every dtype.
_PATTERN = 0x3C


def self_test(wrapper: WorkerWrapperBase) -> str | None:
    """Return what the installed zeroer does wrong, or None. Its clears are not counted.

    A zeroer that has another way to write is tested once more with that, and keeps it.
    """
    state = STATE.get(wrapper)
    zeroer = state.zeroer
    if zeroer is None or not state.planned_blocks:
        return None
    # Read first, because a write that fails in the test can make the zeroer switch by itself.
    tested = zeroer.details
    if (fault := _test_once(wrapper, zeroer)) is None:
        return None
    zeroer.use_fallback_write(fault)
    if zeroer.details == tested or (fault := _test_once(wrapper, zeroer)):
        return fault
    # The faulty write made start-up's own clears, and may have strayed into other blocks.
    with synchronized(wrapper):
        if state.settings.clears_freed_blocks:
            zeroer.clear_all()
        zeroer.zero_null_block()
    return None


def check_can_handle_nans(wrapper: WorkerWrapperBase) -> str | None:
    """The check of the logits was tested when it was built, which leaves the search of blocks."""
    return STATE.get(wrapper).nans_unhandled_because or reason_or_error_of(
        partial(_test_search, wrapper)
    )


def reason_or_error_of(prepare_check: Callable[[], str | None]) -> str | None:
    """Return the function's reason why a check cannot work, or the error that it raised.

    The engine decides whether that stops start-up.
    """
    try:
        return prepare_check()
    except MissingHookError as error:
        return f"this vLLM has no {error.hook}"
    except Exception as error:
        logger.warning("kvscrub could not prepare one of its checks.", exc_info=True)
        return f"preparing the check raised {error!r}"


def _test_once(wrapper: WorkerWrapperBase, zeroer: RunnerZeroer) -> str | None:
    try:
        with replaced(zeroer, "counts", Counts()), synchronized(wrapper):
            return _find_wrong_clear(wrapper.worker.model_runner, zeroer)
    except Exception as error:
        logger.exception("kvscrub's self-test raised an error.")
        return f"it raised {error!r}"


@torch.inference_mode()
def _find_wrong_clear(runner: ModelRunner, zeroer: RunnerZeroer) -> str | None:
    """Clear some of the last blocks, and describe what was wrong, or return None.

    The last blocks have the largest offsets. The cache is left as it was found.
    """
    blocks, adapter = range(zeroer.num_blocks)[-_TESTED_BLOCKS:], adapter_for(runner)

    def samples_by_group(groups: list[GroupViews]) -> dict[int, list[_Sample]]:
        return {
            index: [
                _Sample(layer, view, blocks, adapter)
                for layer, views in group.items()
                for view in resolve_views(views, zeroer.num_blocks)
            ]
            for index, group in enumerate(groups)
            if index not in zeroer.uncleared_groups
        }

    data, static = map(samples_by_group, (adapter.cache_views(), adapter.static_views()))
    # Where a clear depends on the group that received the block, test each group by itself.
    rounds = [[index] for index in data] if zeroer.needs_groups else [list(data)]
    try:
        for groups in filter(None, rounds):
            tested = [sample for index in groups for sample in data[index]]
            kept = [sample for index in groups for sample in static[index]]
            # An earlier round can have written over these, where groups overlay each other.
            for sample in kept:
                sample.restore()
            for sample in tested:
                sample.write_pattern()
            cleared = _clear_every_other_block(runner, blocks, groups[0], zeroer.long_list_length)
            if fault := next(_faults(tested, kept, blocks, cleared), None):
                return fault
        return None
    finally:
        for samples in (*data.values(), *static.values()):
            for sample in samples:
                sample.restore()


@torch.inference_mode()
def _test_search(wrapper: WorkerWrapperBase) -> str | None:
    state = STATE.get(wrapper)
    if state.zeroer is None or not state.planned_blocks:
        return None
    with synchronized(wrapper), allow_late_compilation():
        # One group at a time, because groups overlay each other.
        for group in adapter_for(wrapper.worker.model_runner).value_views():
            if fault := _find_wrong_search(wrapper, state.zeroer, group):
                return f"the search for NaN failed its self-test: {fault}"
    return None


def _find_wrong_search(
    wrapper: WorkerWrapperBase, zeroer: RunnerZeroer, group: GroupViews
) -> str | None:
    """Put one NaN into the last block, and search it and its neighbour. Then restore both."""
    runner, blocks = wrapper.worker.model_runner, range(zeroer.num_blocks)[-2:]
    adapter = adapter_for(runner)
    samples = [
        _Sample(layer, view, blocks, adapter)
        for layer, views in group.items()
        for view in resolve_views(
            [one for one in views if one.tensor.dtype in NON_FINITE_BITS], zeroer.num_blocks
        )
    ]
    # A recovery searches each view in the same way, so one of each dtype stands for the rest.
    with_nan = {sample.view.tensor.dtype: sample for sample in samples}
    find_non_finite = backend_for(runner.device, zeroer.backend).find_non_finite
    ids = np.array(blocks)
    try:
        for sample in samples:
            sample.write_pattern()
        for sample in with_nan.values():
            sample.write_last_value(torch.nan)
            if find_non_finite(sample.view, ids).tolist() != [blocks[-1]]:
                return f"it did not find exactly the NaN in block {blocks[-1]} of {sample.layer}"
            sample.write_pattern()
        return None
    finally:
        for sample in samples:
            sample.restore()


@torch.inference_mode()
def find_wrong_read(
    runner: ModelRunner, reader: CacheReader, group: int, num_blocks: int
) -> str | None:
    """Make the last two blocks equal, and then change one value of the last. Then restore both."""
    blocks, adapter, views = range(num_blocks)[-2:], adapter_for(runner), reader.views[group]
    samples = [_Sample(read.layer, read.view, blocks, adapter) for read in views]
    # The last view that is read in each way has the largest offsets, and stands for the rest.
    changed = {(r.is_summed, r.searched_as): one for r, one in zip(views, samples, strict=True)}
    ids, last = {group: np.array(blocks)}, blocks[-1]
    try:
        for sample in samples:
            sample.write_pattern()
        equal, flags = reader.start(ids)()
        if equal[0] != equal[-1] or flags.any():
            return f"it did not find two blocks of cache group {group} equal and finite"
        for (is_summed, searched_as), sample in changed.items():
            sample.write_last_value(torch.nan if searched_as else 0)
            sums, flags = reader.start(ids)()
            if ids[group][sums != equal].tolist() != ([last] if is_summed else []):
                return f"it did not find exactly the change in block {last} of {sample.layer}"
            if ids[group][flags].tolist() != ([last] if searched_as else []):
                return f"it did not find exactly the NaN in block {last} of {sample.layer}"
            sample.write_pattern()
        return None
    finally:
        for sample in samples:
            sample.restore()


class _Sample:
    """The tested blocks of one view, and what they held when the test began."""

    def __init__(
        self, layer: str, view: ResolvedView, blocks: range, adapter: RunnerAdapter
    ) -> None:
        self.layer, self.view = layer, view
        self._adapter, self._num_blocks, self._block_dim = adapter, len(blocks), view.block_dim
        first, count = blocks.start * view.rows_per_block, len(blocks) * view.rows_per_block
        self._rows = view.tensor.narrow(view.block_dim, first, count)
        as_found = self._bytes()
        self._pattern = as_found.new_full([self._rows.itemsize], _PATTERN)
        # The last blocks are usually unused, and copying a hybrid's to the host can take seconds.
        self._saved = self._rows.to("cpu", copy=True) if as_found.amax() else None

    def write_pattern(self) -> None:
        self._adapter.write(self._rows, self._pattern.view(self._rows.dtype))

    def write_last_value(self, value: float) -> None:
        """It replaces the last value of the last block."""
        last = self._rows[(slice(-1, None),) * self._rows.ndim]
        self._adapter.write(last, torch.full(last.shape, value, device="cpu").to(last.dtype))

    def byte_ranges(self) -> list[tuple[int, int]]:
        """Return each block's lowest and highest byte."""
        blocks = self._bytes().chunk(self._num_blocks, self._block_dim)
        return [(int(block.amin()), int(block.amax())) for block in blocks]

    def has_lost_data(self) -> bool:
        """Bytes that were zero had none. A step may refill those, as after `clear_all`."""
        if self._saved is None:
            return False
        saved = _as_bytes(self._saved)
        return not self._bytes().cpu().masked_fill(saved == 0, 0).equal(saved)

    def restore(self) -> None:
        if self._saved is None:
            self._rows.zero_()
        else:
            self._adapter.write(self._rows, self._saved)

    def _bytes(self) -> torch.Tensor:
        return _as_bytes(self._adapter.readable(self._rows))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The new last axis lets a tensor of any strides be viewed so."""
    return tensor.unsqueeze(-1).view(torch.uint8)


def _clear_every_other_block(
    runner: ModelRunner, blocks: range, group: int, long_list_length: int
) -> range:
    """Clear and return the last block, by a short list, and the third last, by a long one."""
    cleared = blocks[::-2]
    for block_id, repeats in zip(cleared, (1, long_list_length), strict=False):
        listed = StepIds([block_id] * repeats)
        listed.groups = {block_id: group}
        zero_as_in_step(runner, listed)
    return cleared


def _faults(
    data: list[_Sample], static: list[_Sample], blocks: range, cleared: range
) -> Iterator[str]:
    for sample in data:
        for block_id, (lowest, highest) in zip(blocks, sample.byte_ranges(), strict=True):
            if block_id in cleared and highest:
                yield f"block {block_id} of {sample.layer} was not zero after its clear"
            elif block_id not in cleared and not lowest == highest == _PATTERN:
                yield f"clearing its neighbours changed block {block_id} of {sample.layer}"
    for sample in static:
        if sample.has_lost_data():
            yield f"a clear changed the static data of {sample.layer}"
