"""Runs the suite under pytest, away from any project's configuration."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import pytest

from kvscrub.commands.conformance.suite.target import Target

_MESSAGE_LENGTH = 1000
_OPTIONS = (
    *("-c", os.devnull, "--noconftest", "--rootdir", str(Path(__file__).parents[2])),
    *("--import-mode", "importlib", "-p", "no:cacheprovider"),
    # The longer styles print each function's arguments, which may include the environment.
    *("--tb", "short", "-q", "-rs"),
    # The markers select tests in kvscrub's own CI.
    *("-W", "ignore::pytest.PytestUnknownMarkWarning"),
)


class Failure(TypedDict):
    test: str
    message: str


class Results(TypedDict):
    passed: int
    skipped: int
    failures: list[Failure]


class _Plugin:
    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self.results = Results(passed=0, skipped=0, failures=[])

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "target" in metafunc.fixturenames:
            metafunc.parametrize("target", self._targets, ids=lambda target: target.backend)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            message = report.longreprtext[-_MESSAGE_LENGTH:]
            self.results["failures"].append(Failure(test=report.nodeid, message=message))
        elif report.skipped:
            self.results["skipped"] += 1
        elif report.when == "call":
            self.results["passed"] += 1


def run_tests(
    modules: Sequence[str], targets: Sequence[Target], arguments: Sequence[str]
) -> tuple[int, Results]:
    """Return pytest's exit status, and what became of the tests."""
    plugin = _Plugin(targets)
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patches.delenv("PYTEST_ADDOPTS", raising=False)
        status = pytest.main([*_OPTIONS, *arguments, "--pyargs", *modules], plugins=[plugin])
    return status, plugin.results
