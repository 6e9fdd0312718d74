"""What a reset needs of the engine and its memory."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kvscrub.plugin.patching import replaced


def blocks_awaiting_a_step(scheduler: Any) -> list[Any]:
    """After 0.23, with a connector, a request's blocks stay held until its last step has ended."""
    return [block for _, blocks in getattr(scheduler, "deferred_frees", ()) for block in blocks]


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
