"""A port whose runner has vLLM's attribute for a zeroer, and never calls it."""

from kvscrub.harness.interpreter.worker import InterpreterWorker
from tests.engines.inspector import Inspector


class LastRankNeverClears(InterpreterWorker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        if self.rank == self.parallel_config.world_size - 1:
            Inspector.stop_clearing(self)
