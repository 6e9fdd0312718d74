"""A worker that a test can block for a while. Import it only in an engine, as it patches torch."""

import os

from kvscrub.harness.interpreter.worker import InterpreterWorker
from kvscrub.plugin.patching import wrap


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
