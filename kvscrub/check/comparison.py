"""What a command needs before it can set an engine with the plugin beside one without."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.check.interpreter import interpreter_environment
from kvscrub.check.isolation import local_environment
from kvscrub.check.job import Job
from kvscrub.check.supervisor import Engine
from kvscrub.installation import default_device, version_of, why_plugin_is_not_loaded
from kvscrub.plugin.settings import Mode, Settings

SIDES = ("stock", "kvscrub")


@dataclass(frozen=True)
class Comparison:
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

    def engine(self, side: str, program: str, *arguments: str) -> Engine:
        """One of `SIDES`, with a folder of its own. `program` names the module that runs it."""
        folder = tempfile.mkdtemp(prefix=f"{side}-", dir=self.scratch)
        job = Job(engine_flags=self.engine_flags, interpreted=self.is_interpreted, scratch=folder)
        mode = Mode.OFF if side == "stock" else self.settings.mode
        environment = local_environment(os.environ) | {
            "KVSCRUB_MODE": mode.value,
            # The program needs the scheduler in its own process. Workers may still be apart.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            # A folder named vllm or kvscrub in the current directory must not replace the package.
            "PYTHONSAFEPATH": "1",
        }
        if self.is_interpreted:
            # The interpreter is there to run the real kernels.
            environment["KVSCRUB_BACKEND"] = self.settings.backend or "cuda"
            environment = interpreter_environment(environment, Path(folder))
        return Engine(side, [program, *arguments], job, environment)


@contextmanager
def comparing(command: str, arguments: list[str]) -> Iterator[Comparison]:
    """Refuse at once whatever would only fail after an engine's start."""
    engine_flags = as_engine_flags(arguments)
    settings = Settings.from_environment()
    if settings.mode is Mode.OFF:
        raise InvalidValueError(f"KVSCRUB_MODE=off leaves nothing to {command}; unset it")
    if obstacle := why_plugin_is_not_loaded():
        raise InvalidValueError(f"cannot run the {command}: {obstacle}")
    device = default_device()
    if device.type == "cpu" and version_of("triton") is None:
        raise InvalidValueError(f"with no accelerator, the {command} needs Triton; install it")

    # As for Ctrl-C: end the engines, and remove their files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvscrub-") as scratch:
        yield Comparison(engine_flags, settings, device, Path(scratch))


def as_engine_flags(arguments: list[str]) -> list[str]:
    """Check the model, given first as `vllm serve` takes it or as `--model`, and make it a flag."""
    flags = list(arguments)
    models = [flags.pop(0)] if flags and not flags[0].startswith("-") else []
    for at in reversed(range(len(flags))):
        flag, equals, value = flags[at].partition("=")
        if flag == "--model":
            models.append(value if equals else "".join(flags[at + 1 : at + 2]))
            del flags[at : at + (1 if equals else 2)]
    if len(models) > 1:
        raise InvalidValueError(f"give one model, not {' and '.join(models)}")
    return [*flags, *(f"--model={_existing_model(model)}" for model in models)]


def _existing_model(typed: str) -> str:
    """Refuse a missing folder now, where vLLM would go looking for it on the network."""
    if not typed.strip():
        raise InvalidValueError("the model's name is empty")
    model = os.path.expanduser(typed)
    if model.startswith((".", os.sep)) and not os.path.exists(model):
        raise InvalidValueError(f"there is no model at {model}")
    return model
