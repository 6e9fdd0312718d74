"""Starts a command's engine processes, relays their progress, and leaves none running."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.commands.progress import show_progress
from kvscrub.commands.redaction import hide_secrets
from kvscrub.harness.job import Job

_SECONDS_BETWEEN_PROGRESS_LINES = 20
_SECONDS_TO_EXIT = 3
_LOG_LINES_SHOWN = 40

Message = tuple["Engine", dict[str, Any]]


class EngineFailedError(KVScrubError, RuntimeError):
    pass


@dataclass(frozen=True, eq=False)
class Engine:
    name: str
    program: list[str]
    """A module that calls `engine_process.serve`, and its arguments."""
    job: Job
    environment: dict[str, str]

    @property
    def log(self) -> Path:
        return Path(self.job["scratch"], "engine.log")


def run_side_by_side(engines: Sequence[Engine], started_at: float) -> dict[str, Any]:
    """Returns each engine's result, by name."""
    messages: SimpleQueue[Message] = SimpleQueue()
    results = {}
    doing = {engine.name: "starting" for engine in engines}
    with ExitStack() as running:
        for engine in engines:
            running.enter_context(_process_of(engine, messages))
        while doing:
            try:
                engine, message = messages.get(timeout=_SECONDS_BETWEEN_PROGRESS_LINES)
            except Empty:
                for name, text in doing.items():
                    show_progress(started_at, name, f"still {text}")
                continue
            if "progress" in message:
                doing[engine.name] = message["progress"]
                show_progress(started_at, engine.name, message["progress"])
            elif "result" in message:
                results[engine.name] = message["result"]
                del doing[engine.name]
            elif "bad_input" in message:
                raise InvalidValueError(message["bad_input"])
            elif engine.name in doing:
                raise _failure(engine, message["error"])
    return results


@contextmanager
def _process_of(engine: Engine, messages: SimpleQueue[Message]) -> Iterator[None]:
    with engine.log.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *engine.program],
            env=engine.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # A group of its own, so that one signal ends its workers too.
            start_new_session=True,
        )
    assert process.stdin is not None
    try:
        print(json.dumps(engine.job), file=process.stdin, flush=True)
        threading.Thread(target=_relay, args=(engine, process, messages), daemon=True).start()
        yield
    finally:
        end_process_group(process)
        process.wait()
        process.stdin.close()


def _relay(
    engine: Engine, process: "subprocess.Popen[str]", messages: SimpleQueue[Message]
) -> None:
    def end_leftover_workers() -> None:
        """Forked workers would hold the pipe open after the engine's death."""
        process.wait()
        end_process_group(process)

    threading.Thread(target=end_leftover_workers, daemon=True).start()
    assert process.stdout is not None
    with process.stdout:
        for line in process.stdout:
            # Anything that the interpreter prints before the engine takes over its output.
            with suppress(json.JSONDecodeError):
                messages.put((engine, json.loads(line)))
    messages.put((engine, {"error": f"its process ended with status {process.wait()}"}))


def end_process_group(process: "subprocess.Popen[str]") -> None:
    """Send SIGTERM before SIGKILL, so that Python's resource tracker can remove shared memory."""
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            process.poll()
            os.killpg(process.pid, 0)
        os.killpg(process.pid, signal.SIGKILL)


def _failure(engine: Engine, cause: str) -> EngineFailedError:
    lines = engine.log.read_text(errors="replace").splitlines()
    if any("Traceback" in line for line in lines) or cause.startswith("its process"):
        shown = "\n".join(lines[-_LOG_LINES_SHOWN:])
        print(hide_secrets(shown, engine.job["engine_flags"]), file=sys.stderr)
    return EngineFailedError(f"the {engine.name} engine failed: {cause}")
