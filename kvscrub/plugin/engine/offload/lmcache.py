"""Records the chunks that this engine has stored in LMCache's server, or loaded from it.

The server deletes only by key, so this record is what a forget, retention and a reset go by. A key
has the salt, which the record therefore keeps until the salt's last chunk has been deleted.

One thread owns the record, and does the hashing and the calls in the order of their arrival. So no
step waits for the server, and a deletion covers every transfer that was scheduled before it.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, takewhile
from math import inf
from typing import NamedTuple

from kvscrub.plugin.compat.lmcache_server import (
    Chunk,
    Deletion,
    Servers,
    Transfer,
    transfers_in,
)
from kvscrub.plugin.compat.protocols import Request
from kvscrub.plugin.engine.ledger import tenant_of_request
from kvscrub.plugin.log import logger
from kvscrub.plugin.messages.forget import Tenant, tenant_of

MOST_CHUNKS = 500_000
"""Each takes about 250 bytes. Beyond this the oldest are deleted, as no forget would find them."""
_CHUNKS_AT_OVERFLOW = 1024
_SECONDS_BETWEEN_TRIES = 0.1
_SECONDS_BETWEEN_SWEEPS = 1
_SECONDS_AFTER_FAILURE = 60


class _Use(NamedTuple):
    tenant: Tenant
    request_id: str
    time: float


class ServerLedger:
    def __init__(self, servers: Servers, requests: Mapping[str, Request]) -> None:
        """`requests` is the scheduler's, which keeps a request until its stores have ended."""
        self._servers, self._requests = servers, requests
        self._last_use: OrderedDict[Chunk, _Use] = OrderedDict()
        """The oldest first."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kvscrub_lmcache_server")
        self._is_closed = threading.Event()
        self._has_warned, self._next_try = False, -inf

    def close(self) -> None:
        self._is_closed.set()

    def note_step(self, metadata: object) -> None:
        for transfer in transfers_in(metadata):
            # With `lazy_offload`, a store can come after its request has gone.
            request = self._requests.get(transfer.request_id)
            tenant = tenant_of_request(request) if request else tenant_of(transfer.salt)
            use = _Use(tenant, transfer.request_id, time.monotonic())
            self._thread.submit(self._record, transfer, use)

    def erase(self, tenant: Tenant | None, seconds_for_locks: float) -> Future[Deletion]:
        """With no tenant, delete everybody's chunks. What is left stays in the record."""
        return self._thread.submit(self._erase, tenant, seconds_for_locks)

    def start_sweeps(self, seconds: float) -> None:
        def sweep_until_closed() -> None:
            while not self._is_closed.wait(_SECONDS_BETWEEN_SWEEPS):
                try:
                    sweep = self._thread.submit(self._expire, seconds)
                except RuntimeError:  # The interpreter is exiting.
                    return
                sweep.result()

        name = "kvscrub_sweep_lmcache_server"
        threading.Thread(target=sweep_until_closed, name=name, daemon=True).start()

    # On the record's thread.

    def _record(self, transfer: Transfer, use: _Use) -> None:
        for chunk in self._servers.chunks_of(transfer):
            self._note_use(chunk, use)
        while len(self._last_use) > MOST_CHUNKS:
            oldest = list(islice(self._last_use, _CHUNKS_AT_OVERFLOW))
            # To wait for a server that hangs would let the steps' transfers pile up without limit.
            if time.monotonic() >= self._next_try and self._delete(oldest).error:
                self._next_try = time.monotonic() + _SECONDS_AFTER_FAILURE
            for chunk in oldest:
                self._last_use.pop(chunk, None)

    def _note_use(self, chunk: Chunk, use: _Use) -> None:
        self._last_use[chunk] = use
        self._last_use.move_to_end(chunk)

    def _erase(self, tenant: Tenant | None, seconds_for_locks: float) -> Deletion:
        """The server locks an object while it writes it to a second tier, so try for a while."""
        chunks = (chunk for chunk, use in self._last_use.items() if tenant in (None, use.tenant))
        self._has_warned = False
        deletion, deadline = self._delete(chunks), time.monotonic() + seconds_for_locks
        while deletion.left and not deletion.error and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            so_far, deletion = deletion, self._delete(deletion.left)
            deletion.num_objects += so_far.num_objects
            deletion.tiers |= so_far.tiers
        return deletion

    def _expire(self, seconds: float) -> None:
        now, expired = time.monotonic(), []
        due = takewhile(lambda entry: entry[1].time <= now - seconds, self._last_use.items())
        for chunk, use in list(due):
            # A store that is still running would land after its deletion.
            if use.request_id in self._requests:
                self._note_use(chunk, use._replace(time=now))
            else:
                expired.append(chunk)
        if expired:
            self._delete(expired)

    def _delete(self, chunks: Iterable[Chunk]) -> Deletion:
        deletion = self._servers.delete(chunks := list(chunks))
        for chunk in set(chunks) - deletion.left:
            del self._last_use[chunk]
        if deletion.error and not self._has_warned:
            logger.warning("kvscrub could not delete LMCache's objects: %s.", deletion.error)
        self._has_warned = deletion.error is not None
        return deletion
