"""Decides when a request's blocks are final, and when they are read again.

An attention block is final once a step has written its last token, and that token cannot be
rejected. A recurrent state is final while its block has a prefix hash. A request's final blocks are
all read at its admission, at the end of its prefill, and when it gives them up.

This runs in every step. A request that is decoding costs it two comparisons, except in the step
that fills a block.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import (
    CacheKind,
    block_sizes,
    cache_kinds,
    copy_sources,
    last_position_of,
    split_block_hash,
)
from kvscrub.plugin.compat.preemption import Admission
from kvscrub.plugin.compat.protocols import KVCacheBlock, Request, Scheduler
from kvscrub.plugin.engine.checksums.checks import Checks, Reader, Run, Span
from kvscrub.plugin.engine.checksums.scope import Scope, Verify
from kvscrub.plugin.engine.checksums.table import NOT_FINAL, ChecksumTable
from kvscrub.plugin.engine.steps import Step
from kvscrub.plugin.engine.transfers.loads import LAST_LOAD, Load
from kvscrub.plugin.messages.checksums import When


class _Group(NamedTuple):
    number: int
    block_size: int
    kind: CacheKind
    has_checksums: bool


class Planner:
    def __init__(
        self, scheduler: Scheduler, scope: Scope, table: ChecksumTable, checks: Checks
    ) -> None:
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._pool, self._table, self._checks = self._manager.block_pool, table, checks
        self._verifies = scope.verify is Verify.ON
        self._searched_groups, self._skips_some_clears = (
            scope.searched_groups,
            scope.skips_some_clears,
        )
        self._speculates = scheduler.num_spec_tokens > 0
        sizes_and_kinds = zip(block_sizes(self._manager), cache_kinds(self._manager), strict=True)
        self._groups = [
            _Group(number, size, kind, number in scope.groups)
            for number, (size, kind) in enumerate(sizes_and_kinds)
            if number in scope.groups | scope.searched_groups
        ]
        by_kind = {
            kind: {one.number for one in self._groups if one.kind is kind and one.has_checksums}
            for kind in CacheKind
        }
        self._recurrent, self._windowed = by_kind[CacheKind.RECURRENT], by_kind[CacheKind.WINDOW]
        self.watches_frees = bool(self._recurrent or self._windowed)
        """Whether a request can give up a final block before it ends."""

        self.runs: dict[str, Run] = {}
        self.saved_states: list[KVCacheBlock] = []
        """The blocks that were freed with a recurrent state that is not marked as final yet."""
        self.unread_loads: dict[int, Load] = {}
        """The targets of loads, until they are first read."""
        self._being_overwritten: dict[str, set[int]] = {}
        """For each request that waits for a load, its hit's blocks if the load may write there."""
        self._about_to_change: list[int] = []

    # One step.

    def plan_before(self, admissions: Sequence[Admission], loads: Sequence[Load]) -> None:
        """Read what the step that was just scheduled could change. Then send the open check."""
        for admission in admissions:
            self._admit(admission)
        for load in loads:
            self._about_to_change += self._begin_load(load)
        for admission in admissions:
            self._about_to_change += self._read_before_rewriting(admission)
        self._checks.send()

    def plan_after(self, step: Step) -> None:
        """Plan the reads that follow the step, which is now the newest in flight."""
        if self._about_to_change:
            self._unmark(self._about_to_change)
            self._about_to_change = []
        runs = self.runs
        for name, num_tokens in step.output.num_scheduled_tokens.items():
            # A request that was admitted while a benchmark had kvscrub switched off has no run.
            if run := runs.get(name):
                end = run.request.num_computed_tokens
                if end >= run.next_position or end - num_tokens < run.final_tokens:
                    self._plan_request(run, step, end - num_tokens)
        if self.saved_states:
            self.read_saved_states()

    def read_saved_states(self) -> None:
        """Call this only when every step that has been scheduled is in flight or has ended."""
        blocks, self.saved_states = self.saved_states, []
        for block in blocks:
            self._read_state(block, "scrub")

    # What happens to requests and blocks.

    def note_allocated(self, blocks: list[KVCacheBlock]) -> None:
        if self.unread_loads:
            for block in blocks:
                self.unread_loads.pop(block.block_id, None)

    def note_freed(self, blocks: list[KVCacheBlock], passed_by: Request | None) -> None:
        """`passed_by` is the request whose window or recurrent layer has moved past the blocks."""
        table, spans = self._table, list[Span]()
        for block in blocks:
            group = table.groups[block.block_id]
            if group in self._windowed or self._is_marked_state(block):
                spans.append(Span("finish", group, [block.block_id]))
            elif block.block_hash and split_block_hash(block.block_hash)[1] in self._recurrent:
                self.saved_states.append(block)
        run = self.runs.get(passed_by.request_id) if passed_by else None
        if spans and run and self._verifies:
            for span in spans:
                self._add(span)
            self._checks.current().readers.append(Reader(run, (), [s.block_ids[0] for s in spans]))

    def note_release(self, request: Request, has_just_been_checked: bool) -> None:
        """The request has finished or is preempted, and is about to give up all its blocks."""
        self._being_overwritten.pop(request.request_id, None)
        run = self.runs.get(request.request_id)
        if run is None or run.is_released:
            return
        run.is_released = True
        if self._verifies and not (has_just_been_checked or run.is_repaired):
            self.plan_full_read(run)
            return
        if not run.is_repaired:
            self._read_new_blocks(run, self._manager.get_blocks(request.request_id).blocks)
        del self.runs[request.request_id]

    def plan_full_read(self, run: Run) -> None:
        """Read all of a request's blocks after the steps in flight, for its finish."""
        tables = self._manager.get_block_ids(run.request.request_id)
        self._read_tables(run, tables, 0, "finish", is_after_step=False)
        check = self._checks.current()
        check.readers.append(Reader(run, tables))
        run.last_full_check = check.number

    def forget_all(self) -> None:
        self.runs.clear()
        self.saved_states.clear()
        self.unread_loads.clear()
        self._being_overwritten.clear()

    # Before a step.

    def _admit(self, admission: Admission) -> None:
        request, hit_tokens = admission.request, admission.hit_tokens
        load = LAST_LOAD.get_or(request, None)
        if load and load.is_admitted:
            load = None
        elif load:
            load.is_admitted = True
        local_hit_tokens = min(hit_tokens, load.start) if load else hit_tokens
        last_position = last_position_of(request, self._scheduler)
        self.runs[request.request_id] = Run(
            request, request.num_tokens, local_hit_tokens, load, last_position
        )
        self._being_overwritten.pop(request.request_id, None)

    def _begin_load(self, load: Load) -> list[int]:
        """Note the load's targets. Return the blocks of its request's hit that it may overwrite."""
        name, overwritten = load.request_id, list[int]()
        tables = self._manager.get_block_ids(name)
        for number, size, kind, has_checksums in self._groups:
            if not has_checksums or kind is CacheKind.CROSS_ATTENTION:
                continue
            # A synchronous load shares its step with the model, which may write to the last block.
            stop = -(-load.end // size) if load.is_async else load.end // size
            first = (load.end - 1) // size if kind is CacheKind.RECURRENT else load.start // size
            if self._verifies:
                self.unread_loads |= dict.fromkeys(tables[number][first:stop], load)
            for check in () if load.is_ordered else self._checks.pending:
                check.overtaken.update(tables[number][0 if load.writes_over_hit else first :])
            if load.writes_over_hit and kind is not CacheKind.RECURRENT:
                hit = tables[number][: load.start // size]
                overwritten += hit
                if self._verifies and load.is_ordered:
                    self._add(Span("hit", number, self._marked(hit)))
        self.unread_loads.pop(NULL_BLOCK, None)
        if overwritten and load.is_async:
            self._being_overwritten[name] = set(overwritten)
        elif overwritten and self._verifies and (run := self.runs.get(name)):
            self._checks.current().readers.append(Reader(run, (), overwritten))
        return overwritten

    def _read_before_rewriting(self, admission: Admission) -> list[int]:
        """Read what an asynchronous load has brought, and return the blocks that get new bytes.

        vLLM computes the last token of a fully loaded prompt again, in the loaded block. It also
        goes back for streamed input, and a recurrent layer can continue in the loaded state.
        """
        run, start = self.runs[admission.request.request_id], admission.hit_tokens
        tables, read, rewritten = self._manager.get_block_ids(run.request.request_id), [], []
        for group in self._groups:
            number, size, table = group.number, group.block_size, tables[group.number]
            rewritten += (marked := self._marked(table[start // size :]))
            if not self._verifies:
                continue
            if group.kind is not CacheKind.RECURRENT:
                self._add(Span("hit", number, marked))
                read += marked
            if run.load and run.load.is_async:
                stop = -(-start // size)
                # These are what a failed load left unfilled.
                for block_id in table[stop:] if self.unread_loads else ():
                    self.unread_loads.pop(block_id, None)
                loaded = self._read_loaded(run.load, group, table[:stop], start)
                read += loaded
                rewritten += set(loaded).intersection(table[start // size :])
        if read:
            self._checks.current().readers.append(Reader(run, (), read))
        return rewritten

    def _read_loaded(self, load: Load, group: _Group, table: list[int], start: int) -> list[int]:
        size = group.block_size
        first = min(load.start // size, len(table))
        ids = [i if i in self.unread_loads else NULL_BLOCK for i in table[first:]]
        # If vLLM has gone back by more than the last token, the end of the load has failed.
        end = load.end if start >= load.end - 1 else start
        num_full = max(end // size - first, 0)
        if group.kind is CacheKind.RECURRENT:
            for block_id in ids[:num_full]:
                if self._read_state(self._pool.blocks[block_id], "load"):
                    ids[ids.index(block_id)] = NULL_BLOCK
            num_full = 0
        else:
            hash_at = partial(self._hash_at, load.block_hashes, size, first)
            self._add(Span("load", group.number, ids[:num_full], hash_at=hash_at))
        self._add(Span("load", group.number, ids[num_full:], is_final=False))
        return table[first:]

    # After a step.

    def _plan_request(self, run: Run, step: Step, start: int) -> None:
        request, name = run.request, run.request.request_id
        if start < run.final_tokens:
            for group in self._groups:
                table = self._manager.get_block_ids(name)[group.number]
                self._unmark(self._marked(table[start // group.block_size :]))
            run.final_tokens = start
        was_prefilling, is_first = run.is_prefilling, not run.next_position
        run.is_prefilling &= request.is_prefill_chunk
        may_finish = request.num_computed_tokens >= run.last_position

        if self._verifies:
            reads_all = is_first or may_finish or was_prefilling != run.is_prefilling
        else:
            reads_all = was_prefilling and bool(self._searched_groups)
        if reads_all or (was_prefilling and self._verifies):
            tables, sources = self._manager.get_block_ids(name), []
            if reads_all:
                hit_tokens = run.local_hit_tokens if was_prefilling else 0
                self._read_tables(run, tables, hit_tokens, "finish" if may_finish else "scrub")
                run.last_full_check = self._checks.current().number
            else:
                self._read_new_blocks(run, self._manager.get_blocks(name).blocks)
            if is_first and self._verifies:
                sources = self._read_copy_sources(step, tables)
            reader = Reader(run, tables, sources, start if was_prefilling else None)
            self._checks.current().readers.append(reader)
        else:
            self._read_new_blocks(run, self._manager.get_blocks(name).blocks)

        sizes = (group.block_size for group in self._groups if group.has_checksums)
        next_ends = ((run.final_tokens // size + 1) * size for size in sizes)
        run.next_position = 1 if run.is_prefilling else min([*next_ends, run.last_position])

    def _read_tables(
        self,
        run: Run,
        tables: Sequence[list[int]],
        hit_tokens: int,
        when: When,
        is_after_step: bool = True,
    ) -> None:
        """Read the blocks within `hit_tokens` as a hit, and the others on the occasion `when`."""
        request, final_tokens = run.request, self._final_tokens(run.request)
        for number, size, kind, has_checksums in self._groups:
            table, num_hit = tables[number], hit_tokens // size
            if kind is CacheKind.RECURRENT:
                for index, block_id in enumerate(table):
                    block = self._pool.blocks[block_id]
                    # A step that is being scheduled may have yet to write a state that it hashes.
                    if block_id and (is_after_step or self._is_marked_state(block)):
                        self._read_state(block, "hit" if index < num_hit else when)
                continue
            num_final = len(table) if kind is CacheKind.CROSS_ATTENTION else final_tokens // size
            if not has_checksums:
                num_final = 0
            num_hit = min(num_hit, num_final)
            hash_at = partial(self._hash_at, request.block_hashes, size)
            self._add(Span("hit", number, table[:num_hit], hash_at=partial(hash_at, 0)))
            self._add(
                Span(when, number, table[num_hit:num_final], hash_at=partial(hash_at, num_hit))
            )
            if number in self._searched_groups:
                # A step that is being scheduled has yet to clear the blocks that it has added.
                stop = len(table) if is_after_step else -(-request.num_computed_tokens // size)
                if self._skips_some_clears:
                    stop = final_tokens // size
                self._add(Span(when, number, table[num_final:stop], is_final=False))
        run.final_tokens = final_tokens

    def _read_new_blocks(self, run: Run, tables: Sequence[Sequence[KVCacheBlock]]) -> None:
        """Read the attention blocks that have become final since the request's last read."""
        final_tokens = self._final_tokens(run.request)
        for number, size, kind, has_checksums in self._groups:
            first, stop = run.final_tokens // size, final_tokens // size
            if has_checksums and first < stop and kind is not CacheKind.RECURRENT:
                ids = [block.block_id for block in tables[number][first:stop]]
                hash_at = partial(self._hash_at, run.request.block_hashes, size, first)
                self._add(Span("scrub", number, ids, hash_at=hash_at))
        run.final_tokens = final_tokens

    def _read_copy_sources(self, step: Step, tables: Sequence[list[int]]) -> list[int]:
        """A hit that ends inside a block gets a copy of that block."""
        sources = []
        for group in self._groups:
            for source in copy_sources(tables[group.number], step.output):
                block = self._pool.blocks[source]
                if group.kind is CacheKind.RECURRENT:
                    self._read_state(block, "hit")
                else:
                    self._add(Span("hit", group.number, self._marked([source])))
                sources.append(source)
        return sources

    def _read_state(self, block: KVCacheBlock, when: When) -> bool:
        """Read a block if it has a saved recurrent state. Return whether it has."""
        if block.block_hash is None:
            return False
        prefix_hash, group = split_block_hash(block.block_hash)
        if group not in self._recurrent:
            return False
        if not self._is_marked_state(block):
            # vLLM can move a hash to a copy of the block, and compute on in the block itself.
            self._unmark([block.block_id])
            self._table.state_hashes[block.block_id] = block.block_hash
        self._add(Span(when, group, [block.block_id], hash_at=lambda index: prefix_hash))
        return True

    # The table and the open check.

    def _add(self, span: Span) -> None:
        """Mark the blocks as final if they are, and have them read unless that is for later."""
        if self._being_overwritten and span.is_final:
            skipped = set[int]().union(*self._being_overwritten.values())
            ids = [NULL_BLOCK if block_id in skipped else block_id for block_id in span.block_ids]
            span = span._replace(block_ids=ids)
        if not span.block_ids:
            return
        if span.is_final:
            groups = self._table.groups
            if len(span.block_ids) == 1:
                groups[span.block_ids[0]] = span.group
            else:
                self._table.group_array[span.block_ids] = span.group
            groups[NULL_BLOCK] = NOT_FINAL
            if not self._verifies:
                return
        check = self._checks.current()
        check.spans.append(span)
        if unread := self.unread_loads:
            check.loads |= {i: unread.pop(i) for i in unread.keys() & span.block_ids}

    def _unmark(self, block_ids: list[int]) -> None:
        """The newest step writes to these final blocks."""
        if block_ids:
            self._checks.current().rewritten.extend(block_ids)
            for block_id in block_ids:
                self._table.unmark(block_id)

    def _marked(self, block_ids: Iterable[int]) -> list[int]:
        groups = self._table.groups
        return [block_id for block_id in block_ids if groups[block_id] != NOT_FINAL]

    def _is_marked_state(self, block: KVCacheBlock) -> bool:
        state_hash = self._table.state_hashes[block.block_id]
        return state_hash is not None and state_hash == block.block_hash

    def _final_tokens(self, request: Request) -> int:
        """A draft that is rejected is overwritten, so count only the tokens that are known."""
        computed = request.num_computed_tokens
        return min(computed, request.num_tokens) if self._speculates else computed

    def _hash_at(
        self, hashes: Sequence[bytes], block_size: int, first: int, index: int
    ) -> bytes | None:
        # Without prefix caching, a hybrid's hashes can each cover several blocks.
        count, rest = divmod((first + index + 1) * block_size, self._pool.hash_block_size)
        return hashes[count - 1] if count <= len(hashes) and not rest else None
