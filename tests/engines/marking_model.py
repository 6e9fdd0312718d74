"""Takes the place of a worker's arithmetic, so that a step takes a millisecond.

The engine, the scheduler, the cache, and the runner's clearing and copying of blocks are real.
In the model's stead it marks the blocks that a step would write, and it knows from the block
tables that the worker was sent, not from the pool, which ones a step would read. It shares no code
with the product.
"""

import dataclasses
import itertools
from collections import Counter

import torch

MARKS = range(1, 100)
"""As every byte of a value, these are finite in any dtype."""


class LiveByteError(AssertionError):
    pass


class StaleByteError(AssertionError):
    pass


class WorkerFaultError(RuntimeError):
    pass


@dataclasses.dataclass
class _Row:
    tables: list
    computed: int
    """Rejected drafts are not counted, though an asynchronous scheduler still hopes for them."""
    states: dict = dataclasses.field(default_factory=dict)
    """For each recurrent group, the blocks that the last step wrote."""


class MarkingModel:
    def __init__(self, driver, random):
        self._driver, self._random = driver, random
        worker, runner = driver.worker, driver.worker.model_runner
        self._drafts = worker.vllm_config.num_speculative_tokens
        self._rows, self._new_ids, self._sampled = {}, set(), {}
        self._marks = itertools.cycle(MARKS)
        self._views = list(driver.checker.blocks())
        self._groups = [_Group(group, driver) for group in runner.kv_cache_config.kv_cache_groups]
        self._written = self._read_cache()
        self._filled_to = {}
        """For each attention block that a step has written, the position after its last token."""
        self.counts = Counter()
        self.fails_next_step = False

        get_new_blocks = driver.pool.get_new_blocks
        driver.pool.get_new_blocks = lambda count: self._note(get_new_blocks(count))
        self._update = getattr(runner, driver.checker.update_method)
        worker.execute_model = self._execute
        worker.sample_tokens = lambda grammar: self._output()
        worker.take_draft_token_ids = self._propose

    def dirty_blocks(self):
        return set(rows_with_any(self._read_cache().numpy())) - {0}

    def check_live_blocks(self, read=frozenset()):
        """Each block that is held, cached or read by the step is as its owner left it."""
        changed = rows_with_any(self._read_cache().numpy() != self._written.numpy())
        live = (self._driver.held | self._driver.cached) - self._new_ids | read
        if damaged := live.intersection(changed):
            raise LiveByteError(f"blocks {sorted(damaged)} lost what was written to them")

    @torch.inference_mode()
    def _execute(self, step):
        if self.fails_next_step:
            self.fails_next_step = False
            self._new_ids.clear()
            raise WorkerFaultError
        self._follow_tables(step)
        copies = {dst: src for src, dst in getattr(step, "kv_cache_block_copies", None) or ()}
        if unfilled := self._new_ids.intersection(copies.values()):
            raise LiveByteError(f"a step copies blocks {sorted(unfilled)} before it fills them")
        self._apply(step)

        new_ids = self._new_ids - copies.keys()
        if stale := new_ids & self.dirty_blocks():
            raise StaleByteError(f"new blocks {sorted(stale)} hold data")
        read = set().union(*map(self._blocks_read_by, step.num_scheduled_tokens))
        self._written[list(copies)] = self._written[list(copies.values())]
        self._written[list(new_ids)] = 0
        self._new_ids.clear()
        self.check_live_blocks(read | copies.keys())

        self._sampled = {name: self._run(name, step, new_ids) for name in step.num_scheduled_tokens}
        self.counts.update(steps=1, new_blocks=len(new_ids), copies=len(copies))
        return None if step.total_num_scheduled_tokens else self._output()

    def _apply(self, step):
        self._update(without_requests(step))

    def _follow_tables(self, step):
        for name in step.finished_req_ids:
            self._rows.pop(name, None)
        for request in step.scheduled_new_reqs:
            self._admit(request.req_id, request.block_ids, request.num_computed_tokens)
        known = step.scheduled_cached_reqs
        for name, added, computed in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            if name in getattr(known, "resumed_req_ids", ()):
                self._admit(name, added, computed)
            elif added:
                for table, block_ids in zip(self._rows[name].tables, added, strict=True):
                    table += block_ids
        self.counts.update(preemptions=len(step.preempted_req_ids or ()))

    def _admit(self, name, tables, computed):
        self._rows[name] = _Row([list(table) for table in tables], computed)
        self.counts.update(prefix_hits=bool(computed))

    def _blocks_read_by(self, name):
        row = self._rows[name]
        return {
            block
            for group, table in zip(self._groups, row.tables, strict=True)
            for block in row.states.get(group) or group.context(table, row.computed)
        } - {0}

    def _run(self, name, step, new_ids):
        row, count = self._rows[name], step.num_scheduled_tokens[name]
        # Only now, since a request can hit a prefix that an earlier one writes in the same step.
        if empty := [
            block for block in self._blocks_read_by(name) if not self._written.numpy()[block].any()
        ]:
            raise LiveByteError(f"a request reads blocks {empty}, which were handed out anew")
        self._check_and_note_positions(row, count)
        detached = getattr(step, "mamba_prefill_checkpoints", None) or {}
        for index, (group, table) in enumerate(zip(self._groups, row.tables, strict=True)):
            blocks = group.written(table, row.computed, count)
            if group.is_recurrent:
                row.states[group] = blocks
                # A prefill also leaves checkpoints of its state, in any block that it got for one.
                blocks = [*blocks, *new_ids.intersection(table[row.computed // group.size :])]
                if name in detached.get(index, {}):
                    _, checkpoint = detached[index][name]
                    blocks.append(checkpoint)
            for layer, view in self._views:
                if layer in group.layers:
                    view[blocks] = self._next_mark()
            self._written[blocks] = self._read_cache(blocks)

        drafted = len(step.scheduled_spec_decode_tokens.get(name, ()))
        accepted = self._random.randint(0, drafted)
        is_chunk = self._driver.scheduler.requests[name].is_prefill_chunk
        row.computed += count - drafted + accepted
        self.counts.update(chunks=is_chunk, accepted=accepted, rejected=drafted - accepted)
        # Few tokens, so that answers can be prefixes of later prompts, and stop at any time.
        return [] if is_chunk else self._random.choices(range(10, 30), k=1 + accepted)

    def _reads_byte(self, name, byte):
        return (self._written.numpy()[list(self._blocks_read_by(name))] == byte).any()

    def _next_mark(self):
        return next(self._marks)

    def _check_and_note_positions(self, row, count):
        for group, table in zip(self._groups, row.tables, strict=True):
            if group.is_recurrent:
                continue
            end = row.computed
            for block in reversed(group.context(table, row.computed)):
                if self._filled_to.get(block, end) < end:
                    raise LiveByteError(f"a request reads tokens that no step wrote to {block}")
                end = (end - 1) // group.size * group.size
            written = group.written(table, row.computed, count)
            self._filled_to |= dict.fromkeys(written, row.computed + count)

    def _output(self):
        from vllm.v1.outputs import ModelRunnerOutput

        names = list(self._sampled)
        fields = {"req_ids": names, "sampled_token_ids": list(self._sampled.values())}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        return ModelRunnerOutput(**fields)

    def _propose(self):
        from vllm.v1.outputs import DraftTokenIds

        names = [name for name, tokens in self._sampled.items() if tokens]
        return DraftTokenIds(names, [[10] * self._drafts for _ in names])

    def _note(self, blocks):
        for block in blocks:
            self._new_ids.add(block.block_id)
            self._filled_to.pop(block.block_id, None)
        return blocks

    def _read_cache(self, blocks=slice(None)):
        return torch.cat([view[blocks].flatten(1) for _, view in self._views], dim=1)


class _Group:
    """Where one cache group keeps a request's tokens."""

    def __init__(self, group, driver):
        self.layers = set(group.layer_names)
        layer = driver.layers[group.layer_names[0]]
        self.is_recurrent = not torch.is_tensor(layer.kv_cache)
        self.size = getattr(group, "block_size", None) or group.kv_cache_spec.block_size
        self._window = getattr(layer, "sliding_window", None)
        self._drafts = driver.worker.vllm_config.num_speculative_tokens

    def context(self, table, computed):
        if not computed:
            return []
        reach = 1 if self.is_recurrent else self._window - 1 if self._window else computed
        return self._covering(table, max(0, computed - reach), computed)

    def written(self, table, computed, count):
        if not self.is_recurrent:
            return self._covering(table, computed, computed + count)
        first = (computed + count - 1) // self.size
        return table[first : first + 1 + self._drafts]

    def _covering(self, table, start, stop):
        return table[start // self.size : (stop - 1) // self.size + 1]


def rows_with_any(array):
    """NumPy is many times quicker at this than torch."""
    return array.max(1).nonzero()[0].tolist()


def without_requests(step, *also_kept):
    """The part of a step that clears and copies blocks. The rest would run Triton kernels."""
    kept = ("new_block_ids_to_zero", "kv_cache_block_copies", *also_kept)
    fields = {name: getattr(step, name) for name in kept if hasattr(step, name)}
    return dataclasses.replace(step.make_empty(), **fields)
