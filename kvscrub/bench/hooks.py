"""Taking kvscrub's patches off an idle in-process engine, so that it runs as stock vLLM does."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvscrub.integration.attributes import require
from kvscrub.plugin.engine.patches import PATCHES
from kvscrub.plugin.engine.startup import SCRUBBER
from kvscrub.plugin.worker.patches import run_as_stock


def core_of(llm: Any) -> Any:
    return require(llm, "llm_engine.engine_core.engine_core")


def step_until_idle(llm: Any) -> None:
    core = core_of(llm)
    while core.scheduler.has_requests() or core.batch_queue:
        llm.llm_engine.step()
        # A connector's threads need the GIL to end their stores.
        time.sleep(0.001)


@contextmanager
def as_stock_vllm(llm: Any) -> Iterator[None]:
    """No step may be in flight at either end. The front end's patches stay."""
    patches = PATCHES.get(core_of(llm))
    # Stock vLLM reuses blocks unseen, after which their checksums would be false alarms.
    forget_checksums(llm)
    patches.uninstall()
    llm.collective_rpc(run_as_stock, args=(True,))
    yield
    llm.collective_rpc(run_as_stock, args=(False,))
    patches.install()
    forget_checksums(llm)


def forget_checksums(llm: Any) -> None:
    core = core_of(llm)
    if SCRUBBER.is_set(core) and (checker := SCRUBBER.get(core).checker):
        checker.forget_all()
