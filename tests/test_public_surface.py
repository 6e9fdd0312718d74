"""What programs can rely on since 0.1.0. A release may add to these lists, and may drop nothing.

The tests that run `check`, `bench` and a server also pin their keys, routes and metrics.
"""

import inspect
import json
import re
from importlib import metadata

import pytest
import torch
from fastapi import FastAPI

import kvscrub
from kvscrub import vendors
from kvscrub.commands.cli import main
from tests import public_keys
from tests.engines.driver import driving

SIGNATURES = {
    "audit": "(llm, *, cache_salt=None)",
    "audit_async": "(llm, *, cache_salt=None)",
    "clear_stale_decode_states": "(has_initial_states, indices, *states, backend=None)",
    "create_zeroer": "(caches, num_blocks, backend=None)",
    "empty_cache": "(llm, *, abort=False)",
    "empty_cache_async": "(llm, *, abort=False)",
    "forget": "(llm, cache_salt, *, abort=False, reason=None)",
    "forget_async": "(llm, cache_salt, *, abort=False, reason=None)",
    "reset": "(llm, *, abort=False)",
    "reset_async": "(llm, *, abort=False)",
    "status": "(llm)",
    "status_async": "(llm)",
    "CacheView": "(tensor, block_dim=0, rows_per_block=None)",
    "KVBlockZeroer.zero_block_ids": "(self, block_ids)",
    "KVBlockZeroer.clear_stale_states": "(self, has_initial_states, indices)",
    "KVBlockZeroer.clear_all": "(self)",
    "KVBlockZeroer.dirty_block_ids": "(self)",
    "KVBlockZeroer.warmup": "(self)",
    "KVBlockZeroer.close": "(self)",
    "AscendKVBlockZeroer": "(device, pin_memory)",
    "AscendKVBlockZeroer.init_meta": (
        "(self, attn_groups_iter, kernel_block_sizes, cache_dtype, runner_only_attn_layers, "
        "static_forward_context)"
    ),
    "AscendKVBlockZeroer.zero_block_ids": "(self, block_ids)",
    "AscendKVBlockZeroer.warmup": "(self, num_kv_blocks)",
}
_ON_SERVERS = {"--json", "--timeout", "--api-key-file"}
_SALT = {"--salt-file", "--salt-env"}
_ERASURE = {"--admin-key-file", "--abort", "--allow-unreached"}
FLAGS = {
    "check": {"--json"},
    "bench": {
        "--json",
        "--only",
        "--memory-gib",
        "--end-to-end",
        "--shapes",
        "--rounds",
        "--seconds",
        "--each-setting",
    },
    "conformance": {"--json", "--device"},
    "report": {"--json", "--output", "--only", "--timeout"},
    "info": {"--json"},
    "status": _ON_SERVERS | {"--ready"},
    "audit": _ON_SERVERS | _SALT | {"--admin-key-file"},
    "reset": _ON_SERVERS | _ERASURE,
    "forget": _ON_SERVERS | _SALT | _ERASURE | {"--reason"},
}
SETTINGS = {
    "KVSCRUB_STRICT": {"off", "0", "false", "no"},
    "KVSCRUB_MODE": {"allocate", "free", "off"},
    "KVSCRUB_BACKEND": {"cuda", "rocm", "ascend-310p", "ascend", "torch"},
    "KVSCRUB_RETENTION": {"300", "90s", "5m", "1.5 h"},
    "KVSCRUB_VERIFY": {"on", "off"},
    "KVSCRUB_SCRUB_PERIOD": {"60", "10m", "off"},
    "KVSCRUB_ON_UPDATE": {"invalidate", "keep"},
    "KVSCRUB_DRAFT_GROUPS": {"auto", "on", "off"},
    "KVSCRUB_ASCEND_ATTENTION": {"auto", "all", "needed"},
}
ENTRY_POINTS = {
    ("console_scripts", "kvscrub"),
    ("vllm.general_plugins", "kvscrub"),
    ("vllm.endpoint_plugins", "kvscrub_routes"),
    ("kvscrub.vendors", "ascend"),
    ("kvscrub.vendors", "cuda"),
}
# What a vendor's package passes to each of these, in order.
FOR_VENDORS = {
    "Backend": ["name", "unavailable_reason", "load", "own_tests"],
    "Choice": ["backend", "reason"],
    "Vendor": ["device_type", "backends", "choose", "is_present", "overrides", "integration"],
    "Integration": ["settings", "load_runner_adapter", "safe_cache_classes"],
    "KVBlockZeroer": ["backend", "layout"],
    "RunnerAdapter": ["runner", "specs", "rebound_layers"],
    "RunnerZeroer": ["parts"],
}
ROUTES = {
    ("get", "/kvscrub/health"),
    ("get", "/kvscrub/ready"),
    ("get", "/v1/kvscrub/status"),
    ("get", "/v1/kvscrub/audit"),
    ("post", "/v1/kvscrub/audit"),
    ("post", "/v1/kvscrub/forget"),
    ("post", "/v1/kvscrub/reset"),
}


