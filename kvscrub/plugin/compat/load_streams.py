"""The connectors whose loads can be ordered after a clear on the GPU, with no wait on the host."""

import torch

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes
from kvscrub.plugin.compat.connectors import MULTI_CONNECTOR, dotted_name, with_members
from kvscrub.plugin.compat.features import offloading_loads_wait_for_compute
from kvscrub.plugin.compat.protocols import KVConnector

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_OFFLOADING = f"{_CONNECTORS}.offloading_connector.OffloadingConnector"
_SIMPLE = f"{_CONNECTORS}.simple_cpu_offload_connector.SimpleCPUOffloadConnector"
_CPU_OFFLOADING_WORKERS = (
    "vllm.v1.kv_offload.cpu.gpu_worker.CPUOffloadingWorker",
    "vllm.v1.kv_offload.cpu.worker.CPUOffloadingWorker",
)


def streams_that_must_wait(connector: KVConnector) -> list[torch.Stream] | None:
    """Return the streams of a worker's connector that must wait for a clear before they load.

    The list is empty if all of its loads already wait for the compute stream. None means that
    some load may not run on a stream that kvscrub knows, so the host must wait. So it must if
    this raises `MissingHookError`, for a private name that has moved.
    """
    streams: list[torch.Stream] = []
    for member in with_members(connector):
        # Compare exact classes, because a subclass can copy in some other way.
        name = dotted_name(type(member))
        if name == _SIMPLE:
            if require(member, "worker_handler") is None:
                return None
            stream = require(member, f"worker_handler.{connector_probes.SIMPLE_LOAD_STREAM.name}")
            if not isinstance(stream, torch.Stream):
                return None
            streams.append(stream)
        elif not (name == MULTI_CONNECTOR or (name == _OFFLOADING and _waits_for_compute(member))):
            return None
    return streams


def _waits_for_compute(offloading: KVConnector) -> bool:
    """An `OffloadingConnector`'s spec chooses the class that copies, and it can be a plugin's.

    Its `has_unordered_loads` is False whatever that class is, so the flag alone is not enough.
    """
    copier = require(offloading, "connector_worker.worker")
    if dotted_name(type(copier)) not in _CPU_OFFLOADING_WORKERS:
        return False
    is_unordered = connector_probes.HAS_UNORDERED_LOADS.read(offloading)
    return offloading_loads_wait_for_compute() if is_unordered is None else not is_unordered
