"""Polls an `AsyncLLM`'s engines in the background, so that no probe or scrape waits for a step."""

import asyncio
import weakref
from types import ModuleType

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.status import status_by_engine
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.patching import Attachment

_INTERVAL_SECONDS = 1
_INTERVAL_AFTER_FAILURE_SECONDS = 30
# An engine that is being scaled away never answers.
_TIMEOUT_SECONDS = 60


class Poller:
    """Ends with its `AsyncLLM`, and does not keep that alive."""

    def __init__(self, llm: AsyncLLM) -> None:
        # vLLM sets up Prometheus for several API servers only after it has loaded the plugins.
        from kvscrub.plugin.frontend.metrics import Exporter

        self._get_llm = weakref.ref(llm)
        # Prometheus adds up the counters of all API servers, so only the first one exports.
        self._exporter = None if llm.engine_core.client_index else Exporter()
        self._was_protected = False
        self.has_polled = asyncio.Event()
        # Keep the task, because the event loop holds only a weak reference to it.
        self._task = asyncio.create_task(self._poll_until_engine_ends())

    @property
    def is_protected(self) -> bool:
        """Whether the engines are alive, and every worker was protected at the last poll."""
        return self._was_protected and self._live_llm() is not None

    def _live_llm(self) -> AsyncLLM | None:
        llm = self._get_llm()
        return None if llm is None or llm.errored else llm

    async def _poll_until_engine_ends(self) -> None:
        while self._live_llm():
            try:
                await asyncio.wait_for(self._poll(), _TIMEOUT_SECONDS)
                interval = _INTERVAL_SECONDS
            except asyncio.TimeoutError:
                # A long step or a weight update does not end the protection.
                continue
            except Exception as error:
                if self._live_llm():
                    logger.warning("kvscrub could not get the engines' status: %r", error)
                self._set_unprotected()
                interval = _INTERVAL_AFTER_FAILURE_SECONDS
            self.has_polled.set()
            await asyncio.sleep(interval)
        self._set_unprotected()
        self.has_polled.set()

    async def _poll(self) -> None:
        if llm := self._live_llm():
            by_engine = await status_by_engine(llm, engine_calls.recent_status)
            workers = [worker for workers in by_engine.values() for worker in workers]
            self._was_protected = all(worker["protected"] for worker in workers)
            if self._exporter:
                self._exporter.export(by_engine)

    def _set_unprotected(self) -> None:
        self._was_protected = False
        if self._exporter:
            self._exporter.export_unprotected()


_POLLER: Attachment[Poller] = Attachment("poller")


def poller_of(llm: AsyncLLM) -> Poller:
    """The first call starts it, and needs a running event loop."""
    if not _POLLER.is_set(llm):
        _POLLER.set(llm, Poller(llm))
    return _POLLER.get(llm)


def patch_async_llm(module: ModuleType) -> None:
    """Start polling when an `AsyncLLM` starts its own background task: in a server, at once."""
    run_output_handler = require(module, "AsyncLLM._run_output_handler")

    def poll_then_run(llm: AsyncLLM) -> None:
        poller_of(llm)
        run_output_handler(llm)

    module.AsyncLLM._run_output_handler = poll_then_run
