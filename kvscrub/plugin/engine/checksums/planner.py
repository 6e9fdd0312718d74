"""Decides when a request's blocks are final, and when they are read again.

An attention block is final once a step has written its last token, and that token cannot be
rejected. A recurrent state is final while its block has a prefix hash. A request's final blocks are
all read at its admission, at the end of its prefill, and when it gives them up.

This runs in every step. A request that is decoding costs it two comparisons, except in the step
that fills a block.
"""

from collections.abc import Sequence

from kvscrub.plugin.compat.engine import CacheKind, copy_sources, last_position_of, split_block_hash
from kvscrub.plugin.compat.preemption import Admission
from kvscrub.plugin.compat.protocols import KVCacheBlock, Request, Scheduler
from kvscrub.plugin.engine.checksums.checks import Reader, Run
from kvscrub.plugin.engine.checksums.reads import Reads
from kvscrub.plugin.engine.checksums.rewrites import begin_load, read_before_rewriting
from kvscrub.plugin.engine.checksums.scope import Scope
from kvscrub.plugin.engine.checksums.table import NOT_FINAL
from kvscrub.plugin.engine.steps import Step
from kvscrub.plugin.engine.transfers.loads import LAST_LOAD, Load
from kvscrub.plugin.messages.checksums import When


class Planner:
    def __init__(self, scheduler: Scheduler, scope: Scope, reads: Reads) -> None:
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._pool, self._table, self._checks = self._manager.block_pool, reads.table, reads.checks
        self._reads, self._verifies = reads, reads.verifies
        self._searched_groups = scope.searched_groups
        self._skips_some_clears = scope.skips_some_clears
        self._speculates = scheduler.num_spec_tokens > 0
        self._windowed = reads.groups_with_checksums(CacheKind.WINDOW)
        self._growing = [
            (one.number, one.block_size)
            for one in self._reads.groups
            if one.has_checksums and one.kind in (CacheKind.FULL_ATTENTION, CacheKind.WINDOW)
        ]
        """The groups whose blocks become final one by one, as a request's tokens fill them."""
        self.watches_frees = bool(self._reads.recurrent_groups or self._windowed)
        """Whether a request can give up a final block before it ends."""

        self.runs: dict[str, Run] = {}
        self.saved_states: list[KVCacheBlock] = []
        """The blocks that were freed with a recurrent state that is not marked as final yet."""
        self._about_to_change: list[int] = []

    # One step.

    def plan_before(self, admissions: Sequence[Admission], loads: Sequence[Load]) -> None:
        """Read what the step that was just scheduled could change. Then send the open check."""
        runs = [self._admit(admission) for admission in admissions]
        for load in loads:
            run = self.runs.get(load.request_id)
            self._about_to_change += begin_load(self._reads, self._manager, load, run)
        for admitted in zip(admissions, runs, strict=True):
            self._about_to_change += read_before_rewriting(self._reads, self._manager, *admitted)
        self._checks.send()

    def plan_after(self, step: Step) -> None:
        """Plan the reads that follow the step, which is now the newest in flight."""
        if self._about_to_change:
            self._reads.unmark(self._about_to_change)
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
            self._reads.add_state(block, "scrub")

    # What happens to requests and blocks.

    def note_allocated(self, blocks: list[KVCacheBlock]) -> None:
        table, unread_loads = self._table, self._reads.unread_loads
        for block in blocks:
            block_id = block.block_id
            table.reallocated.append(block_id)
            table.groups[block_id], table.state_hashes[block_id] = NOT_FINAL, None
            if unread_loads:
                unread_loads.pop(block_id, None)

    def note_freed(self, blocks: list[KVCacheBlock], passed_by: Request | None) -> None:
        """`passed_by` is the request whose window or recurrent layer has moved past the blocks."""
        reads, final = self._reads, list[tuple[int, int]]()
        for block in blocks:
            group, cached_as = self._table.groups[block.block_id], block.block_hash
            if group in self._windowed or reads.is_marked_state(block):
                final.append((group, block.block_id))
            elif cached_as and split_block_hash(cached_as)[1] in reads.recurrent_groups:
                self.saved_states.append(block)
        run = self.runs.get(passed_by.request_id) if passed_by else None
        if final and run and self._verifies:
            for group, block_id in final:
                self._reads.add("finish", group, [block_id])
            self._checks.current().readers.append(Reader(run, (), [i for _, i in final]))

    def note_release(self, request: Request, has_just_been_checked: bool) -> None:
        """The request has finished or is preempted, and is about to give up all its blocks."""
        self._reads.being_overwritten.pop(request.request_id, None)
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
        self._reads.unread_loads.clear()
        self._reads.being_overwritten.clear()

    # Before a step.

    def _admit(self, admission: Admission) -> Run:
        request, hit_tokens = admission.request, admission.hit_tokens
        load = LAST_LOAD.get_or(request, None)
        if load and load.is_admitted:
            load = None
        elif load:
            load.is_admitted = True
        local_hit_tokens = min(hit_tokens, load.start) if load else hit_tokens
        last_position = last_position_of(request, self._scheduler)
        run = Run(request, request.num_tokens, local_hit_tokens, load, last_position)
        self.runs[request.request_id] = run
        self._reads.being_overwritten.pop(request.request_id, None)
        return run

    # After a step.

    def _plan_request(self, run: Run, step: Step, start: int) -> None:
        request = run.request
        if start < run.final_tokens:
            for group in self._reads.groups:
                table = self._manager.get_block_ids(request.request_id)[group.number]
                self._reads.unmark(self._reads.marked(table[start // group.block_size :]))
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
        for number, size, kind, has_checksums in self._reads.groups:
            table, num_hit = tables[number], hit_tokens // size
            if kind is CacheKind.RECURRENT:
                for index, block_id in enumerate(table):
                    block = self._pool.blocks[block_id]
                    # A step that is being scheduled may have yet to write a state that it hashes.
                    if block_id and (is_after_step or self._reads.is_marked_state(block)):
                        self._reads.add_state(block, "hit" if index < num_hit else when)
                continue
            num_final = len(table) if kind is CacheKind.CROSS_ATTENTION else final_tokens // size
            if not has_checksums:
                num_final = 0
            if num_hit := min(num_hit, num_final):
                content_at = self._reads.contents_from(request, size, 0)
                self._reads.add("hit", number, table[:num_hit], content_at)
            content_at = self._reads.contents_from(request, size, num_hit)
            self._reads.add(when, number, table[num_hit:num_final], content_at)
            if number in self._searched_groups:
                # A step that is being scheduled has yet to clear the blocks that it has added.
                stop = len(table) if is_after_step else -(-request.num_computed_tokens // size)
                if self._skips_some_clears:
                    stop = final_tokens // size
                self._reads.add(when, number, table[num_final:stop], is_final=False)
        run.final_tokens = final_tokens

    def _read_new_blocks(self, run: Run) -> None:
        """Read the attention blocks that have become final since the request's last read."""
        request, final_tokens = run.request, self._final_tokens(run.request)
        for number, size in self._growing:
            first, stop = run.final_tokens // size, final_tokens // size
            if first < stop:
                blocks = self._manager.get_blocks(request.request_id).blocks[number][first:stop]
                content_at = self._reads.contents_from(request, size, first)
                self._reads.add("scrub", number, [block.block_id for block in blocks], content_at)
        run.final_tokens = final_tokens

    def _read_copy_sources(self, step: Step, tables: Sequence[list[int]]) -> list[int]:
        """A hit that ends inside a block gets a copy of that block."""
        sources = []
        for group in self._reads.groups:
            for source in copy_sources(tables[group.number], step.output):
                block = self._pool.blocks[source]
                if group.kind is CacheKind.RECURRENT:
                    self._reads.add_state(block, "hit")
                else:
                    self._reads.add("hit", group.number, self._reads.marked([source]))
                sources.append(source)
        return sources

    def _final_tokens(self, request: Request) -> int:
        """A draft that is rejected is overwritten, so count only the tokens that are known."""
        computed = request.num_computed_tokens
        return min(computed, request.num_tokens) if self._speculates else computed
