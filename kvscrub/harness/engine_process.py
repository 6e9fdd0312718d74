"""An engine under the supervisor. Reads a `Job` on standard input, and writes JSON lines back.

Each line has one key: `progress`, and at the end `result` or `error`.
"""

import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.harness import interpreter, isolation
from kvscrub.harness.job import Job

Report = Callable[[str], None]
DefaultModel = Callable[[Job], dict[str, Any]]
"""Makes a model for a job whose flags name none. Returns its engine options, `model` among them."""

_TOKENIZER_FILES = ("*token*", "vocab*", "*.model", "tekken*")


def serve(run: Callable[[Job, Report], object]) -> None:
    # vLLM logs to standard output, so move that aside.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def send(**message: object) -> None:
        print(json.dumps(message), file=channel)

    job: Job = json.loads(sys.stdin.readline())
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        send(result=run(job, lambda text: send(progress=text)))
    except KVScrubError as error:
        send(error=str(error))
    except Exception as error:
        traceback.print_exc()
        send(error=f"{type(error).__name__}: {error}")


@contextmanager
def running_engine(job: Job, default_model: DefaultModel, report: Report) -> Iterator[Any]:
    report("importing vLLM")
    from vllm import LLM

    arguments = engine_args(job, default_model)
    report("starting the engine")
    isolation.rendezvous_through_files(Path(job["scratch"]))
    llm = LLM.from_engine_args(arguments)
    try:
        yield llm
    finally:
        # A crashed engine fails here too, and that error would hide the first.
        with suppress(Exception):
            llm.llm_engine.engine_core.shutdown()


def engine_args(job: Job, default_model: DefaultModel) -> Any:
    """The user's flags, read by vLLM's own parser, over the command's defaults."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise InvalidValueError(f"vLLM does not take these engine flags: {message}")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = refuse
    parser.set_defaults(model=None)
    # A file given with --config can name the model too.
    model = parser.parse_args(job["engine_flags"]).model
    if job["interpreted"]:
        parser.set_defaults(**interpreter.ENGINE_DEFAULTS)
    options = default_model(job) if model is None else {"model": model}
    parser.set_defaults(**options, skip_tokenizer_init=_lacks_tokenizer(Path(options["model"])))
    return EngineArgs.from_cli_args(parser.parse_args(job["engine_flags"]))


def _die_with_parent() -> None:
    """Kill this process group when standard input closes, as it does even after a SIGKILL."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _lacks_tokenizer(model: Path) -> bool:
    """Whether a model's folder has no tokenizer. None is needed, since requests are token ids."""
    return model.is_dir() and not any(any(model.glob(name)) for name in _TOKENIZER_FILES)
