"""When this engine last used each file of a file tier, and which files have expired."""

import heapq
from collections.abc import Callable, Iterable
from math import inf

MOST_FILES_WITH_AGES = 500_000
"""Each takes about 200 bytes. The next sweep finds any others by the time of their writing."""


class FileAges:
    def __init__(self) -> None:
        self._used_at: dict[bytes, float] = {}
        self._by_age: list[tuple[float, bytes]] = []
        """A heap. A file that has been used since its time here is put back with the later one."""

    def __contains__(self, key: bytes) -> bool:
        return key in self._used_at

    def start(self, keys: Iterable[bytes], used_at: float) -> None:
        for key in keys:
            if key not in self._used_at:
                if len(self._used_at) >= MOST_FILES_WITH_AGES:
                    continue
                heapq.heappush(self._by_age, (used_at, key))
            self._used_at[key] = used_at

    def note_used(self, keys: Iterable[bytes], now: float) -> None:
        for key in filter(self._used_at.__contains__, keys):
            self._used_at[key] = now

    def oldest_use(self) -> float:
        """This can be too early."""
        return self._by_age[0][0] if self._by_age else inf

    def take_expired(
        self, before: float, most: int, is_in_transfer: Callable[[bytes], bool]
    ) -> tuple[list[bytes], bool]:
        """Return the keys of some files that were last used by then, and whether more are left."""
        expired, postponed = [], []
        while most and self.oldest_use() <= before:
            _, key = heapq.heappop(self._by_age)
            # A file that is still to be written would appear after its deletion.
            if self._used_at[key] <= before and is_in_transfer(key):
                postponed.append(key)
                continue
            most -= 1
            if self._used_at[key] > before:
                postponed.append(key)
            else:
                expired.append(key)
                del self._used_at[key]
        has_more = self.oldest_use() <= before
        for key in postponed:
            heapq.heappush(self._by_age, (self._used_at[key], key))
        return expired, has_more

    def clear(self) -> None:
        self._used_at.clear()
        self._by_age.clear()
