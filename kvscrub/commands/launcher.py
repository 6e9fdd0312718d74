"""Checks a command's arguments, and describes its engines: one with the plugin, one without."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from kvscrub.adapters.discovery import vendor_for
from kvscrub.adapters.errors import InvalidValueError
from kvscrub.commands.installation import default_device, version_of, why_plugin_is_not_loaded
from kvscrub.commands.serve_line import as_engine_flags
from kvscrub.commands.supervisor import Engine
from kvscrub.harness.interpreter import interpreter_environment
from kvscrub.harness.isolation import local_environment
from kvscrub.harness.job import Job
from kvscrub.plugin.settings import STRICT, Mode, Settings

SIDES = ("stock", "kvscrub")


@dataclass(frozen=True)
class EngineLauncher:
    engine_flags: list[str]
    settings: Settings
    device: torch.device
    scratch: Path

    @property
    def is_interpreted(self) -> bool:
        return self.device.type == "cpu"

    @property
    def place(self) -> str:
        return "the CPU, under Triton's interpreter" if self.is_interpreted else self.device.type

    def describe_engine(self, side: str, program: str, *arguments: str) -> Engine:
        """How to start the engine for one of `SIDES`. `program` is the module that runs it."""
        folder = tempfile.mkdtemp(prefix=f"{side}-", dir=self.scratch)
        job = Job(engine_flags=self.engine_flags, interpreted=self.is_interpreted, scratch=folder)
        mode = Mode.OFF if side == "stock" else self.settings.mode
        environment = local_environment(os.environ) | {
            "KVSCRUB_MODE": mode.value,
            # The comparison needs an engine without kvscrub, and reports any limit itself.
            STRICT: "off",
            # The program needs the scheduler in its own process. Workers may have theirs.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            # A folder named vllm or kvscrub in the current directory must not replace the package.
            "PYTHONSAFEPATH": "1",
        }
        if self.is_interpreted:
            if self.settings.backend is None and vendor_for(self.device.type) is None:
                # The interpreter is there to run the real kernels.
                environment["KVSCRUB_BACKEND"] = "cuda"
            environment = interpreter_environment(environment, Path(folder))
        return Engine(side, [program, *arguments], job, environment)


@contextmanager
def launching_engines(command: str, arguments: list[str]) -> Iterator[EngineLauncher]:
    """Yield a launcher with a scratch folder. Bad input is refused before any engine starts."""
    engine_flags = as_engine_flags(arguments)
    settings = Settings.from_environment()
    if settings.mode is Mode.OFF:
        raise InvalidValueError(f"KVSCRUB_MODE=off leaves nothing to {command}; unset it")
    if reason := why_plugin_is_not_loaded():
        raise InvalidValueError(f"cannot run the {command}: {reason}")
    device = default_device()
    if device.type == "cpu" and version_of("triton") is None:
        raise InvalidValueError(f"with no accelerator, the {command} needs Triton; install it")

    # As for Ctrl-C: end the engines, and remove their files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvscrub-") as scratch:
        yield EngineLauncher(engine_flags, settings, device, Path(scratch))
