"""Runs one command of the report in a process of its own, so that a crash ends only that one."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TextIO, TypedDict

from kvscrub.commands.supervisor import end_process_group

PASSED, INTERRUPTED = "passed", "interrupted"

_LOG_LINES_KEPT = 200
_LOG_LINE_LENGTH = 500
_SECONDS_BETWEEN_PROGRESS_LINES = 30
_SECRET_NAME = re.compile(
    r"(?i)(KEYS?|TOKEN|PASS|AUTH|SALTS?|_PWD)\d*(_|$)|(API|ACCESS|AUTH)_?TOKENS"
    r"|SECRET|PASSW|PASSPHRASE|AUTHORIZATION|CREDENTIAL|COOKIE"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@|^[^/\s]*:[^/\s]*@")


class Part(TypedDict):
    outcome: str
    """`passed`, `failed`, `crashed`, `timed out`, `interrupted` or `not run`."""
    exit_status: int | None
    seconds: int
    result: object
    """What the command printed with `--json`, or None."""
    log: list[str]
    """The end of its standard error, unless it passed."""


NOT_RUN = Part(outcome="not run", exit_status=None, seconds=0, result=None, log=[])


def run_part(command: str, seconds_allowed: float, show: Callable[[str], None]) -> Part:
    started_at = time.monotonic()
    # Files, because a process that outlives the command would hold a pipe open.
    with tempfile.TemporaryDirectory(prefix="kvscrub-") as scratch:
        output, errors = Path(scratch, "output"), Path(scratch, "errors")
        with output.open("wb") as stdout, errors.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-m", "kvscrub", command, "--json"],
                # A folder named kvscrub in the current directory must not replace the package.
                env=without_secrets(os.environ) | {"PYTHONSAFEPATH": "1"},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                text=True,
                start_new_session=True,
            )
        try:
            with errors.open(errors="replace") as progress:
                outcome = _watch(process, progress, started_at + seconds_allowed, show)
        except KeyboardInterrupt:
            outcome = INTERRUPTED
        finally:
            end_process_group(process)
        log = [] if outcome == PASSED else errors.read_text(errors="replace").splitlines()
        return Part(
            outcome=outcome,
            exit_status=process.wait(),
            seconds=round(time.monotonic() - started_at),
            result=_last_object_in(output.read_text(errors="replace")),
            log=[line[:_LOG_LINE_LENGTH] for line in log[-_LOG_LINES_KEPT:]],
        )


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """No part uses the network, and one that is not given a key cannot log it."""
    return {
        name: value
        for name, value in environment.items()
        if not _SECRET_NAME.search(name) and not _URL_WITH_PASSWORD.search(value)
    }


def _watch(
    process: "subprocess.Popen[str]", progress: TextIO, deadline: float, show: Callable[[str], None]
) -> str:
    """Show each line that the process writes, and return its outcome."""
    status, unfinished, shown_at = None, "", time.monotonic()
    while status is None:
        if time.monotonic() > deadline:
            return "timed out"
        time.sleep(0.1)
        status = process.poll()
        *lines, unfinished = (unfinished + progress.read()).split("\n")
        if not lines and time.monotonic() > shown_at + _SECONDS_BETWEEN_PROGRESS_LINES:
            lines = ["still running"]
        for line in filter(str.strip, lines):
            show(line)
            shown_at = time.monotonic()
    return PASSED if status == 0 else "failed" if status > 0 else "crashed"


def _last_object_in(output: str) -> object:
    """A vendor's libraries can print their own lines around the command's."""
    with suppress(ValueError):
        return json.JSONDecoder().raw_decode(output, f"\n{output}".rindex("\n{\n"))[0]
    return None
