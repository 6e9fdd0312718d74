"""A process that runs functions for the tests, so that many engines share one import of vLLM.

Engines cannot run in pytest's process: vLLM fixes its platform on import, and its CPU worker
replaces parts of torch.
"""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

from kvscrub.commands.supervisor import end_process_group
from tests.engines import models
from tests.engines.heap import collect_less_often
from tests.engines.scenarios import ANSWER_TOKENS

ROOT = Path(__file__).parents[2]
LOG_BYTES_SHOWN = 6000


@contextmanager
def process_group(command, **options):
    """Start a process, and in the end stop it with all that it started."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            end_process_group(process)


class Host:
    def __init__(self, process, log, engine_defaults, environment):
        self._environment = environment
        self._process, self._log = process, log
        self.models = str(log.parent)
        self.engine_defaults = engine_defaults
        self.has_gpu = "gpu_memory_utilization" in engine_defaults
        self.last_log = ""

    @classmethod
    @contextmanager
    def running(cls, environment, scratch, engine_defaults, imports=()):
        """The process imports the modules in `imports` at once, while the caller goes on."""
        log = scratch / "host.log"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            log.open("wb") as errors,
            process_group(
                [sys.executable, "-m", __name__, *imports],
                env=environment,
                cwd=ROOT,
                stderr=errors,
                **pipes,
            ) as process,
        ):
            yield cls(process, log, engine_defaults, environment)

    def model(self, name):
        """The folder of one of `models.CONFIGS`."""
        return self.run(models.folder_of, name, self.models)

    def transformers_answers(self, name, prompts, tokens=ANSWER_TOKENS):
        return self.run(models.greedy_tokens, name, self.models, prompts, tokens)

    def run(self, function, *args, environment=None, **kwargs):
        """Call a module-level function in the host, with `environment` added for that call."""
        logged_before = self._log.stat().st_size
        pickle.dump((function, args, kwargs, environment or {}), self._process.stdin)
        self._process.stdin.flush()
        try:
            result, failure = pickle.load(self._process.stdout)
        except EOFError:
            result, failure = None, "the host process died"
        self.last_log = self._log.read_bytes()[logged_before:].decode(errors="replace")
        if failure:
            raise HostError(f"{self.last_log[-LOG_BYTES_SHOWN:]}\n{failure}")
        # Recovery is on by default, and would hide from a test that poison has reached a request.
        # The same guard makes every test one for false alarms.
        named = self._environment | (environment or {})
        if "KVSCRUB_ON_NAN" not in named:
            assert "kvscrub: NaN in request" not in self.last_log, self.last_log[-LOG_BYTES_SHOWN:]
        if "KVSCRUB_VERIFY" not in named:
            assert "kvscrub: corrupt block" not in self.last_log, self.last_log[-LOG_BYTES_SHOWN:]
        return result


class HostError(Exception):
    pass


def _serve():
    collect_less_often()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for module in sys.argv[1:]:
        import_module(module)
    while sys.stdin.buffer.peek(1):
        try:
            function, args, kwargs, environment = pickle.load(sys.stdin.buffer)
            with pytest.MonkeyPatch.context() as patches:
                for name, value in environment.items():
                    patches.setenv(name, value)
                reply = function(*args, **kwargs), None
        except (Exception, pytest.fail.Exception):
            reply = None, traceback.format_exc()
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
