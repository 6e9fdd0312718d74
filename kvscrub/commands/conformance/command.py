"""`kvscrub conformance`: the suite, with each back end that this machine's device can be given."""

import json
import sys
from contextlib import redirect_stdout

import pytest
import torch

from kvscrub.adapters.errors import InvalidValueError, describe
from kvscrub.adapters.selection import backend_for, backends_of
from kvscrub.commands.conformance.session import run_tests
from kvscrub.commands.conformance.suite.target import Target
from kvscrub.commands.installation import default_device
from kvscrub.plugin.settings import Settings

_SUITE = "kvscrub.commands.conformance.suite"


def run_conformance(typed_device: str | None, pytest_arguments: list[str], as_json: bool) -> int:
    """Returns 0 if no test fails, and 1 if one does."""
    named = Settings.from_environment().backend
    device = default_device() if typed_device is None else _usable_device(typed_device)
    backends, modules = plan_tests(device, named)
    backend_for(device, named).configure_as_in_server()
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        print(f"Testing on {device}: {', '.join(backends)}", flush=True)
        targets = [Target(backend, str(device)) for backend in backends]
        status, results = run_tests(modules, targets, pytest_arguments)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        cause = pytest.ExitCode(status).name.lower().replace("_", " ")
        raise InvalidValueError(f"the suite did not run to its end; pytest says: {cause}")
    if as_json:
        print(json.dumps({"device": str(device), "backends": backends, **results}, indent=2))
    return int(status)


def plan_tests(device: torch.device, named: str | None) -> tuple[list[str], list[str]]:
    """Return the back ends to test, first the one that a server would use, and the test modules."""
    backends = [backend_for(device, named)]
    backends += [each for each in backends_of(device.type) if not each.unavailable_reason(device)]
    modules = [_SUITE, *(each.own_tests for each in backends if each.own_tests)]
    return [*dict.fromkeys(each.name for each in backends)], [*dict.fromkeys(modules)]


def _usable_device(typed: str) -> torch.device:
    try:
        device = torch.device(typed.strip().lower())
        torch.empty(1, device=device)
    # torch raises several kinds, depending on what is missing.
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InvalidValueError(f"cannot use the device {describe(typed)}: {cause}") from None
    return device
