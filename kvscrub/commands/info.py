"""`kvscrub info`: what kvscrub would do on this machine."""

import json
import os
from collections.abc import Iterator
from math import inf
from typing import TypedDict, cast

import torch

from kvscrub.adapters.discovery import InstalledVendor, VendorError, discover, vendor_for
from kvscrub.adapters.errors import KVScrubError
from kvscrub.adapters.selection import backend_for, select_backend
from kvscrub.adapters.zeroer import KVBlockZeroer
from kvscrub.commands.installation import (
    Machine,
    default_device,
    describe_machine,
    list_versions,
    version_of,
    why_plugin_is_not_loaded,
)
from kvscrub.commands.tables import labelled
from kvscrub.commands.vllm_plugins import VllmPlugins, describe_vllm_plugins
from kvscrub.integration.selection import integration_for
from kvscrub.plugin.compat.probes import RAISES_ON_NAN
from kvscrub.plugin.compat.versions import warning_for_version
from kvscrub.plugin.messages.status import status_when_off
from kvscrub.plugin.settings import (
    ADMIN_KEY,
    ON_NAN,
    SCRUB_PERIOD,
    VERIFY,
    Mode,
    OnNan,
    Settings,
    describe_misspelt_names,
    read_admin_key,
    read_mode_and_strict,
)


class VendorInfo(TypedDict):
    name: str
    package: str
    device_type: str
    is_present: bool | None


class Info(Machine):
    untested: list[str]
    """A warning for vLLM, and one for the vendor's port, if its release has not been tested."""
    mode: str
    plugin_not_loaded_because: str | None
    vllm_plugins: VllmPlugins
    vendors: list[VendorInfo]
    """Those that loaded."""
    vendor: str | None
    """The one that this machine's device belongs to."""
    vendor_faults: list[str]
    backend: str | None
    reason: str
    on_nan: str
    nan_recovery_off_because: str | None
    """As far as the settings and the device show. A model or a connector can add a reason."""
    verify: str
    """`on`, `background` or `off`, as far as the settings and the device show."""
    checksums: str
    """What that means here, or why it is off."""
    strict: bool
    settings: dict[str, str]
    """As in a worker's status, as far as the device shows. Empty if a vendor is broken."""
    has_admin_key: bool
    misspelt_names: list[str]
    problems: list[str]
    """What makes the command fail under `KVSCRUB_STRICT`."""


def run_info(as_json: bool) -> int:
    info = _gather()
    print(json.dumps(info, indent=2) if as_json else _render(info))
    return 1 if info["strict"] and info["problems"] else 0


def _gather() -> Info:
    mode, strict = read_mode_and_strict()
    strict = strict and mode is not Mode.OFF
    # First, as in an engine, while no device is initialised.
    vendors, _ = discover()
    device = default_device()
    vendor = backend = None
    misspelt, faults, in_force = [], [], {}
    not_loaded = why_plugin_is_not_loaded()
    on_nan, off_because = OnNan.OFF, None
    verify, checksums = "off", "a vendor is broken"
    try:
        settings = Settings.from_environment()
        misspelt, vendor = describe_misspelt_names(), vendor_for(device.type)
        backend, reason = _try_backend(device, settings.backend, vendor)
        off_because = _why_nans_are_unhandled(settings, device, backend)
        on_nan = OnNan.OFF if off_because else settings.on_nan
        verify, checksums = _plan_checksums(settings, device, backend)
        if mode is Mode.OFF or not_loaded:
            in_force = status_when_off(0)["settings"]
        else:
            in_force = settings.describe(backend=backend, on_nan=on_nan, verify=verify)
    except VendorError as error:
        faults, reason, off_because = error.faults, error.REMEDY, "a vendor is broken"
    problems = {
        "vLLM does not load the plugin": not_loaded,
        "the mode is off": mode is Mode.OFF,
        "a vendor is broken": faults,
        "no back end can serve this machine": backend is None and not faults,
        "a setting's name is misspelt": misspelt,
    }
    return Info(
        **describe_machine(),
        untested=_describe_untested_releases(device if vendor and not faults else None),
        mode=mode.value,
        plugin_not_loaded_because=not_loaded,
        vllm_plugins=describe_vllm_plugins(),
        vendors=[
            VendorInfo(
                name=each.name,
                package=each.package,
                device_type=each.record.device_type,
                is_present=each.is_present,
            )
            for each in vendors
        ],
        vendor=vendor.name if vendor else None,
        vendor_faults=faults,
        backend=backend,
        reason=reason,
        on_nan=on_nan.value,
        nan_recovery_off_because=off_because,
        verify=verify,
        checksums=checksums,
        strict=strict,
        settings=in_force,
        has_admin_key=bool(read_admin_key()),
        misspelt_names=misspelt,
        problems=[problem for problem, applies in problems.items() if applies],
    )


def _describe_untested_releases(device: torch.device | None) -> list[str]:
    """`device` is None if it has no vendor that works, and so no port of vLLM to ask about."""
    if (version := version_of("vllm")) is None:
        return []
    try:
        of_port = integration_for(device.type).check_release() if device else None
    except KVScrubError as refusal:
        of_port = str(refusal)
    return list(filter(None, [warning_for_version(version), of_port]))


