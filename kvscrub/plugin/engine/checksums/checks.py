"""A check is one call that has the workers read blocks, after one step and before the next.

A check stays open from the scheduling of a step until the next step is about to be sent. So it also
takes the blocks that requests give up in that time, and reads them before any step can reuse them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, count, takewhile
from typing import NamedTuple, TypeAlias

import numpy as np

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import can_queue_calls, make_room_for_step_and_call
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.checksums.table import ChecksumTable
from kvscrub.plugin.engine.steps import Step, Steps
from kvscrub.plugin.engine.transfers.loads import Load
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.checksums import Readings, When
from kvscrub.plugin.messages.rpc import start_call

_PRECEDENCE: dict[When, int] = {"scrub": 0, "finish": 1, "hit": 2, "load": 3}


@dataclass(eq=False, slots=True)
class Run:
    """A request, from its admission until it gives up its blocks and they have been checked."""

    request: Request
    num_tokens: int
    """Its length when it was admitted."""
    local_hit_tokens: int
    """The tokens that it neither computed nor loaded."""
    load: Load | None
    last_position: int
    """Once it has computed so many tokens, it ends for its length."""
    final_tokens: int = 0
    """The blocks that end here or earlier are final."""
    next_position: int = 0
    """A step that computes fewer tokens than this has nothing to read for it."""
    is_prefilling: bool = True
    last_full_check: int | None = None
    """The number of the last check that reads all of its blocks."""
    is_released: bool = False
    is_restarted: bool = False
    """Whether kvscrub has preempted it, and dropped its outputs in flight."""
    is_repaired: bool = False
    """Whether corruption was found in its blocks, and dealt with."""

    def has_sent_tokens(self) -> bool:
        return self.request.num_tokens > self.num_tokens


class Reader(NamedTuple):
    """A request that may have computed from some of a check's blocks."""

    run: Run
    tables: Sequence[list[int]]
    """Its block ids in each cache group, or nothing if only `other_ids` are checked for it."""
    other_ids: Sequence[int] = ()
    """The source of a block copy, or the blocks that a window or a recurrent layer has passed."""
    first_token: int | None = None
    """In a step of its prefill, the position of the first token that the step computes."""


class Content(NamedTuple):
    """What a final block was computed from."""

    prefix_hash: bytes
    tokens_digest: int | None
    """A hash of its position and last tokens, which no salt changes. A saved state has none."""


ContentAt: TypeAlias = Callable[[int], Content | None]


class Span(NamedTuple):
    """Some blocks of one cache group, and the occasion on which they are read."""

    when: When
    group: int
    block_ids: list[int]
    is_final: bool = True
    """A block that is still being written has no checksum, and is only searched for NaN."""
    content_at: ContentAt | None = None
    """Takes an index of `block_ids`. A block whose last token is in flight has no hash yet."""


class Check:
    def __init__(self, number: int, after: Step | None, reallocated: list[int]) -> None:
        self.number, self.after = number, after
        """The newest step that was in flight when the check was opened."""
        self.reallocated = reallocated
        self.rewritten: list[int] = []
        """The blocks of both lists have other bytes than at the last check, and rightly so."""
        self.spans: list[Span] = []
        self.readers: list[Reader] = []
        """In the step's order, in which a request can hit what an earlier one writes."""
        self.loads: dict[int, Load] = {}
        """The loaded blocks that are read for the first time."""
        self.overtaken: set[int] = set()
        """The blocks that a later load may write before they are read, because it does not wait."""
        self.callbacks: list[Callable[[], None]] = []
        """These are called once what the check found has been repaired."""

        self.span_of: dict[int, Span] = {}
        """Once it is sent: each block in the order of the answers, and its foremost span."""
        self.answers: Future[list[Readings | None]] | None = None
        self.readings: list[Readings | None] | None = None
        """Once they have come: each worker's answer, or nothing if the check has no block."""
        self._shared_spans: dict[tuple[When, int, bool], Span] = {}

    def add(self, when: When, group: int, block_ids: list[int], is_final: bool = True) -> None:
        """Blocks whose hashes are not needed share a span, because a step can have thousands."""
        if not (span := self._shared_spans.get(key := (when, group, is_final))):
            span = self._shared_spans[key] = Span(when, group, [], is_final)
            self.spans.append(span)
        span.block_ids.extend(block_ids)

    def drop_reads(self) -> None:
        self.spans.clear()
        self._shared_spans.clear()


class Checks:
    """The checks that have not been concluded, in the order in which the device runs them."""

    def __init__(self, engine: EngineCore, steps: Steps, table: ChecksumTable) -> None:
        self._engine, self._steps, self._table = engine, steps, table
        self.can_queue = can_queue_calls(engine.model_executor)
        self._numbers = count()
        self.pending: deque[Check] = deque()
        self.open: Check | None = None
        """The newest one, until it is sent."""

    def current(self) -> Check:
        """Return the open check, and open one if there is none."""
        if self.open is None:
            in_flight, table = self._steps.in_flight, self._table
            self.open = Check(
                next(self._numbers), in_flight[-1] if in_flight else None, table.reallocated
            )
            table.reallocated = []
            self.pending.append(self.open)
        return self.open

    def send(self) -> None:
        """Close the open check. If the executor cannot queue calls, it is sent when it is due."""
        check, self.open = self.open, None
        if check and check.spans and self.can_queue:
            make_room_for_step_and_call(self._engine)
            self._start(check)

    def wait_for_due(self) -> int:
        """Wait for the answers to the checks whose steps have ended, and return how many those are.

        They stay pending, so that Ctrl-C or a worker's fault loses none of them.
        """
        in_flight = self._steps.in_flight
        due = list(takewhile(lambda check: check.after not in in_flight, self.pending))
        for check in due:
            if check is self.open:
                self.send()
            if check.readings is not None:
                continue
            try:
                if check.answers is None and check.spans:
                    self._start(check)
                check.readings = check.answers.result() if check.answers else []
            except Exception:
                # If fault tolerance recovers the engine, this check will have read nothing.
                check.readings = [None]
                raise
        return len(due)

    def not_reallocated(self, block_ids: Iterable[int]) -> set[int]:
        """Leave out the blocks that were handed out again after the last concluded check."""
        later = (check.reallocated for check in self.pending)
        return set(block_ids).difference(self._table.reallocated, *later, [NULL_BLOCK])

    def rewritten(self) -> Iterable[int]:
        return chain.from_iterable(check.rewritten for check in self.pending)

    def _start(self, check: Check) -> None:
        # A block is read once, however many requests share it.
        span_of: dict[int, Span] = {}
        for span in sorted(check.spans, key=lambda one: (one.is_final, _PRECEDENCE[one.when])):
            span_of.update(dict.fromkeys(span.block_ids, span))
        span_of.pop(NULL_BLOCK, None)
        blocks, groups = {}, {span.group for span in check.spans}
        for group in groups:
            its = span_of
            if len(groups) > 1:
                its = {block_id: span for block_id, span in span_of.items() if span.group == group}
            if its:
                blocks[group] = np.fromiter(its, np.int32, len(its))
                check.span_of |= its
        if blocks:
            executor = self._engine.model_executor
            check.answers = start_call(executor, worker_calls.read_blocks, blocks, self.can_queue)
        else:
            check.drop_reads()
