"""A `worker_cls` for two workers, of which one is as on a node where kvscrub is not installed."""

from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvscrub.harness.interpreter.worker import InterpreterWorker


class SecondWithoutPlugin(InterpreterWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.rank == 1:
            for name in [name for name in vars(WorkerWrapperBase) if "kvscrub" in name]:
                delattr(WorkerWrapperBase, name)
