"""Marks blocks as final, and adds them to the open check."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import CacheKind, block_sizes, cache_kinds, split_block_hash
from kvscrub.plugin.compat.protocols import KVCacheBlock, KVCacheManager, Request
from kvscrub.plugin.engine.checksums.checks import Checks, Content, ContentAt, Span
from kvscrub.plugin.engine.checksums.scope import Scope, Verify
from kvscrub.plugin.engine.checksums.table import NOT_FINAL, ChecksumTable
from kvscrub.plugin.engine.transfers.loads import Load
from kvscrub.plugin.messages.checksums import When

_TOKENS_IN_DIGEST = 16


class Group(NamedTuple):
    number: int
    block_size: int
    kind: CacheKind
    has_checksums: bool


class Reads:
    def __init__(
        self,
        manager: KVCacheManager,
        scope: Scope,
        table: ChecksumTable,
        checks: Checks,
        needs_contents: bool,
    ) -> None:
        """`needs_contents` says that checksums are also kept by prefix hash, for a KV connector."""
        self.table, self.checks, self._needs_contents = table, checks, needs_contents
        self._hash_block_size = manager.block_pool.hash_block_size
        self.verifies = scope.verify is Verify.ON
        sizes_and_kinds = zip(block_sizes(manager), cache_kinds(manager), strict=True)
        self.groups = [
            Group(number, size, kind, number in scope.groups)
            for number, (size, kind) in enumerate(sizes_and_kinds)
            if number in scope.groups | scope.searched_groups
        ]
        self.recurrent_groups = self.groups_with_checksums(CacheKind.RECURRENT)
        self.unread_loads: dict[int, Load] = {}
        """The targets of loads, until they are first read."""
        self.being_overwritten: dict[str, set[int]] = {}
        """For each request that waits for a load, its hit's blocks if the load may write there."""

    def groups_with_checksums(self, kind: CacheKind) -> set[int]:
        return {one.number for one in self.groups if one.kind is kind and one.has_checksums}

    def add(
        self,
        when: When,
        group: int,
        block_ids: list[int],
        content_at: ContentAt | None = None,
        is_final: bool = True,
    ) -> None:
        """Mark the blocks as final if they are, and have them read unless that is for later."""
        if not block_ids:
            return
        if is_final:
            if self.being_overwritten:
                skipped = set[int]().union(*self.being_overwritten.values())
                block_ids = [NULL_BLOCK if i in skipped else i for i in block_ids]
            groups = self.table.groups
            for block_id in block_ids:
                groups[block_id] = group
            groups[NULL_BLOCK] = NOT_FINAL
            if not self.verifies:
                return
        check = self.checks.open or self.checks.current()
        if content_at:
            check.spans.append(Span(when, group, block_ids, is_final, content_at))
        else:
            check.add(when, group, block_ids, is_final)
        if unread := self.unread_loads:
            check.loads |= {i: unread.pop(i) for i in unread.keys() & block_ids}

    def add_state(self, block: KVCacheBlock, when: When) -> bool:
        """Read a block if it has a saved recurrent state. Return whether it has."""
        if block.block_hash is None:
            return False
        prefix_hash, group = split_block_hash(block.block_hash)
        if group not in self.recurrent_groups:
            return False
        if not self.is_marked_state(block):
            # vLLM can move a hash to a copy of the block, and compute on in the block itself.
            self.unmark([block.block_id])
            self.table.state_hashes[block.block_id] = block.block_hash
        self.add(when, group, [block.block_id], lambda index: Content(prefix_hash, None))
        return True

    def unmark(self, block_ids: list[int]) -> None:
        """The newest step writes to these final blocks."""
        if block_ids:
            self.checks.current().rewritten.extend(block_ids)
            for block_id in block_ids:
                self.table.unmark(block_id)

    def marked(self, block_ids: Iterable[int]) -> list[int]:
        groups = self.table.groups
        return [block_id for block_id in block_ids if groups[block_id] != NOT_FINAL]

    def is_marked_state(self, block: KVCacheBlock) -> bool:
        state_hash = self.table.state_hashes[block.block_id]
        return state_hash is not None and state_hash == block.block_hash

    def contents_from(self, request: Request, block_size: int, first: int) -> ContentAt | None:
        """Return the `content_at` of a span that starts at this index of a request's table."""
        if not self._needs_contents:
            return None
        prefix = request.block_hashes, request.all_token_ids
        return partial(self._content_at, *prefix, block_size, first)

    def _content_at(
        self, hashes: Sequence[bytes], tokens: Sequence[int], size: int, first: int, index: int
    ) -> Content | None:
        end = (first + index + 1) * size
        # Without prefix caching, a hybrid's hashes can each cover several blocks.
        count, rest = divmod(end, self._hash_block_size)
        if rest or count > len(hashes):
            return None
        last_tokens = tokens[max(end - _TOKENS_IN_DIGEST, 0) : end]
        return Content(hashes[count - 1], hash((end, *last_tokens)))