def _try_backend(
    device: torch.device, named: str | None, vendor: InstalledVendor | None
) -> tuple[str | None, str]:
    """Choose and load the back end, as an engine would. Returns its name or None, and why."""
    try:
        choice = select_backend(device, named)
        backend_for(device, choice.backend).load()
    except VendorError:
        raise
    except KVScrubError as error:
        return None, str(error)
    except Exception as error:
        owner = f"the vendor {vendor}" if vendor else f"the vendor of {named}"
        cause = f"{type(error).__name__}: {error}"
        raise VendorError([f"{owner} failed to load its back end: {cause}"]) from error
    return choice.backend, choice.reason


def _why_nans_are_unhandled(
    settings: Settings, device: torch.device, backend: str | None
) -> str | None:
    if settings.mode is Mode.OFF:
        return "the mode is off"
    if settings.on_nan is OnNan.OFF:
        return f"{ON_NAN} is off"
    if why_plugin_is_not_loaded():
        return "vLLM does not load the plugin"
    if not settings.is_on_nan_set and os.environ.get(RAISES_ON_NAN.name, "0").strip() != "0":
        return f"{RAISES_ON_NAN.name} asks vLLM to stop at a NaN"
    if backend is None:
        return "no back end can serve this machine"
    reason = backend_for(device, backend).reason_nans_never_arise()
    if reason and settings.is_on_nan_set:
        return f"{reason}; {ON_NAN}={settings.on_nan.value} will stop start-up"
    return reason


def _plan_checksums(
    settings: Settings, device: torch.device, backend: str | None
) -> tuple[str, str]:
    """Return what status would have for `verify`, and an explanation."""
    if settings.mode is Mode.OFF:
        return "off", "the mode is off"
    if settings.verify is False:
        return "off", f"{VERIFY} is off"
    if why_plugin_is_not_loaded():
        return "off", "vLLM does not load the plugin"
    if backend is None:
        return "off", "no back end can serve this machine"
    period = settings.scrub_seconds
    background = "in the background" + (f" every {period:,g} s" if period else "")
    if settings.verify or _reads_quickly(device, backend):
        rest = f"but not in the background, because {SCRUB_PERIOD} is off"
        return (
            "on",
            f"at hits, loads and finishes, {rest if period == inf else f'and {background}'}",
        )
    too_slow = f"the {backend} back end checks hits, loads and finishes only with {VERIFY}=on"
    if period == inf:
        return "off", f"{SCRUB_PERIOD} is off, and {too_slow}"
    return "background", f"{background}; {too_slow}"


def _reads_quickly(device: torch.device, backend: str) -> bool:
    create = backend_for(device, backend).load()
    is_class = isinstance(create, type) and issubclass(create, KVBlockZeroer)
    return is_class and cast("type[KVBlockZeroer]", create).reader_class.is_quick


def _render(info: Info) -> str:
    not_loaded = info["plugin_not_loaded_because"]
    strict = "on" if info["strict"] else "off"
    if info["strict"] and info["problems"]:
        strict += f", and fails: {'; '.join(info['problems'])}"
    off_because = info["nan_recovery_off_because"]
    rows = [
        ("Platform", f"{info['platform']}, {info['device']}"),
        ("Versions", list_versions(info)),
        *(("Untested", warning) for warning in info["untested"]),
        ("Plugin", f"not loaded: {not_loaded}" if not_loaded else "vLLM loads it"),
        *_plugin_rows(info["vllm_plugins"]),
        ("Mode", info["mode"]),
        *(("Vendor", _describe_vendor(each, info["vendor"])) for each in info["vendors"]),
        *(("Broken", fault) for fault in info["vendor_faults"]),
        ("Back end", f"{info['backend'] or 'none'}: {info['reason']}"),
        ("On NaN", f"off, because {off_because}" if off_because else info["on_nan"]),
        ("Verify", f"{info['verify']}: {info['checksums']}"),
        *(("Setting", f"{name}={value}") for name, value in info["settings"].items()),
        ("Setting", f"{ADMIN_KEY} is {'set' if info['has_admin_key'] else 'not set'}"),
        *(("Misspelt", description) for description in info["misspelt_names"]),
        ("Strict", strict),
    ]
    return labelled(rows)


def _plugin_rows(plugins: VllmPlugins) -> Iterator[tuple[str, str]]:
    yield "Full list", f"VLLM_PLUGINS={plugins['value']}"
    for label, names, meaning in [
        ("Routes", plugins["with_routes"], "turned on by that list"),
        ("Opt-in", plugins["opt_in"], "off unless you add them to it"),
        ("Dropped", plugins["dropped"], "turned off by VLLM_PLUGINS as it is set now"),
        ("Unknown", [*map(repr, plugins["unknown"])], "in VLLM_PLUGINS, but not installed"),
    ]:
        if names:
            yield label, f"{', '.join(names)}: {meaning}"


def _describe_vendor(vendor: VendorInfo, chosen: str | None) -> str:
    text = f"{vendor['name']} (from {vendor['package']}), for {vendor['device_type']} devices"
    if vendor["name"] == chosen:
        return f"{text}: this machine's"
    return f"{text}: finds none of its own" if vendor["is_present"] is False else text
