"""Chooses the blocks that the background check reads next, and when."""

from collections import defaultdict
from math import inf
from time import monotonic

import numpy as np

from kvscrub.plugin.engine.checksums.checks import Span
from kvscrub.plugin.engine.checksums.table import NOT_FINAL, ChecksumTable
from kvscrub.plugin.engine.ledger import Ledger

SHARE_OF_DEVICE = 0.003
_LEAST_SECONDS_PER_BLOCK = 0.5e-6
"""The engine's own time for a block, which is more than the device's if blocks are small."""
_SECONDS_BETWEEN_ROUNDS = 0.05
"""This makes a round long enough for its launch not to count."""
_MOST_SECONDS_TO_MAKE_UP_FOR = 10
"""At the default share, no round then keeps a request waiting for more than 30 ms."""


class Background:
    """Reads every final block in turn. A pass begins with the blocks that requests hold."""

    def __init__(
        self,
        ledger: Ledger,
        table: ChecksumTable,
        period: float | None,
        seconds_per_block: float,
        seconds_when_idle: float,
    ) -> None:
        """With no `period`, a pass is as short as the share of the device's time allows."""
        self._ledger, self._table, self._period = ledger, table, period
        self._blocks_per_second = SHARE_OF_DEVICE / max(seconds_per_block, _LEAST_SECONDS_PER_BLOCK)
        self._seconds_when_idle = min(seconds_when_idle, (period or inf) / 2)
        self._rest_of_pass = np.empty(0, np.int64)
        self._last_round = self.next_round = monotonic()
        """A busy engine adds a round to the first step after `next_round`."""

    def seconds_until_idle_round(self) -> float:
        seconds = max(self.next_round, self._last_round + self._seconds_when_idle) - monotonic()
        return inf if seconds <= 0 and self._table.group_array.max() == NOT_FINAL else seconds

    def take_round(self) -> list[Span]:
        """Return the blocks whose turn has come since the last round."""
        now = monotonic()
        if not len(self._rest_of_pass):
            self._begin_pass()
        seconds = min(now - self._last_round, _MOST_SECONDS_TO_MAKE_UP_FOR)
        count = max(1, round(seconds * self._blocks_per_second))
        block_ids, self._rest_of_pass = self._rest_of_pass[:count], self._rest_of_pass[count:]
        self._last_round = now
        self.next_round = now + max(_SECONDS_BETWEEN_ROUNDS, 1 / self._blocks_per_second)

        table, blocks, by_group = self._table, self._ledger.pool.blocks, defaultdict(list)
        for block_id in block_ids.tolist():
            if table.is_final_and_live(blocks[block_id]):
                by_group[table.groups[block_id]].append(block_id)
            else:
                table.unmark(block_id)
        return [Span("scrub", group, ids) for group, ids in by_group.items()]

    def _begin_pass(self) -> None:
        final = np.flatnonzero(self._table.group_array != NOT_FINAL)
        is_only_cached = self._ledger.are_only_cached(final)
        self._rest_of_pass = np.concatenate([final[~is_only_cached], final[is_only_cached]])
        if self._period:
            self._blocks_per_second = max(len(final), 2) / self._period
