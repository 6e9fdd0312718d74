"""`kvscrub info`: what kvscrub would do on this machine."""

import json

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.selection import select_backend
from kvscrub.installation import (
    Machine,
    default_device,
    describe_machine,
    list_versions,
    why_plugin_is_not_loaded,
)
from kvscrub.plugin.settings import Settings


class Info(Machine):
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
        **describe_machine(),
        mode=settings.mode.value,
        plugin_not_loaded_because=why_plugin_is_not_loaded(),
        backend=backend,
        reason=reason,
    )


def _render(info: Info) -> str:
    not_loaded = info["plugin_not_loaded_because"]
    rows = {
        "Platform": f"{info['platform']}, {info['device']}",
        "Versions": list_versions(info),
        "Plugin": f"not loaded: {not_loaded}" if not_loaded else "vLLM loads it",
        "Mode": info["mode"],
        "Back end": f"{info['backend'] or 'none'}: {info['reason']}",
    }
    return "\n".join(f"{label:<10}{text}" for label, text in rows.items())
