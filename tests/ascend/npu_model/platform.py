"""What the real vllm-ascend wheel needs, besides the device, to start an engine on the model."""

import functools
import math
import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

import torch

from kvscrub.harness.isolation import local_environment, rendezvous_through_files
from tests.ascend.npu_model import libraries, memory
from tests.ascend.npu_model.device import Refused
from tests.sources import VLLM_ASCEND_WHEEL

_VENDOR_PACKAGES = (
    "torch_npu",
    "acl",
    "fla_npu",
    "torchair",
    "npugraph_ex",
    "triton.language.extra.cann",
)
_MAX_PROGRAMS = 65535
_BUILD_STAMPS = {"310P": "_310P", "A2": "A2"}
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


def install(device, scratch):
    """Make vllm-ascend this process's platform. It cannot be undone."""
    os.environ.update(
        local_environment({}),
        HOME=str(scratch),  # vllm-ascend writes its logs and profiler settings there.
        HF_HUB_OFFLINE="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        # Unless this is set and empty, vLLM turns Triton off on finding no driver.
        CUDA_VISIBLE_DEVICES="",
    )
    sys.path.append(str(VLLM_ASCEND_WHEEL))
    libraries.module("vllm_ascend._build_info", __device_type__=_BUILD_STAMPS[device.soc])
    _fill_in_vendor_packages()
    # An Ascend image has vLLM without its CUDA extensions.
    sys.modules["vllm.cumem_allocator"] = None
    _ignore_pinning()
    _use_gloo_for_hccl()
    if find_spec("triton"):
        _queue_triton_launches(device)

    from vllm.model_executor.models import registry

    # A child process would have no NPU.
    registry._run_in_subprocess = lambda inspect_model: inspect_model()
    rendezvous_through_files(scratch)


class _AbsentClass(type):
    def __getattr__(cls, name):
        return _absent_member(name)


class _Absent(metaclass=_AbsentClass):
    """Any part of a vendor's library that the model lacks. It can be named, but does nothing."""

    def __init__(self, *args, **kwargs):
        pass

    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        return _absent_member(name)


def _absent_member(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _AbsentClass(name, (_Absent,), {}) if name.lstrip("_")[0].isupper() else _Absent()


def _member_for_vendor(name):
    if sys._getframe(1).f_globals["__name__"].startswith("kvscrub."):
        raise AttributeError(f"the model of the device has no {name}")
    return _absent_member(name)


class _VendorModules(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        is_vendors = f"{name}.".startswith(tuple(f"{top}." for top in _VENDOR_PACKAGES))
        return ModuleSpec(name, self, is_package=True) if is_vendors else None

    def exec_module(self, module):
        module.__getattr__ = _member_for_vendor


def _fill_in_vendor_packages():
    sys.meta_path.insert(0, _VendorModules())
    for name in ("torch_npu", "torch_npu.npu", "acl", "acl.rt"):
        sys.modules[name].__getattr__ = _member_for_vendor
    # 0.18 reloads these, and expects torchair to have imported them.
    for name in ("fx_summary", "npu_fx_compiler"):
        import_module(f"torchair.{name}")
    sys.modules["torch_npu"].__version__ = torch.__version__
    # Only weights are cast, and no layer runs.
    sys.modules["torch_npu"].npu_format_cast = lambda tensor, *args, **kwargs: tensor
    torch.version.cann = None
    # torch_npu brings an allocator that keeps statistics. A device written in Python has none.
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch.accelerator.empty_host_cache = torch.npu.empty_cache
    torch.accelerator.get_memory_info = torch.npu.mem_get_info
    torch.accelerator.synchronize = torch.npu.synchronize
    torch.accelerator.reset_peak_memory_stats = torch.npu.reset_peak_memory_stats


def _ignore_pinning():
    """torch has no pinned allocator for a device that is written in Python."""

    def unpinned(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            return factory(*args, **kwargs)

        return make

    for name in _FACTORIES:
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Tensor.is_pinned = lambda tensor: True


def _use_gloo_for_hccl():
    def create(store, rank, size, timeout):
        return torch.distributed.ProcessGroupGloo(store, rank, size, timeout)

    torch.distributed.Backend.register_backend("hccl", create, devices=["npu"])
    torch.distributed.is_hccl_available = lambda: True
    collectives = import_module("torch_npu._C._distributed_c10d")
    collectives.ProcessGroupHCCL = SimpleNamespace(Options=SimpleNamespace)


def _queue_triton_launches(device):
    """The interpreter runs the real kernels, in their turn among the device's other work."""
    import triton

    # A launch needs this package. Unless it is loaded, some releases put a stub in its place.
    import triton.experimental.gluon.nvidia
    from triton.runtime import interpreter

    from kvscrub.harness.interpreter.speed import speed_up_interpreter

    speed_up_interpreter()
    launch = interpreter.GridExecutor.__call__

    def on_host(value):
        is_on_device = isinstance(value, torch.Tensor) and value.device.type == "npu"
        return memory.on_host(value) if is_on_device else value

    def submit(executor, *args, **kwargs):
        if isinstance(executor.grid, tuple) and math.prod(executor.grid) > _MAX_PROGRAMS:
            raise Refused(f"a Triton launch with the grid {executor.grid}")
        args, kwargs = list(map(on_host, args)), {k: on_host(v) for k, v in kwargs.items()}
        device.submit("Triton launch", lambda: launch(executor, *args, **kwargs))

    interpreter.GridExecutor.__call__ = submit
    cores = {"num_aicore": 2, "num_vectorcore": 4}
    utilities = SimpleNamespace(get_device_properties=lambda index: cores)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utilities))
