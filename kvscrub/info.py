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
from kvscrub.plugin.settings import Mode, Settings, describe_misspelt_names


class Info(Machine):
    mode: str
    plugin_not_loaded_because: str | None
    backend: str | None
    reason: str
    strict: bool
    misspelt_names: list[str]
    problems: list[str]
    """What makes the command fail under `KVSCRUB_STRICT`."""


def run_info(as_json: bool) -> int:
    info = _gather()
    print(json.dumps(info, indent=2) if as_json else _render(info))
    return 1 if info["strict"] and info["problems"] else 0


def _gather() -> Info:
    settings = Settings.from_environment()
    device = default_device()
    backend: str | None
    try:
        choice = select_backend(device, settings.backend)
        backend, reason = choice.backend, choice.reason
    except InvalidValueError as error:
        backend, reason = None, str(error)
    not_loaded, misspelt = why_plugin_is_not_loaded(), describe_misspelt_names()
    problems = {
        "vLLM does not load the plugin": not_loaded,
        "the mode is off": settings.mode is Mode.OFF,
        "no back end can serve this machine": backend is None,
        "a setting's name is misspelt": misspelt,
    }
    return Info(
        **describe_machine(),
        mode=settings.mode.value,
        plugin_not_loaded_because=not_loaded,
        backend=backend,
        reason=reason,
        strict=settings.strict,
        misspelt_names=misspelt,
        problems=[problem for problem, applies in problems.items() if applies],
    )


def _render(info: Info) -> str:
    not_loaded = info["plugin_not_loaded_because"]
    strict = "on" if info["strict"] else "off"
    if info["strict"] and info["problems"]:
        strict += f", and fails: {'; '.join(info['problems'])}"
    rows = [
        ("Platform", f"{info['platform']}, {info['device']}"),
        ("Versions", list_versions(info)),
        ("Plugin", f"not loaded: {not_loaded}" if not_loaded else "vLLM loads it"),
        ("Mode", info["mode"]),
        ("Back end", f"{info['backend'] or 'none'}: {info['reason']}"),
        *(("Misspelt", description) for description in info["misspelt_names"]),
        ("Strict", strict),
    ]
    return "\n".join(f"{label:<10}{text}" for label, text in rows)
