"""Erases what a worker's KV connector has offloaded."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
import torch

from kvscrub.integration.attributes import MissingHookError
from kvscrub.plugin.compat.connector_pools import host_tensors
from kvscrub.plugin.compat.connectors import with_members
from kvscrub.plugin.compat.protocols import KVConnector, WorkerWrapperBase
from kvscrub.plugin.compat.worker import worker_connector
from kvscrub.plugin.messages.offload import ZeroingProgress
from kvscrub.plugin.patching import Attachment


class _Zeroer:
    """10,000 blocks of an 8B model are 20 GB, which take seconds, so no step waits for them."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="kvscrub_zero_host")
        self.batches: deque[Future[None]] = deque()
        self.out_of_reach: set[int] = set()


_ZEROER: Attachment[_Zeroer] = Attachment("host_zeroer")


def zero_host_slots(
    wrapper: WorkerWrapperBase, slots_by_member: Mapping[int, list[int]], wait: bool
) -> ZeroingProgress:
    if not _ZEROER.is_set(wrapper):
        _ZEROER.set(wrapper, _Zeroer())
    zeroer, work = _ZEROER.get(wrapper), []
    for index, slots in slots_by_member.items():
        try:
            work.append((list(map(_as_bytes, host_tensors(member_at(index)))), np.array(slots)))
        except MissingHookError:
            zeroer.out_of_reach.add(index)
    if slots_by_member:
        zeroer.batches.append(zeroer.thread.submit(_zero, work))
    while zeroer.batches and (wait or zeroer.batches[0].done()):
        zeroer.batches.popleft().result()
    return ZeroingProgress(len(zeroer.batches), zeroer.out_of_reach)


def member_at(index: int) -> KVConnector:
    connector = worker_connector()
    assert connector is not None
    return list(with_members(connector))[index]


def _as_bytes(tensor: torch.Tensor) -> npt.NDArray[np.uint8]:
    """NumPy fills without the GIL and on one core, and needs no inference mode on this thread."""
    return tensor.view(torch.uint8).numpy()


def _zero(work: list[tuple[list[npt.NDArray[np.uint8]], npt.NDArray[np.int64]]]) -> None:
    for arrays, slots in work:
        for array in arrays:
            array[slots] = 0
