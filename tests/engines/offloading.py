"""vLLM's two offloading connectors on the CPU. Only their copies to and from a GPU are replaced."""

import itertools
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch

from tests.engines.releases import RELEASE
from tests.engines.transfers import HostMemory, Store

OFFLOADING, SIMPLE = "OffloadingConnector", "SimpleCPUOffloadConnector"
THIRD_PARTY = "tests.engines.third_party"


def connector_config(name, module=None, **extra):
    return {
        "kv_connector": name,
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 64 << 20} | extra,
    }


def multi(*members):
    return connector_config("MultiConnector", connectors=list(members))


def offload_to_host_memory(patches):
    """Returns the `HostMemory` that the next engine's offloading connectors will use."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading import worker
    from vllm.v1.kv_offload.base import GPULoadStoreSpec
    from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
    from vllm.v1.simple_kv_offload import worker as simple

    memory = HostMemory()

    def get_handlers(spec, caches):
        copier = _OffloadingWorker(memory, caches)
        yield GPULoadStoreSpec, CPULoadStoreSpec, copier
        yield CPULoadStoreSpec, GPULoadStoreSpec, copier

    if RELEASE < (0, 25):
        patches.setattr(CPUOffloadingSpec, "get_handlers", get_handlers)
    else:
        patches.setattr(
            CPUOffloadingSpec, "get_worker", lambda spec, caches: _OffloadingWorker(memory, caches)
        )
    if RELEASE >= (0, 34):
        patches.setattr(worker, "resolve_device_pointers", lambda blocks, caches: blocks)
    patches.setattr(simple, "DmaCopyBackend", lambda: _CopyBackend(memory))
    patches.setattr(simple, "torch", _TorchWithoutStreams())
    return memory


def with_files(folder, **extra):
    """An `OffloadingConnector` with vLLM's file tier. Give its engine to `use_primary_tier`."""
    tiers = [{"type": "fs", "root_dir": str(folder), "n_read_threads": 1, "n_write_threads": 1}]
    settings = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 1 << 20} | extra
    return connector_config(OFFLOADING, secondary_tiers=tiers, **settings)


def use_primary_tier(memory, driver):
    """Keep a dense model's pages in the shared memory that the file tier reads and writes."""
    rows = driver.scheduler.connector.connector_scheduler.manager.primary_tier.get_kv_memoryview()
    memory.saved = _PrimaryTier(rows)


class _PrimaryTier:
    def __init__(self, rows):
        self._rows = rows

    def __ior__(self, pages):
        for (_, row, layer), page in pages.items():
            self._size = page.numel()
            self[OFFLOADING, row, layer].copy_(page)
        return self

    def __getitem__(self, key):
        _, row, layer = key
        return torch.from_numpy(np.asarray(self._rows)[row].view(np.int8)).split(self._size)[layer]


class _OffloadingWorker:
    def __init__(self, memory, caches):
        self._memory, self._caches, self._jobs = memory, caches, {}
        module = "base" if RELEASE >= (0, 25) else "worker.worker"
        self._result = import_module(f"vllm.v1.kv_offload.{module}").TransferResult

    def submit_store(self, job_id, device_blocks, host_blocks):
        self._jobs[job_id] = Store(self._memory, self._pages(device_blocks, host_blocks))
        return True

    def submit_load(self, job_id, host_blocks, device_blocks, expedited=False):
        pages = self._pages(device_blocks, host_blocks)
        self._memory.load(device_blocks.block_ids.tolist(), pages)
        self._jobs[job_id] = Store(self._memory, [])
        return True

    def transfer_async(self, job_id, source_and_destination):
        """The one entry point of 0.23 and 0.24."""
        is_store = hasattr(source_and_destination[0], "group_sizes")
        submit = self.submit_store if is_store else self.submit_load
        return submit(job_id, *source_and_destination)

    def wait(self, job_ids):
        for job_id in self._jobs.keys() & job_ids:
            self._jobs[job_id].synchronize()

    # The clear is the next work on the compute stream, so this is as late as a store may end.
    make_compute_wait = wait

    def get_finished(self):
        done = [job_id for job_id, job in self._jobs.items() if job.query()]
        self._jobs = {job_id: job for job_id, job in self._jobs.items() if job_id not in done}
        return [self._result(job_id=job_id, success=True) for job_id in done]

    def _pages(self, device_blocks, host_blocks):
        blocks = zip(device_blocks.block_ids.tolist(), host_blocks.block_ids.tolist(), strict=True)
        groups = zip(device_blocks.group_sizes, self._caches.group_data_refs, strict=True)
        tensors = [one.tensor for one in self._caches.tensors]
        return [
            ((OFFLOADING, on_host, at), tensors[layer.tensor_idx][block, : layer.page_size_bytes])
            for count, layers in groups
            for block, on_host in itertools.islice(blocks, count)
            for at, layer in enumerate(layers)
        ]

    def shutdown(self):
        pass

    start_deferred_setup = shutdown


class _CopyBackend:
    def __init__(self, memory):
        self._memory = memory

    def init(self, caches, *args):
        self._caches = list(caches.values())

    def launch_copy(self, sources, destinations, is_store, event_idx, events_list, wait_event=None):
        on_device, on_host = (sources, destinations) if is_store else (destinations, sources)
        pages = [
            ((SIMPLE, host_block), _WholeBlock(self._caches, block))
            for block, host_block in zip(on_device, on_host, strict=True)
        ]
        if not is_store:
            self._memory.load(on_device, pages)
        events_list.append((event_idx, Store(self._memory, pages if is_store else [])))

    def shutdown(self):
        pass


class _WholeBlock:
    """This connector copies a block of every tensor, of which one group may have written few."""

    def __init__(self, caches, block):
        self._pages = [cache[block] for cache in caches]

    def any(self):
        return any(page.any() for page in self._pages)

    def clone(self):
        return [page.clone() for page in self._pages]

    def copy_(self, saved):
        for page, source in zip(self._pages, saved, strict=True):
            page.copy_(source)


class _TorchWithoutStreams:
    class _Stream:
        def __init__(self, priority=0):
            pass

        priority_range = staticmethod(lambda: (0, 0))

    cuda = SimpleNamespace(Stream=_Stream, current_stream=_Stream)
    Event = staticmethod(lambda: SimpleNamespace(record=lambda stream: None))

    def __getattr__(self, name):
        return getattr(torch, name)
