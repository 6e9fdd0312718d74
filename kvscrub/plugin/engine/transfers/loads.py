"""The loads that need more than a wait for the clear: those that cannot wait, and the bad ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.engine import block_sizes
from kvscrub.plugin.compat.protocols import (
    BlockPool,
    KVCacheBlocks,
    KVCacheManager,
    KVConnector,
    KVConnectorOutput,
    Request,
    SchedulerOutput,
)
from kvscrub.plugin.patching import Attachment

MOST_BAD_HASHES = 65_536

_MUST_NOT_LOAD: Attachment[bool] = Attachment("must_not_load")


@dataclass(eq=False)
class Load:
    """A connector's load of a request's tokens from `start` up to `end`."""

    request_id: str
    block_hashes: Sequence[bytes]
    connector: KVConnector
    """The member that does the transfer."""
    start: int
    end: int
    is_async: bool
    is_ordered: bool
    """Whether it writes nothing before the workers have begun its step."""
    writes_over_hit: bool
    is_checked_by_vllm: bool
    is_admitted: bool = False
    """Whether a step has computed for the request since."""
    is_refused: bool = False
    """Whether it has failed, or its request has been restarted."""
    is_unverified: bool = False


LAST_LOAD: Attachment[Load | None] = Attachment("load")
"""Kept on a request, until it is admitted again."""


class _Match(NamedTuple):
    """A connector's answer to `get_num_new_matched_tokens`."""

    end: int
    """The position after the last token that it can load."""
    is_async: bool


class UnorderedLoads:
    """Finds the blocks that a connector may load into before any worker has seen the step."""

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._matches: dict[str, _Match] = {}
        self._synchronous_blocks: set[int] = set()
        self._asynchronous_blocks: set[int] = set()
        self._loading: dict[str, list[list[int]]] = {}
        """The block ids, by cache group, of each request whose asynchronous load has not ended."""
        self._invalid: set[int] = set()
        self._never_loaded: dict[str, list[int]] = {}
        """For each request whose load has failed, the blocks to clear when it first runs."""

    def take_targets(self) -> tuple[set[int], set[int]]:
        """Return the targets of the step's loads, and those of them that vLLM must not zero.

        Before 0.26, vLLM's own zeroing can erase what an asynchronous load has written.
        """
        synchronous, asynchronous = self._synchronous_blocks, self._asynchronous_blocks
        self._synchronous_blocks, self._asynchronous_blocks = set(), set()
        self._matches.clear()
        vllm_skips_them = probes.RECORD_BLOCKS_FOR_ZEROING.exists_on(self._manager)
        return synchronous | asynchronous, set() if vllm_skips_them else asynchronous

    def take_never_loaded(self, step: SchedulerOutput) -> list[int]:
        """Return the blocks that a failed load left unfilled, for the requests that run now."""
        running = self._never_loaded.keys() & step.num_scheduled_tokens.keys()
        return [i for request_id in running for i in self._never_loaded.pop(request_id)]

    def note_match(self, request: Request, end: int, is_async: bool) -> None:
        """With several members of a `MultiConnector`, cover the widest of their answers."""
        other = self._matches.get(request.request_id, _Match(0, False))
        self._matches[request.request_id] = _Match(max(other.end, end), is_async or other.is_async)

    def note_load(self, request: Request, blocks: KVCacheBlocks, end: int) -> None:
        """The connector may write the tokens that it matched, or up to `end` if that is later."""
        tables = [[block.block_id for block in group] for group in blocks.blocks]
        match = self._matches.get(request.request_id)
        if match is None or match.is_async:
            self._loading[request.request_id] = tables
            self._asynchronous_blocks.update(*tables)
            return
        end = max(match.end, end)
        for table, block_size in zip(tables, block_sizes(self._manager), strict=True):
            # The blocks after these are for the tokens that this step computes.
            self._synchronous_blocks.update(table[: -(-end // block_size)])

    def note_failures(self, output: KVConnectorOutput) -> None:
        """When a load has ended, find the blocks that vLLM will compute instead.

        A synchronous load's blocks stay as they are, because other requests can already share them.
        """
        self._invalid.update(output.invalid_block_ids)
        for request_id in output.finished_recving or ():
            for table in self._loading.pop(request_id, ()):
                if block_ids := self._blocks_to_recompute(table):
                    self._never_loaded.setdefault(request_id, []).extend(block_ids)
                self._invalid.difference_update(table)
        if not self._loading:
            self._invalid.clear()

    def note_release(self, request: Request) -> None:
        self._loading.pop(request.request_id, None)
        self._never_loaded.pop(request.request_id, None)

    def _blocks_to_recompute(self, table: Sequence[int]) -> list[int]:
        """Return a table's ids from its first invalid block on, except shared or cached ones."""
        first = next((at for at, i in enumerate(table) if i in self._invalid), len(table))
        blocks = (self._manager.block_pool.blocks[block_id] for block_id in table[first:])
        return [b.block_id for b in blocks if b.ref_cnt == 1 and b.block_hash is None]


class RefusedLoads:
    """vLLM has no way to remove a bad block from a connector's store, so its loads are refused."""

    def __init__(self, pool: BlockPool, has_store: bool) -> None:
        self._pool, self._has_store = pool, has_store
        self._bad_hashes: dict[bytes, None] = {}
        """The oldest first."""

    def add(self, request: Request, from_token: int) -> None:
        _MUST_NOT_LOAD.set(request, True)
        self.add_hashes(request.block_hashes[from_token // self._pool.hash_block_size :])

    def add_hashes(self, block_hashes: Sequence[bytes]) -> None:
        if self._has_store:
            hashes = self._bad_hashes
            hashes |= dict.fromkeys(block_hashes)
            for oldest in list(islice(hashes, max(len(hashes) - MOST_BAD_HASHES, 0))):
                del hashes[oldest]

    def covers(self, request: Request, start: int, end: int) -> bool:
        """Whether a load of the request's tokens from `start` up to `end` must be refused."""
        size = self._pool.hash_block_size
        hashes = request.block_hashes[start // size : -(-end // size)] if self._bad_hashes else ()
        return _MUST_NOT_LOAD.is_set(request) or not self._bad_hashes.keys().isdisjoint(hashes)

    def forget_blocks(self) -> None:
        self._bad_hashes.clear()
