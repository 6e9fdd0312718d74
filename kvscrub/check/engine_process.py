"""One of the check's engines. Reads a `Job` on standard input, and writes JSON lines back.

Each line has one key: `progress`, and at the end `findings` or `error`.
"""

import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from kvscrub.adapters.errors import InvalidValueError, KVScrubError
from kvscrub.adapters.selection import vendor_of
from kvscrub.adapters.vendor import TinyHybrid
from kvscrub.check import interpreter, isolation
from kvscrub.check.findings import Findings
from kvscrub.check.job import Job
from kvscrub.installation import default_device

_TINY_WIDTH_INTERPRETED = 64
# Wide enough that an accelerator's memory does not turn into millions of blocks.
_TINY_WIDTH = 512
_TINY_MEMORY_SHARE = 0.25
_TOKENIZER_FILES = ("*token*", "vocab*", "*.model", "tekken*")


def main() -> None:
    # vLLM logs to standard output, so move that aside.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def send(**message: object) -> None:
        print(json.dumps(message), file=channel)

    job: Job = json.loads(sys.stdin.readline())
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        send(findings=_run(job, lambda text: send(progress=text)))
    except KVScrubError as error:
        send(error=str(error))
    except Exception as error:
        traceback.print_exc()
        send(error=f"{type(error).__name__}: {error}")


def _die_with_parent() -> None:
    """Standard input closes even when the check is killed with no chance to clean up."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _run(job: Job, report_progress: Callable[[str], None]) -> Findings:
    report_progress("importing vLLM")
    from vllm import LLM

    from kvscrub.check.experiment import Experiment

    engine_args = _engine_args(job)
    report_progress("starting the engine")
    isolation.rendezvous_through_files(Path(job["scratch"]))
    llm = LLM.from_engine_args(engine_args)
    try:
        return Experiment(llm, report_progress).run()
    finally:
        # An engine that the poison brought down fails here too, with nothing more to tell.
        with suppress(Exception):
            llm.llm_engine.engine_core.shutdown()


def _engine_args(job: Job) -> Any:
    """The user's flags, read by vLLM's own parser, over the check's defaults."""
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
    elif model is None:
        parser.set_defaults(gpu_memory_utilization=_TINY_MEMORY_SHARE, max_num_seqs=16)
    if model is None:
        hybrid = vendor_of(default_device().type).tiny_hybrid()
        parser.set_defaults(**hybrid.engine_defaults)
        model, overrides = _make_tiny_model(job, hybrid)
        parser.set_defaults(hf_overrides=overrides)
    parser.set_defaults(model=model, skip_tokenizer_init=_lacks_tokenizer(Path(model)))
    return EngineArgs.from_cli_args(parser.parse_args(job["engine_flags"]))


def _make_tiny_model(job: Job, hybrid: TinyHybrid) -> tuple[str, dict[str, object]]:
    from kvscrub.check.tiny_model import HYBRID_CONFIGS, overrides_for, save_random_model

    folder = Path(job["scratch"], "model")
    width = _TINY_WIDTH_INTERPRETED if job["interpreted"] else _TINY_WIDTH
    config = HYBRID_CONFIGS[hybrid.recurrent_layer](width)
    save_random_model(config, folder)
    return str(folder), overrides_for(config)


def _lacks_tokenizer(model: Path) -> bool:
    """The check sends token ids, so a folder of bare weights will do."""
    return model.is_dir() and not any(any(model.glob(name)) for name in _TOKENIZER_FILES)


if __name__ == "__main__":
    main()
