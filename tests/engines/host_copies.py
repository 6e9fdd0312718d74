"""`OffloadingConnector` with vLLM's own copier, which decides the bytes that a transfer writes.

On the CPU only the streams and the final `memcpy` are replaced, so a transfer ends at once.
"""

import ctypes
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from tests.engines.host_pools import as_if_on_a_gpu
from tests.engines.models import INTERPRETED
from tests.engines.releases import RELEASE


@contextmanager
def vllms_own_copier():
    """This also holds for workers that are forked inside the `with` block."""
    with pytest.MonkeyPatch.context() as patches:
        if INTERPRETED:
            _replace_the_device(patches)
        yield


@contextmanager
def unreported_transfers():
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(_Idle, "query", lambda event: False)
        yield


def _replace_the_device(patches):
    from vllm.distributed import get_world_group
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

    def get_worker(spec, caches):
        return spec.create_worker(as_if_on_a_gpu(caches))

    patches.setattr(torch.accelerator, "current_device_index", lambda: get_world_group().rank)
    if RELEASE < (0, 25):
        platform = _Overlay(import_module("vllm.platforms").current_platform, is_xpu=lambda: True)
        get_handlers = CPUOffloadingSpec.get_handlers
        patches.setattr("vllm.v1.kv_offload.cpu.spec.current_platform", platform)
        patches.setattr(
            CPUOffloadingSpec, "get_handlers", lambda s, c: get_handlers(s, as_if_on_a_gpu(c))
        )
    else:
        patches.setattr(CPUOffloadingSpec, "get_worker", get_worker)

    streams = {"Stream": _Idle, "current_stream": _Idle, "stream": nullcontext}
    if RELEASE >= (0, 36):
        module = import_module("vllm.v1.kv_offload.cpu.engines.torch")
        config = module.TorchEngineConfig(SimpleNamespace(**streams), _copy)
        patches.setattr(
            "vllm.v1.kv_offload.cpu.platforms.factory.UnsupportedRuntime.create_copy_engine",
            lambda _, device_to_cpu, **__: module.TorchCopyEngine(
                config, device_to_cpu=device_to_cpu
            ),
        )
    else:
        module = import_module("vllm.v1.kv_offload.cpu.gpu_worker")
        patches.setattr(module, "current_platform", _Overlay(module.current_platform, **streams))
        patches.setattr(module, "_select_swap_blocks_fn", lambda *_, **__: _copy)
    accelerator = _Overlay(torch.accelerator, **streams)
    patches.setattr(module, "torch", _Overlay(torch, Event=_Idle, accelerator=accelerator))


def _copy(sources, targets, sizes, **_):
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


class _Idle:
    """A stream or an event that has nothing to wait for."""

    def __init__(self, **_):
        pass

    def query(self, *_):
        return True

    record = synchronize = wait_event = wait_stream = elapsed_time = query


class _Overlay:
    def __init__(self, original, **replacements):
        vars(self).update(replacements, _original=original)

    def __getattr__(self, name):
        return getattr(self._original, name)
