"""What is installed on this machine, found without importing vLLM."""

import os
import platform
from importlib import metadata
from typing import TYPE_CHECKING, TypedDict

from kvscrub.commands.vllm_plugins import listed_plugins

# torch takes seconds to import, and every command imports this module for kvscrub's version.
if TYPE_CHECKING:
    import torch

_DISTRIBUTIONS = ("kvscrub", "vllm", "torch", "triton", "vllm-ascend", "torch-npu")


class Machine(TypedDict):
    platform: str
    device: str
    versions: dict[str, str | None]


def describe_machine() -> Machine:
    import torch

    device = default_device()
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return Machine(
        platform=f"{platform.system()} {platform.machine()}",
        device=f"{device.type} ({get_name()})" if get_name else device.type,
        versions=installed_versions(),
    )


def installed_versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {n: version_of(n) for n in _DISTRIBUTIONS}


def list_versions(machine: Machine) -> str:
    return ", ".join(f"{name} {number}" for name, number in machine["versions"].items() if number)


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def default_device() -> "torch.device":
    """The accelerator that vLLM would run on, or else the CPU."""
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def why_plugin_is_not_loaded() -> str | None:
    if version_of("vllm") is None:
        return "vLLM is not installed"
    if not metadata.entry_points(group="vllm.general_plugins", name="kvscrub"):
        return "kvscrub is importable but not installed, so vLLM cannot find its plugin"
    if (listed := listed_plugins()) is not None and "kvscrub" not in listed:
        return f"VLLM_PLUGINS={os.environ['VLLM_PLUGINS']!r} does not list kvscrub"
    return None
