"""Ways to stop an engine or a worker for a while, and to let it go on."""

import os
import signal
from contextlib import contextmanager

from kvscrub.harness.interpreter.worker import InterpreterWorker
from kvscrub.plugin.patching import wrap

WORKER = f"{__name__}.BlockingWorker"


class BlockingWorker(InterpreterWorker):
    """Keeps its memory in sleep. It needs an `Inspector`."""

    def sleep(self, level=1):
        pass

    def wake_up(self, tags=None):
        pass

    def process_ids(self):
        """This worker's, and with the `mp` executor its engine's."""
        return os.getpid(), os.getppid()

    def block_next_call(self, method, path):
        """That call creates the file, and goes on when the file is removed."""

        def block_then_call(original, *args, **kwargs):
            delattr(self, method)
            self.block_while_file_exists(path)
            return original(*args, **kwargs)

        wrap(self, method, block_then_call)


@contextmanager
def frozen(process_id):
    os.kill(process_id, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process_id, signal.SIGCONT)
