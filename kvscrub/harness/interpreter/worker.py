from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from kvscrub.harness.interpreter import shims
from kvscrub.harness.interpreter.speed import speed_up_interpreter

shims.stand_in_for_device_calls()
shims.keep_decode_attention_in_one_piece()
shims.protect_arguments_from_grid_callbacks()
shims.keep_triton_kernels()
speed_up_interpreter()


class InterpreterWorker(CPUWorker):
    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        """There is no sleep mode, and so no allocator for it."""
        return nullcontext()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        shims.copy_without_pinning()
        shims.adapt_linear_attention_kernels()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with shims.cpu_tensors_as_device_tensors():
            return super().execute_model(*args, **kwargs)
