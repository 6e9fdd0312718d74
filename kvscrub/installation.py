"""What is installed on this machine, found without importing vLLM."""

import os
from importlib import metadata

import torch


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def default_device() -> torch.device:
    """The accelerator that vLLM would run on, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def why_plugin_is_not_loaded() -> str | None:
    if version_of("vllm") is None:
        return "vLLM is not installed"
    if not metadata.entry_points(group="vllm.general_plugins", name="kvscrub"):
        return "kvscrub is importable but not installed, so vLLM cannot find its plugin"
    allowed = os.environ.get("VLLM_PLUGINS")
    # vLLM splits on commas and strips nothing.
    if allowed is not None and "kvscrub" not in allowed.split(","):
        return f"VLLM_PLUGINS={allowed!r} does not list kvscrub"
    return None
