"""`kvscrub report`. This process imports no torch, so a faulty device cannot stop it."""

import json
import os
import platform
import signal
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import TypedDict

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.installation import installed_versions
from kvscrub.commands.progress import show_progress
from kvscrub.commands.report.parts import INTERRUPTED, NOT_RUN, PASSED, Part, run_part
from kvscrub.commands.tables import labelled


class Report(TypedDict):
    started: str
    platform: str
    device: str | None
    """With the chip's name, from `info`."""
    versions: dict[str, str | None]
    parts: dict[str, Part]


def run_report(commands: Sequence[str], typed_path: str | None, minutes: int, as_json: bool) -> int:
    """Returns 0 if `info` and each of the commands pass, and 1 if not."""
    now, started_at = datetime.now(timezone.utc), time.monotonic()
    path = _create(f"kvscrub-report-{now:%Y%m%d-%H%M%S}.json" if typed_path is None else typed_path)
    parts = dict.fromkeys(["info", *commands], NOT_RUN)
    report = Report(
        started=now.isoformat(timespec="seconds"),
        platform=platform.platform(),
        device=None,
        versions=installed_versions(),
        parts=parts,
    )

    # As for Ctrl-C: end the part that is running, and keep what there is.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup a closed terminal must not stop it.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    for command in parts:
        show = partial(show_progress, started_at, command)
        show("starting")
        part = parts[command] = run_part(command, 60 * minutes, show)
        if command == "info" and isinstance(part["result"], dict):
            report["device"] = part["result"]["device"]
        # After each part, in case the next one takes the machine down.
        path.write_text(json.dumps(report, indent=2) + "\n")
        show(part["outcome"])
        if part["outcome"] == INTERRUPTED:
            break

    print(json.dumps(report, indent=2) if as_json else _render(report, path))
    outcomes = {part["outcome"] for part in parts.values()}
    if INTERRUPTED in outcomes:
        raise KeyboardInterrupt
    return 0 if outcomes == {PASSED} else 1


def _create(typed: str) -> Path:
    """Make the empty file now, so that a bad path costs no time. It replaces nothing."""
    path = os.path.expanduser(typed)
    try:
        open(path, "x").close()
    except OSError as error:
        raise InvalidValueError(f"cannot write the report to {typed!r}: {error.strerror}") from None
    return Path(path).absolute()


def _render(report: Report, path: Path) -> str:
    rows = [
        ("Device", report["device"] or "unknown"),
        *((command.capitalize(), part["outcome"]) for command, part in report["parts"].items()),
        ("Report", str(path)),
    ]
    return labelled(rows, label_width=13)
