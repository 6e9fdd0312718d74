"""Typed functions over a worker."""

import sys
from contextlib import AbstractContextManager, nullcontext

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import KVConnector, Worker
from kvscrub.plugin.patching import replaced


def is_cache_lent(worker: Worker) -> bool:
    """Whether a weight update has taken the memory of an extensible cache."""
    extensible = probes.EXTENSIBLE_CACHE.read(worker.model_runner)
    return extensible is not None and not extensible.physical_bytes


def worker_connector() -> KVConnector | None:
    """Return this worker's KV connector, which vLLM creates with the cache."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    return get_kv_transfer_group() if has_kv_transfer_group() else None


def allow_late_compilation() -> AbstractContextManager[None]:
    """Suspend the hook with which vLLM warns of, or refuses, Triton compilation after warm-up."""
    knobs = sys.modules.get("triton.knobs")
    return replaced(knobs.runtime, "jit_post_compile_hook", None) if knobs else nullcontext()
