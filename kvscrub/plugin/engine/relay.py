"""Passes a forget or a reset from one API server to the others, which have data of their own.

API servers have no channel to each other, and an engine can only answer calls. So each server
keeps a call to the first engine open, which is answered when there is something to drop. Its next
call confirms that it has done so.
"""

from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvscrub.plugin.messages.forget import Tenant

_MOST_QUEUED = 1024


@dataclass
class _Erasure:
    tenant: Tenant | None
    num_unconfirmed: int
    confirmed: Future[bool] = field(default_factory=Future)


class Relay:
    def __init__(self) -> None:
        self._queues: defaultdict[int, deque[_Erasure]] = defaultdict(deque)
        """By API server. The first entry is the one that it is working on."""
        self._open_calls: dict[int, Future[Tenant | None]] = {}

    def announce(self, tenant: Tenant | None, servers: list[int]) -> bool | Future[bool]:
        if any(len(self._queues[server]) >= _MOST_QUEUED for server in servers):
            return False
        erasure = _Erasure(tenant, len(servers))
        for server in servers:
            self._queues[server].append(erasure)
            if call := self._open_calls.pop(server, None):
                call.set_result(tenant)
        return erasure.confirmed

    def next_erasure(
        self, server: int, has_done_last: bool
    ) -> Tenant | Future[Tenant | None] | None:
        queue = self._queues[server]
        if has_done_last:
            done = queue.popleft()
            done.num_unconfirmed -= 1
            if not done.num_unconfirmed:
                done.confirmed.set_result(True)
        if queue:
            return queue[0].tenant
        call = self._open_calls[server] = Future()
        return call
