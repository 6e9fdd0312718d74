"""The value of `VLLM_PLUGINS` that keeps every plugin of this installation, without vLLM."""

import os
from importlib import metadata
from typing import TypedDict

GROUPS_LOADED_BY_DEFAULT = (
    "vllm.general_plugins",
    "vllm.io_processor_plugins",
    "vllm.platform_plugins",
    "vllm.stat_logger_plugins",
)
ENDPOINT_GROUP = "vllm.endpoint_plugins"
# vLLM's own. It is always loaded, but downloads adapters only where the variable names it.
_ACTIVE_ONLY_IF_LISTED = {"lora_hf_hub_resolver"}


class VllmPlugins(TypedDict):
    value: str
    """Every plugin that runs by default, and the opt-in ones that are already listed."""
    opt_in: list[str]
    """The other opt-in plugins."""
    with_routes: list[str]
    """The names in `value` that turn on an endpoint plugin, which may share another's name."""
    dropped: list[str]
    """What runs by default, but not with the variable as it is set now."""
    unknown: list[str]
    """The names in the variable that no installed plugin has."""


def describe_vllm_plugins() -> VllmPlugins:
    entries = metadata.entry_points()
    general = {entry.name for g in GROUPS_LOADED_BY_DEFAULT for entry in entries.select(group=g)}
    endpoints = entries.select(group=ENDPOINT_GROUP).names
    by_default, installed = general - _ACTIVE_ONLY_IF_LISTED, general | endpoints
    if (listed := listed_plugins()) is None:
        listed = by_default
    whole = by_default | (listed & installed)
    return VllmPlugins(
        value=",".join(sorted(whole)),
        opt_in=sorted(installed - whole),
        with_routes=sorted(whole & endpoints),
        dropped=sorted(by_default - listed),
        unknown=sorted(listed - installed - {""}),
    )


def listed_plugins() -> set[str] | None:
    """None if the variable is unset. vLLM splits it on commas, and strips nothing."""
    typed = os.environ.get("VLLM_PLUGINS")
    return None if typed is None else set(typed.split(","))
