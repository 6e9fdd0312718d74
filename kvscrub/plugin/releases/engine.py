"""What a reset needs of the engine and its memory."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kvscrub.plugin.patching import replaced


def abort_all_requests(engine: Any) -> None:
    """What `finish_requests` returns differs by release, and suits that release's sender."""
    from vllm.v1.request import RequestStatus

    aborted = engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    if send_to_callers := getattr(engine, "_send_abort_outputs", None):
        send_to_callers(aborted)


def let_weight_updates_borrow_cache(engine: Any) -> None:
    """As vLLM's own pause does with an extensible cache. Resuming takes the offer back."""
    if offer := getattr(engine, "_set_kv_cache_reclaimable", None):
        offer(True)


def is_cache_lent(worker: Any) -> bool:
    extensible = getattr(getattr(worker, "model_runner", None), "extensible_kv_cache", None)
    return extensible is not None and not extensible.physical_bytes


def compiling_on_purpose() -> AbstractContextManager[None]:
    """After its warm-up, vLLM warns of any compilation, or can be set to raise."""
    knobs = sys.modules.get("triton.knobs")
    return replaced(knobs.runtime, "jit_post_compile_hook", None) if knobs else nullcontext()
