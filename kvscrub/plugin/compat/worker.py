"""Typed functions over a worker."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import KVConnector, Worker
from kvscrub.plugin.patching import replaced

T = TypeVar("T")


def is_cache_lent(worker: Worker) -> bool:
    """Whether a weight update has taken the memory of an extensible cache."""
    extensible = probes.EXTENSIBLE_CACHE.read(worker.model_runner)
    return extensible is not None and not extensible.physical_bytes


def worker_connector() -> KVConnector | None:
    """Return this worker's KV connector, which vLLM creates with the cache."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    return get_kv_transfer_group() if has_kv_transfer_group() else None


def answer_later(get_answer: Callable[[], T]) -> T:
    """Return a placeholder, which vLLM replaces with `get_answer()` before it answers the call.

    The call must have `non_block`. With asynchronous scheduling, the worker goes on to the next
    step while `get_answer` waits for the device.
    """
    return cast(T, _later_answer_class()(get_answer))


@functools.cache
def _later_answer_class() -> Callable[[Callable[[], object]], object]:
    from vllm.v1.outputs import AsyncModelRunnerOutput

    class LaterAnswer(AsyncModelRunnerOutput):
        def __init__(self, get_answer: Callable[[], object]) -> None:
            self._get_answer = get_answer

        def get_output(self) -> object:
            return self._get_answer()

        def get_kv_connector_output(self) -> None:
            return None

    return LaterAnswer


def allow_late_compilation() -> AbstractContextManager[None]:
    """Suspend the hook with which vLLM warns of, or refuses, Triton compilation after warm-up."""
    knobs = sys.modules.get("triton.knobs")
    return replaced(knobs.runtime, "jit_post_compile_hook", None) if knobs else nullcontext()
