"""Polls an `AsyncLLM`'s engines in the background, so that no probe or scrape waits for a step."""

import asyncio
import weakref
from time import monotonic
from types import ModuleType

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.client import engines_by_rank
from kvscrub.plugin.frontend.tenant_data import follow_other_servers
from kvscrub.plugin.frontend.watch import SECONDS_PER_ROUND, EngineWatch
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.status import WorkerStatus
from kvscrub.plugin.patching import Attachment


class Poller:
    """Ends with its `AsyncLLM`, and does not keep that alive."""

    def __init__(self, llm: AsyncLLM) -> None:
        # vLLM sets up Prometheus for several API servers only after it has loaded the plugins.
        from kvscrub.plugin.frontend.metrics import Exporter

        self._get_llm = weakref.ref(llm)
        self._exporter = Exporter()
        self._watches: dict[int, EngineWatch] = {}
        self._was_protected = False
        self.has_polled = asyncio.Event()
        # Keep the tasks, because the event loop holds only weak references to them.
        self._task = asyncio.create_task(self._poll_until_engine_ends())
        self._follower = asyncio.create_task(follow_other_servers(self._get_llm))

    @property
    def is_protected(self) -> bool:
        """Whether the engines are alive and answer, and every worker was protected when asked."""
        return self._was_protected and self._live_llm() is not None

    @property
    def may_check_finishes(self) -> bool:
        """False once it is known that no engine checks a request's blocks when it ends."""
        watches = self._watches.values()
        return not self.has_polled.is_set() or any(one.checks_finishes for one in watches)

    def workers_if_silent(self, rank: int) -> list[WorkerStatus] | None:
        """Return the last status of an engine that has stopped answering, as unprotected."""
        watch = self._watches.get(rank)
        return watch.workers if watch and watch.is_silent else None

    def _live_llm(self) -> AsyncLLM | None:
        llm = self._get_llm()
        return None if llm is None or llm.errored else llm

    async def _poll_until_engine_ends(self) -> None:
        try:
            while True:
                end_of_round = monotonic() + SECONDS_PER_ROUND
                if calls := self._ask_engines():
                    await asyncio.wait(calls, timeout=SECONDS_PER_ROUND)
                if not self._live_llm():
                    break
                self._note_answers()
                await asyncio.sleep(end_of_round - monotonic())
        except Exception:
            if self._live_llm():
                logger.exception("kvscrub has stopped polling, and reports no protection.")
        finally:
            self._stop()

    def _ask_engines(self) -> "list[asyncio.Task[object]]":
        if not (llm := self._live_llm()):
            return []
        engines = engines_by_rank(llm)
        # An engine that was scaled away never answers.
        for rank in self._watches.keys() - engines.keys():
            self._watches.pop(rank).close()
        for rank in engines.keys() - self._watches.keys():
            num_workers = llm.vllm_config.parallel_config.world_size
            self._watches[rank] = EngineWatch(rank, engines[rank], num_workers)
        return [call for watch in self._watches.values() for call in watch.ask(llm)]

    def _note_answers(self) -> None:
        is_any_in_long_call = any(watch.is_in_long_call for watch in self._watches.values())
        for watch in self._watches.values():
            watch.note_answers(is_any_in_long_call)
        by_engine = {rank: watch.workers for rank, watch in self._watches.items() if watch.is_known}
        if len(by_engine) == len(self._watches):
            self.has_polled.set()
        self._was_protected = self.has_polled.is_set() and all(
            worker["protected"] for workers in by_engine.values() for worker in workers
        )
        self._exporter.export(by_engine)

    def _stop(self) -> None:
        self._follower.cancel()
        while self._watches:
            self._watches.popitem()[1].close()
        self._was_protected = False
        self._exporter.export_unprotected()
        self.has_polled.set()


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
