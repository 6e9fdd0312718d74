"""The offloading connectors with the pools that vLLM allocates, so that a test can read the bytes.

On the CPU, vLLM's own worker class is built, and only the copies are those of `offloading.py`.
"""

import dataclasses
import itertools
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from kvscrub.plugin.compat.connector_pools import host_tensors
from kvscrub.plugin.compat.connectors import members_of, with_members
from kvscrub.plugin.compat.worker import worker_connector
from tests.engines import offloading
from tests.engines.driver import driving
from tests.engines.models import INTERPRETED
from tests.engines.offloading import OFFLOADING, SIMPLE
from tests.engines.releases import RELEASE


def offload_to_real_pools(patches):
    """Returns the `HostMemory`, whose `saved` reads and writes the pools."""
    from vllm.v1.kv_offload.base import GPULoadStoreSpec
    from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

    memory = offloading.offload_to_host_memory(patches)
    memory.saved = _Pools()

    def get_handlers(spec, caches):
        real = spec.create_handlers(as_if_on_a_gpu(caches)).gpu_to_cpu_handler
        copier = _Copier(memory, caches).take_over(real)
        yield GPULoadStoreSpec, CPULoadStoreSpec, copier
        yield CPULoadStoreSpec, GPULoadStoreSpec, copier

    def get_worker(spec, caches):
        return _Copier(memory, caches).take_over(spec.create_worker(as_if_on_a_gpu(caches)))

    if RELEASE < (0, 25):
        patches.setattr(CPUOffloadingSpec, "get_handlers", get_handlers)
    else:
        patches.setattr(CPUOffloadingSpec, "get_worker", get_worker)
    if RELEASE >= (0, 36):
        runtime = "vllm.v1.kv_offload.cpu.platforms.factory.UnsupportedRuntime"
        patches.setattr(f"{runtime}.create_copy_engine", lambda *_, **__: None)
    patches.setattr(torch.accelerator, "current_device_index", lambda: 0)
    return memory


@contextmanager
def driving_with_pools(model, options):
    """The driver's `memory` is None on a GPU, where nothing is replaced."""
    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_real_pools(patches) if INTERPRETED else None
        with driving(model, options, watched=False) as driver:
            driver.memory = memory
            yield driver


def pool_rows(name=None):
    """The bytes of this process's pools, with a row for each slot."""
    members = [one for one in with_members(worker_connector()) if members_of(one) is None]
    return [
        [tensor.view(torch.uint8).flatten(1) for tensor in host_tensors(member)]
        for member in members
        if name in (None, type(member).__name__)
    ]


def slots_with_data():
    """The bytes of each slot that is not zero, by its pool and its number."""
    return {
        (pool, slot): b"".join(tensor[slot].numpy().tobytes() for tensor in tensors)
        for pool, tensors in enumerate(pool_rows())
        for slot in sum(tensor.any(1) for tensor in tensors).nonzero().flatten().tolist()
    }


def block_files(folder):
    return set(Path(folder).rglob("*.bin"))


class _OnGpu(torch.Tensor):
    is_cuda = True


def as_if_on_a_gpu(caches):
    """Before 0.35, the worker's constructor asserts that."""
    tensors = [dataclasses.replace(t, tensor=t.tensor.as_subclass(_OnGpu)) for t in caches.tensors]
    return dataclasses.replace(caches, tensors=tensors)


class _Pools:
    def __ior__(self, pages):
        with torch.inference_mode():
            for key, saved in pages.items():
                if key[0] == SIMPLE:
                    for row, page in zip(self[key], saved, strict=True):
                        row.copy_(page)
                else:
                    self[key].copy_(saved)
        return self

    def __getitem__(self, key):
        (tensors,) = pool_rows(key[0])
        if key[0] == SIMPLE:
            return [tensor[key[1]].view(torch.int8) for tensor in tensors]
        _, slot, index, size = key
        return tensors[index][slot, :size].view(torch.int8)


class _Copier(offloading._OffloadingWorker):
    def take_over(self, real):
        """Return vLLM's object, with these methods in the place of its own."""
        for name in dir(self):
            if not name.startswith("_") and hasattr(real, name):
                setattr(real, name, getattr(self, name))
        return real

    def _pages(self, device_blocks, host_blocks):
        blocks = zip(device_blocks.block_ids.tolist(), host_blocks.block_ids.tolist(), strict=True)
        groups = zip(device_blocks.group_sizes, self._caches.group_data_refs, strict=True)
        return [
            (
                (OFFLOADING, slot, layer.tensor_idx, layer.page_size_bytes),
                self._caches.tensors[layer.tensor_idx].tensor[block, : layer.page_size_bytes],
            )
            for count, layers in groups
            for block, slot in itertools.islice(blocks, count)
            for layer in layers
        ]
