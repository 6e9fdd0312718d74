"""`kvscrub info`: what kvscrub would do on this machine."""

import json
import platform
from typing import TypedDict

import torch

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.selection import select_backend
from kvscrub.installation import default_device, version_of, why_plugin_is_not_loaded
from kvscrub.plugin.settings import Settings

_DISTRIBUTIONS = ("kvscrub", "vllm", "torch", "triton", "vllm-ascend", "torch-npu")


class Info(TypedDict):
    platform: str
    device: str
    versions: dict[str, str | None]
    mode: str
    plugin_not_loaded_because: str | None
    backend: str | None
    reason: str


def run_info(as_json: bool) -> int:
    info = _gather()
    print(json.dumps(info, indent=2) if as_json else _render(info))
    return 0


def _gather() -> Info:
    settings = Settings.from_environment()
    device = default_device()
    backend: str | None
    try:
        choice = select_backend(device, settings.backend)
        backend, reason = choice.backend, choice.reason
    except InvalidValueError as error:
        backend, reason = None, str(error)
    return Info(
        platform=f"{platform.system()} {platform.machine()}",
        device=_describe(device),
        versions={"python": platform.python_version()} | {n: version_of(n) for n in _DISTRIBUTIONS},
        mode=settings.mode.value,
        plugin_not_loaded_because=why_plugin_is_not_loaded(),
        backend=backend,
        reason=reason,
    )


def _describe(device: torch.device) -> str:
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device.type} ({get_name()})" if get_name else device.type


def _render(info: Info) -> str:
    versions = (f"{name} {version}" for name, version in info["versions"].items() if version)
    not_loaded = info["plugin_not_loaded_because"]
    rows = {
        "Platform": f"{info['platform']}, {info['device']}",
        "Versions": ", ".join(versions),
        "Plugin": f"not loaded: {not_loaded}" if not_loaded else "vLLM loads it",
        "Mode": info["mode"],
        "Back end": f"{info['backend'] or 'none'}: {info['reason']}",
    }
    return "\n".join(f"{label:<10}{text}" for label, text in rows.items())
