"""Stand-ins for torch_npu and CANN's `acl`, which need the vendor's driver to import."""

import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.ascend.npu_model import memory
from tests.ascend.npu_model.device import SOC_CODES, Device, Refused
from tests.ascend.npu_model.runtime import Runtime

MEMORY_BYTES = 8 << 30

# In torch_npu/npu/, each of these initialises the NPU. The last does so only without an argument.
_INITIALISING = (
    *("current_device", "current_stream", "default_stream", "get_device_properties"),
    *("get_soc_version", "is_bf16_supported", "is_jit_compile_false", "mem_get_info"),
    *("set_device", "synchronize", "get_device_name"),
)

# torch withdraws a library's kernels when the object is collected.
_registrations = []


def install(soc):
    """Give this process an NPU. It cannot be undone."""
    device = Device(soc)
    npu = module("torch_npu.npu", **_npu_members(device))
    npu.utils = module(
        "torch_npu.npu.utils",
        is_support_inf_nan=_initialising(device, lambda: not device.saturates),
    )
    allocate = device.allocate
    module(
        "torch_npu",
        npu=npu,
        empty_with_format=lambda size, dtype, device, acl_format: allocate(
            size, dtype=dtype, npu_format=acl_format
        ),
        get_npu_format=lambda tensor: memory.description_of(tensor).format,
        get_storage_size=memory.elements_in_storage,
    )
    module("acl", rt=module("acl.rt", **Runtime(device).functions()))
    _setup_privateuseone_for_python_backend("npu", backend_module=npu)
    _register_operations(device)
    _copy_to_host_without_pinning()
    return device


def module(name, **members):
    made = sys.modules[name] = ModuleType(name)
    made.__spec__, made.__path__ = ModuleSpec(name, None, is_package=True), []
    vars(made).update(members)
    return made


def _copy_to_host_without_pinning():
    """A copy that does not block would pin its result, which a device in Python cannot do."""
    to = torch.Tensor.to

    def to_unpinned(tensor, *args, **kwargs):
        if args[:1] == ("cpu",):
            kwargs.pop("non_blocking", None)
        return to(tensor, *args, **kwargs)

    torch.Tensor.to = to_unpinned


def _initialising(device, function):
    def initialise_and_call(*args, **kwargs):
        device.initialise()
        return function(*args, **kwargs)

    return initialise_and_call


def _npu_members(device):
    class Event:
        def __init__(self, *args, **kwargs):
            pass

        def synchronize(self, *args):
            device.wait_for_event()

        wait = synchronize

        def record(self, *args):
            device.drain()

    class Stream(Event):
        wait_stream = wait_event = Event.synchronize

        @property
        def npu_stream(self):
            return device.read_stream_handle()

    def stall(cycles):
        """torch_npu 2.13 has this, in `npu_sleep`. It calls an operator that CANN may lack."""
        raise Refused("aclnnSleep has not been traced")

    def returning(value):
        return lambda *args, **kwargs: value

    members = {
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "default_stream": Stream,
        "synchronize": lambda *args: device.drain(),
        "is_current_stream_capturing": lambda: device.capturing,
        "set_compile_mode": device.set_compile_mode,
        "is_jit_compile_false": lambda: not device.jit_compile,
        "_sleep": stall,
        "is_bf16_supported": lambda: device.soc != "310P",
        "get_soc_version": lambda: SOC_CODES[device.soc],
        "get_device_name": lambda *args: f"a model of an Ascend {device.soc}",
        "get_device_properties": returning(SimpleNamespace(total_memory=MEMORY_BYTES)),
        "mem_get_info": returning((MEMORY_BYTES, MEMORY_BYTES)),
        "memory_stats": returning({}),
        "config": SimpleNamespace(),
        **dict.fromkeys(["device", "stream"], returning(nullcontext())),
        **dict.fromkeys(["is_available", "is_initialized"], returning(True)),
        "_is_in_bad_fork": returning(False),
        "device_count": returning(1),
        **dict.fromkeys(
            ["current_device", "memory_allocated", "max_memory_allocated", "memory_reserved"],
            returning(0),
        ),
        **dict.fromkeys(
            [
                "empty_cache",
                "manual_seed_all",
                "reset_peak_memory_stats",
                "set_device",
            ],
            returning(None),
        ),
    }
    return members | {name: _initialising(device, members[name]) for name in _INITIALISING}


def _register_operations(device):
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(device.dispatch, "PrivateUse1")
    aten.impl(
        "empty.memory_format",
        lambda size, dtype=None, **options: device.allocate(size, dtype=dtype),
        "PrivateUse1",
    )
    aten.impl(
        "empty_strided",
        lambda size, stride, dtype=None, **options: device.allocate(size, stride, dtype),
        "PrivateUse1",
    )
    # As in torch_npu, `parameter.data = ...` may move a parameter to the device.
    aten.impl("_has_compatible_shallow_copy_type", lambda old, new: True, "AutogradPrivateUse1")
    aten.impl("_has_compatible_shallow_copy_type", lambda old, new: True, "PrivateUse1")
    _registrations.extend([everything, aten])
