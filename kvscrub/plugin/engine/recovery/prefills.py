"""Finds the prefills that have read a NaN, from the check that follows their step.

The logits do not show every NaN. When FlashAttention 3 splits a long context among several
programs, it leaves out a split whose sum is NaN, and the answer is finite but wrong.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, compress, count

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import block_sizes, blocks_sent_for, can_queue_calls
from kvscrub.plugin.compat.protocols import EngineCore
from kvscrub.plugin.engine.checksums.checker import Findings
from kvscrub.plugin.engine.steps import Step


def prefills_with_nan(engine: EngineCore, findings: Findings) -> Iterator[str]:
    """Yield the requests that read a bad block, or one that the step computed from it."""
    manager = engine.scheduler.kv_cache_manager
    sizes = block_sizes(manager)
    bad_blocks = {one.block_id for one in findings.damage if one.is_non_finite}
    for run, tables, _, first_token in findings.check.readers if bad_blocks else ():
        if first_token is None:
            continue
        name, read = run.request.request_id, bad_blocks
        # A check that was not queued ran after later steps, which may have reused a block.
        if not can_queue_calls(engine.model_executor):
            read = read.intersection(chain(*manager.get_block_ids(name)))
        with_sizes = list(zip(tables, sizes, strict=True))
        first_bad_tokens = [
            next(compress(count(0, size), map(read.__contains__, table)))
            for table, size in with_sizes
            if not read.isdisjoint(table)
        ]
        if not first_bad_tokens:
            continue
        yield name
        from_token = max(min(first_bad_tokens), first_token)
        for table, size in with_sizes:
            bad_blocks.update(set(table[from_token // size :]) - {NULL_BLOCK})


def blocks_written(
    engine: EngineCore, step: Step, found: Sequence[Findings], request_ids: set[str]
) -> set[int]:
    """Return the blocks that the step's prefills wrote for these requests, ended or not."""
    sizes, written = block_sizes(engine.scheduler.kv_cache_manager), set[int]()
    for run, tables, _, first_token in chain(*(one.check.readers for one in found)):
        if first_token is not None and (name := run.request.request_id) in request_ids:
            read = (table[: first_token // size] for table, size in zip(tables, sizes, strict=True))
            written |= blocks_sent_for({name}, [step.output]).union(*tables).difference(*read)
    return written - {NULL_BLOCK}
