"""One caller's pause of the engines behind an `AsyncLLM`, which ends however the caller does."""

import asyncio
from contextlib import suppress

from kvscrub.plugin.compat.protocols import AsyncLLM
from kvscrub.plugin.frontend.client import call_all_engines, call_first_engine, send_to_all_engines
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages import engine_calls
from kvscrub.plugin.messages.pause import holder_of, new_caller_id

_SECONDS_BETWEEN_TRIES = 0.02
# At least 30 s. Tries are counted, not seconds, so that the time in which this event loop is
# blocked or the engine is too busy to answer does not count against the lock's owner.
_TRIES_BEFORE_EXPIRY = 1500


class AsyncCaller:
    """Leaving its `async with` block ends its pause and releases its lock.

    A caller pauses and resumes under a lock that all API servers share, kept in the first engine.
    Without it, two engines could see a pause and a resume in different orders, and then wait for
    each other for ever.

    A caller has the lock for as long as it has a pause, except around the user's `with` block. So
    one whose lock expires is not changing the model, and its pause can be ended for it.
    """

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm, self._id = llm, new_caller_id()
        self._has_paused = False

    async def __aenter__(self) -> "AsyncCaller":
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        # In a task of its own, which goes on if the caller is cancelled.
        leaving = asyncio.create_task(self._leave())
        leaving.add_done_callback(self._leave_at_once_if_failed)
        await asyncio.wait([leaving])
        if error_type is None:
            leaving.result()

    async def acquire_lock(self) -> None:
        last_owner, tries = None, 0
        while True:
            owner = await call_first_engine(self._llm, engine_calls.acquire_lock, self._id)
            if owner == self._id:
                return
            last_owner, tries = owner, tries + 1 if owner == last_owner else 1
            if tries < _TRIES_BEFORE_EXPIRY:
                await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
            elif await call_first_engine(self._llm, engine_calls.expire_lock, owner):
                logger.warning("kvscrub ends a reset that %s did not finish.", holder_of(owner))
                await self._resume_and_release(owner)

    async def release_lock(self) -> bool:
        """Return False if the lock has expired. Otherwise no other caller will end this pause."""
        return await call_first_engine(self._llm, engine_calls.release_lock, self._id)

    async def pause(self) -> None:
        self._has_paused = True
        await call_all_engines(self._llm, engine_calls.pause, self._id)

    async def holds_pause(self) -> bool:
        return all(await call_all_engines(self._llm, engine_calls.holds_pause, self._id))

    async def _leave(self) -> None:
        if self._has_paused:
            await self.acquire_lock()
        await self._resume_and_release(self._id)

    async def _resume_and_release(self, caller_id: str) -> None:
        await call_all_engines(self._llm, engine_calls.resume, caller_id)
        await call_first_engine(self._llm, engine_calls.release_lock, caller_id)

    def _leave_at_once_if_failed(self, leaving: "asyncio.Task[None]") -> None:
        """If `_leave` did not finish, send the resume and the release without taking the lock.

        Once all tasks have been cancelled no answer arrives, so the lock cannot be awaited.
        """
        from vllm.v1.engine.exceptions import EngineDeadError

        if leaving.cancelled() or leaving.exception():
            with suppress(EngineDeadError):
                send_to_all_engines(self._llm, engine_calls.resume, self._id)
                send_to_all_engines(self._llm, engine_calls.release_lock, self._id)
