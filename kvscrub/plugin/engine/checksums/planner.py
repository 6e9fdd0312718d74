"""Decides when a request's blocks are final, and when they are read again.

An attention block is final once a step has written its last token, and that token cannot be
rejected. A recurrent state is final while its block has a prefix hash. A request's final blocks are
all read at its admission, at the end of its prefill, and when it gives them up.

This runs in every step. A request that is decoding costs it two comparisons, except in the step
that fills a block.
"""

from collections.abc import Callable, Iterable, Sequence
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
        self,
        scheduler: Scheduler,
        scope: Scope,
        table: ChecksumTable,
        checks: Checks,
        needs_hashes: bool,
    ) -> None:
        """`needs_hashes` says that checksums are also kept by prefix hash, for a KV connector."""
        self._needs_hashes = needs_hashes
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._pool, self._table, self._checks = self._manager.block_pool, table, checks
        self._verifies = scope.verify is Verify.ON
        self._searched_groups = scope.searched_groups
        self._skips_some_clears = scope.skips_some_clears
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
        self._growing = [
            (one.number, one.block_size)
            for one in self._groups
            if one.has_checksums and one.kind in (CacheKind.FULL_ATTENTION, CacheKind.WINDOW)
        ]
        """The groups whose blocks become final one by one, as a request's tokens fill them."""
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
        table, unread_loads = self._table, self.unread_loads
        for block in blocks:
            block_id = block.block_id
            table.reallocated.append(block_id)
            table.groups[block_id], table.state_hashes[block_id] = NOT_FINAL, None
            if unread_loads:
                unread_loads.pop(block_id, None)

    def note_freed(self, blocks: list[KVCacheBlock], passed_by: Request | None) -> None:
        """`passed_by` is the request whose window or recurrent layer has moved past the blocks."""
        table, final = self._table, list[tuple[int, int]]()
        for block in blocks:
            group = table.groups[block.block_id]
            if group in self._windowed or self._is_marked_state(block):
                final.append((group, block.block_id))
            elif block.block_hash and split_block_hash(block.block_hash)[1] in self._recurrent:
                self.saved_states.append(block)
        run = self.runs.get(passed_by.request_id) if passed_by else None
        if final and run and self._verifies:
            for group, block_id in final:
                self._add("finish", group, [block_id])
            self._checks.current().readers.append(Reader(run, (), [i for _, i in final]))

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
            self._read_new_blocks(run)
        del self.runs[request.request_id]

    def plan_full_read(self, run: Run, is_after_step: bool = False) -> None:
        """Read all of a request's blocks after the steps in flight, for its finish.

        `is_after_step` says that the step which was scheduled last is known to be among those.
        """
        tables = self._manager.get_block_ids(run.request.request_id)
        self._read_tables(run, tables, 0, "finish", is_after_step)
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
                    self._add("hit", number, self._marked(hit))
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
        tables, read, rewritten = admission.block_ids, [], []
        for group in self._groups:
            number, size, table = group.number, group.block_size, tables[group.number]
            # Most requests begin in a block that is new, and then so are all their later ones.
            if not (run.load or self._marked(table[start // size : start // size + 1])):
                continue
            rewritten += (marked := self._marked(table[start // size :]))
            if not self._verifies:
                continue
            if group.kind is not CacheKind.RECURRENT:
                self._add("hit", number, marked)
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
            hash_at = self._hashes_from(load.block_hashes, size, first)
            self._add("load", group.number, ids[:num_full], hash_at)
        self._add("load", group.number, ids[num_full:], is_final=False)
        return table[first:]

    # After a step.

    def _plan_request(self, run: Run, step: Step, start: int) -> None:
        request = run.request
        if start < run.final_tokens:
            for group in self._groups:
                table = self._manager.get_block_ids(request.request_id)[group.number]
                self._unmark(self._marked(table[start // group.block_size :]))
            run.final_tokens = start
        may_finish = request.num_computed_tokens >= run.last_position
        if run.is_prefilling:
            self._plan_prefill(run, step, start, "finish" if may_finish else "scrub")
        elif may_finish and self._verifies:
            self.plan_full_read(run, is_after_step=True)
        else:
            self._read_new_blocks(run)

        run.next_position = 1 if run.is_prefilling else run.last_position
        for _, size in self._growing:
            run.next_position = min(run.next_position, (run.final_tokens // size + 1) * size)

    def _plan_prefill(self, run: Run, step: Step, start: int, when: When) -> None:
        """With checksums, the chunks between the first and the last read only their own blocks."""
        is_first, run.is_prefilling = not run.next_position, run.request.is_prefill_chunk
        if not (self._verifies or self._searched_groups):
            self._read_new_blocks(run)
            return
        check, tables = self._checks.current(), self._manager.get_block_ids(run.request.request_id)
        if is_first or not run.is_prefilling or not self._verifies:
            self._read_tables(run, tables, run.local_hit_tokens, when, is_after_step=True)
            run.last_full_check = check.number
        else:
            self._read_new_blocks(run)
        has_copies = is_first and self._verifies and run.local_hit_tokens
        sources = self._read_copy_sources(step, tables) if has_copies else []
        check.readers.append(Reader(run, tables, sources, start))

    def _read_tables(
        self,
        run: Run,
        tables: Sequence[list[int]],
        hit_tokens: int,
        when: When,
        is_after_step: bool,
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
            if num_hit := min(num_hit, num_final):
                hash_at = self._hashes_from(request.block_hashes, size, 0)
                self._add("hit", number, table[:num_hit], hash_at)
            hash_at = self._hashes_from(request.block_hashes, size, num_hit)
            self._add(when, number, table[num_hit:num_final], hash_at)
            if number in self._searched_groups:
                # A step that is being scheduled has yet to clear the blocks that it has added.
                stop = len(table) if is_after_step else -(-request.num_computed_tokens // size)
                if self._skips_some_clears:
                    stop = final_tokens // size
                self._add(when, number, table[num_final:stop], is_final=False)
        run.final_tokens = final_tokens

    def _read_new_blocks(self, run: Run) -> None:
        """Read the attention blocks that have become final since the request's last read."""
        request, final_tokens = run.request, self._final_tokens(run.request)
        for number, size in self._growing:
            first, stop = run.final_tokens // size, final_tokens // size
            if first < stop:
                blocks = self._manager.get_blocks(request.request_id).blocks[number][first:stop]
                hash_at = self._hashes_from(request.block_hashes, size, first)
                self._add("scrub", number, [block.block_id for block in blocks], hash_at)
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
                    self._add("hit", group.number, self._marked([source]))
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
        self._add(when, group, [block.block_id], lambda index: prefix_hash)
        return True

    # The table and the open check.

    def _add(
        self,
        when: When,
        group: int,
        block_ids: list[int],
        hash_at: Callable[[int], bytes | None] | None = None,
        is_final: bool = True,
    ) -> None:
        """Mark the blocks as final if they are, and have them read unless that is for later."""
        if not block_ids:
            return
        if is_final:
            if self._being_overwritten:
                skipped = set[int]().union(*self._being_overwritten.values())
                block_ids = [NULL_BLOCK if i in skipped else i for i in block_ids]
            groups = self._table.groups
            for block_id in block_ids:
                groups[block_id] = group
            groups[NULL_BLOCK] = NOT_FINAL
            if not self._verifies:
                return
        check = self._checks.open or self._checks.current()
        if hash_at:
            check.spans.append(Span(when, group, block_ids, is_final, hash_at))
        else:
            check.add(when, group, block_ids, is_final)
        if unread := self.unread_loads:
            check.loads |= {i: unread.pop(i) for i in unread.keys() & block_ids}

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

    def _hashes_from(
        self, hashes: Sequence[bytes], block_size: int, first: int
    ) -> Callable[[int], bytes | None] | None:
        """Return the `hash_at` of a span that starts at this index of a request's table."""
        return partial(self._hash_at, hashes, block_size, first) if self._needs_hashes else None

    def _hash_at(
        self, hashes: Sequence[bytes], block_size: int, first: int, index: int
    ) -> bytes | None:
        # Without prefix caching, a hybrid's hashes can each cover several blocks.
        count, rest = divmod((first + index + 1) * block_size, self._pool.hash_block_size)
        return hashes[count - 1] if count <= len(hashes) and not rest else None
