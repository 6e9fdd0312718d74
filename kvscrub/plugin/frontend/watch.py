"""What the front end knows of one engine: its workers' last status, and whether it still answers.

A poll stays open until it is answered, and no other is sent meanwhile. While it is late, the engine
is asked for heartbeats, also one at a time. An engine is *silent* when it has for a minute neither
answered the poll, nor said in a heartbeat that it is paused or busy on purpose.
"""

import asyncio
from math import inf
from time import monotonic

from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.client import start_engine_call
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.heartbeat import Heartbeat
from kvscrub.plugin.messages.status import WorkerStatus, status_when_off
from kvscrub.plugin.registration import is_registered

SECONDS_PER_ROUND = 1
_SECONDS_UNTIL_SILENT = 60
# The engine logs a traceback for each call that fails.
_SECONDS_AFTER_FAILURE = 30


class EngineWatch:
    """In each round, call `ask`, give its answers some time, and then call `note_answers`."""

    def __init__(self, rank: int, engine: bytes, num_workers: int) -> None:
        self._rank, self._engine = rank, engine
        self._workers = [status_when_off(worker) for worker in range(num_workers)]
        self._answered_at = monotonic()
        self._has_failed = False
        # Without the plugin, an engine has none of kvscrub's calls, and is known to be off.
        self._has_answered = not is_registered()
        self._next_poll = monotonic() if is_registered() else inf
        self._poll: asyncio.Task[list[WorkerStatus]] | None = None
        self._heartbeat: asyncio.Task[Heartbeat] | None = None
        self._rounds_without_answer = 0
        """Rounds are counted, not seconds, so that a blocked event loop blames no engine."""

    @property
    def is_silent(self) -> bool:
        return self._rounds_without_answer * SECONDS_PER_ROUND >= _SECONDS_UNTIL_SILENT

    @property
    def is_known(self) -> bool:
        """False while a new engine still has time for its first answer."""
        return self._has_answered or self.is_silent

    @property
    def is_in_long_call(self) -> bool:
        heartbeat = self._new_heartbeat()
        return heartbeat is not None and heartbeat["is_in_long_call"]

    @property
    def checks_finishes(self) -> bool:
        return self._workers[0]["verify"] == "on"

    @property
    def workers(self) -> list[WorkerStatus]:
        """The last status, in which no worker is protected if the engine no longer gives one."""
        workers = [_aged(worker, monotonic() - self._answered_at) for worker in self._workers]
        if self.is_silent:
            limit = f"engine {self._rank} has not answered for {_SECONDS_UNTIL_SILENT} s or more"
        elif self._has_failed:
            limit = f"engine {self._rank} could not give its status"
        else:
            return workers
        return [
            {
                **worker,
                "protected": False,
                "limits": [*worker["limits"], limit],
                "cached_blocks": None,
                "oldest_cached_seconds": None,
            }
            for worker in workers
        ]

    def ask(self, llm: AsyncLLM) -> "list[asyncio.Task[object]]":
        """Send a poll, or a heartbeat if the poll is late. Return the calls that are open."""
        if self._poll is None:
            if monotonic() >= self._next_poll:
                self._poll = start_engine_call(llm, self._engine, engine_calls.recent_status)
        elif self._heartbeat is None:
            self._heartbeat = start_engine_call(llm, self._engine, engine_calls.heartbeat)
        return self._open_calls()

    def note_answers(self, is_any_in_long_call: bool) -> None:
        was_silent, heartbeat = self.is_silent, self._new_heartbeat()
        if self._heartbeat and self._heartbeat.done():
            self._heartbeat = None
        if self._poll and self._poll.done():
            self._note_status(self._poll)
            self._poll = None
        is_excused = heartbeat and (heartbeat["is_paused"] or heartbeat["is_in_long_call"])
        if self._poll is None or is_excused:
            self._rounds_without_answer = 0
        elif heartbeat and is_any_in_long_call:
            pass  # Engines that share a model's experts step together, so this one may be waiting.
        else:
            self._rounds_without_answer += 1

        if self.is_silent and not was_silent:
            logger.warning(
                "kvscrub reports engine %d as NOT protected, because it has not answered for %d s. "
                "Its process or one of its workers may be frozen or hung.",
                self._rank,
                _SECONDS_UNTIL_SILENT,
            )
        elif was_silent and not self.is_silent:
            logger.info("kvscrub: engine %d answers again.", self._rank)

    def close(self) -> None:
        for call in self._open_calls():
            call.cancel()

    def _open_calls(self) -> "list[asyncio.Task[object]]":
        return [call for call in (self._poll, self._heartbeat) if call]

    def _new_heartbeat(self) -> Heartbeat | None:
        call = self._heartbeat
        return call.result() if call and call.done() and not call.exception() else None

    def _note_status(self, poll: "asyncio.Task[list[WorkerStatus]]") -> None:
        error = poll.exception()
        self._has_answered, self._has_failed = True, error is not None
        if error is None:
            self._workers, self._answered_at = poll.result(), monotonic()
        else:
            logger.warning("kvscrub could not get the status of engine %d: %r", self._rank, error)
            self._next_poll = monotonic() + _SECONDS_AFTER_FAILURE


def _aged(worker: WorkerStatus, seconds: float) -> WorkerStatus:
    """An engine that is stuck in a call gives no status, while its pauses and blocks grow older."""
    oldest = worker["oldest_cached_seconds"]
    return {
        **worker,
        "pauses": [{**pause, "seconds": pause["seconds"] + seconds} for pause in worker["pauses"]],
        "oldest_cached_seconds": None if oldest is None else oldest + seconds,
    }