def test_the_exported_names():
    assert set(kvscrub.__all__) == {name.partition(".")[0] for name in SIGNATURES} | {
        "KVScrubError"
    }


@pytest.mark.parametrize(("name", "expected"), SIGNATURES.items())
def test_a_signature(name, expected):
    owner, _, method = name.partition(".")
    function = getattr(kvscrub, owner)
    function = getattr(function, method) if method else function
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    assert str(inspect.Signature(bare)) == expected
    is_awaited = name in ("audit_async", "forget_async", "reset_async", "status_async")
    assert inspect.iscoroutinefunction(function) == is_awaited


def test_what_a_vendor_can_rely_on():
    assert set(vendors.__all__) == {*FOR_VENDORS, "Layout", "UnsupportedDeviceError"}
    for name, expected in FOR_VENDORS.items():
        parameters = inspect.signature(getattr(vendors, name)).parameters.values()
        assert [
            p.name for p in parameters if p.name in expected or p.default is p.empty
        ] == expected
    assert vendors.RunnerAdapter.__abstractmethods__ == {"cache_views", "create_zeroer", "install"}
    assert vendors.KVBlockZeroer.__abstractmethods__ == {
        *("_zero_blocks", "_zero_all_blocks", "_flag_dirty_blocks", "_compile", "_release")
    }


def test_the_zeroers_attributes():
    zeroer = kvscrub.create_zeroer(torch.ones(4, 2), 4)
    assert (zeroer.backend, zeroer.num_blocks, zeroer.bytes_per_block) == ("torch", 4, 8)
    drop_in = kvscrub.AscendKVBlockZeroer(torch.device("cpu"), True)
    assert (drop_in.device.type, drop_in.pin_memory, drop_in.enabled) == ("cpu", True, True)


@pytest.mark.parametrize(("command", "flags"), FLAGS.items())
def test_a_commands_flags(capsys, command, flags):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert (
        set(re.findall(r"^  (?:-\w.*?, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
        >= flags
    )


@pytest.mark.parametrize(("variable", "values"), SETTINGS.items())
def test_a_settings_values(monkeypatch, variable, values):
    monkeypatch.delenv("KVSCRUB_MODE", raising=False)
    for value in values:
        monkeypatch.setenv(variable, value)
        assert main(["info"]) == 0
    monkeypatch.setenv(variable, "misspelt")
    assert main(["info"]) == 2, "the variable is no longer read"


def test_the_keys_of_info(capsys):
    assert main(["info", "--json"]) == 0
    public_keys.assert_has_keys(json.loads(capsys.readouterr().out), public_keys.INFO)


def test_the_entry_points_and_routes():
    entries = metadata.distribution("kvscrub").entry_points
    loaded = {(entry.group, entry.name): entry.load() for entry in entries}
    assert loaded.keys() >= ENTRY_POINTS

    loaded["vllm.endpoint_plugins", "kvscrub_routes"]().attach_router(app := FastAPI())
    paths = app.openapi()["paths"]
    assert {(method, path) for path in paths for method in paths[path]} >= ROUTES


def status_and_audit_of_a_poisoned_engine(model, options):
    with driving(model, options) as engine:
        engine.start("running", [5, 6], 4)
        engine.checker.poison()
        audit = kvscrub.audit(engine.llm)
        (of_worker,) = engine.llm.collective_rpc("kvscrub_status")
        # Only the engine knows about checksums and salts.
        of_engine = ("details", "verify", "verified_blocks", "corrupt_blocks")
        of_engine += ("settings", "unsalted_requests")
        assert of_worker | {key: engine.status[key] for key in of_engine} == engine.status
        assert engine.llm.collective_rpc("clear_kv_cache") == [None]
        assert kvscrub.status(engine.llm.llm_engine) == [engine.status], "an LLMEngine will do"
        return engine.status, audit


def test_the_keys_of_status_and_audit_and_the_workers_methods(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    status, audit = cpu_host.run(status_and_audit_of_a_poisoned_engine, *arguments)
    public_keys.assert_has_keys(status, public_keys.WORKER_STATUS)
    public_keys.assert_has_keys(audit, public_keys.AUDIT)
