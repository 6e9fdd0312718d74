"""`kvscrub check`: the same experiment on an engine without the plugin and on one with it."""

import json
import os
import signal
import tempfile
import time
from pathlib import Path

from kvscrub.adapters.errors import InvalidValueError
from kvscrub.adapters.selection import vendor_of
from kvscrub.check.findings import Findings, is_clean
from kvscrub.check.interpreter import interpreter_environment
from kvscrub.check.isolation import local_environment
from kvscrub.check.job import Job
from kvscrub.check.report import render
from kvscrub.check.supervisor import Engine, run_side_by_side
from kvscrub.installation import default_device, version_of, why_plugin_is_not_loaded
from kvscrub.plugin.settings import Mode, Settings


def run_check(arguments: list[str], as_json: bool) -> int:
    """Print the comparison. Returns 0 if the kvscrub column is clean, and 1 if it is not."""
    started_at = time.monotonic()
    engine_flags = as_engine_flags(arguments)
    settings = Settings.from_environment()
    if settings.mode is Mode.OFF:
        raise InvalidValueError("KVSCRUB_MODE=off leaves nothing to check; unset it")
    if obstacle := why_plugin_is_not_loaded():
        raise InvalidValueError(f"cannot run the check: {obstacle}")
    device = default_device()
    interpreted = device.type == "cpu"
    if interpreted and version_of("triton") is None:
        raise InvalidValueError("with no accelerator, the check needs Triton; install it")

    # As for Ctrl-C: end the engines, and remove their files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvscrub-") as scratch:
        engines = []
        for name, mode in (("stock", Mode.OFF), ("kvscrub", settings.mode)):
            folder = Path(scratch, name)
            folder.mkdir()
            job = Job(engine_flags=engine_flags, interpreted=interpreted, scratch=str(folder))
            engines.append(Engine(name, job, _environment(job, mode, settings.backend)))
        findings: dict[str, Findings] = {}
        # An engine may take all of an accelerator's memory, so there they take turns.
        for batch in [engines] if interpreted else [[engine] for engine in engines]:
            findings |= run_side_by_side(batch, started_at)

    clean = is_clean(findings["kvscrub"])
    model = findings["kvscrub"]["model"]
    if as_json:
        context = {"vllm": version_of("vllm"), "device": device.type}
        print(json.dumps({"clean": clean, **context, **findings}, indent=2))
    else:
        where = "the CPU, under Triton's interpreter" if interpreted else device.type
        tiny_model = f"A tiny {vendor_of(device.type).tiny_hybrid().recurrent_layer} hybrid"
        name = tiny_model if Path(model).is_relative_to(scratch) else model
        subject = f"{name} with vLLM {version_of('vllm')} on {where}"
        print(render(subject, findings["stock"], findings["kvscrub"]))
    return 0 if clean else 1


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


def _environment(job: Job, mode: Mode, backend: str | None) -> dict[str, str]:
    environment = local_environment(os.environ) | {
        "KVSCRUB_MODE": mode.value,
        # The experiment needs the scheduler in its own process. Workers may still be apart.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # A folder named vllm or kvscrub in the current directory must not replace the package.
        "PYTHONSAFEPATH": "1",
    }
    if job["interpreted"]:
        # The interpreter is there to run the real kernels.
        environment["KVSCRUB_BACKEND"] = backend or "cuda"
        return interpreter_environment(environment, Path(job["scratch"]))
    return environment
