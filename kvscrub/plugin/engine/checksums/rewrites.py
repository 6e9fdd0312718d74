"""Plans the reads before a step: what a load has brought, and what is about to be overwritten.

Some connectors load over their request's local hit, and vLLM can go back into a block that is
final. Such a block is checked once more before that, and then gets a new checksum.
"""

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import CacheKind
from kvscrub.plugin.compat.preemption import Admission
from kvscrub.plugin.compat.protocols import KVCacheManager
from kvscrub.plugin.engine.checksums.checks import Reader, Run
from kvscrub.plugin.engine.checksums.reads import Group, Reads
from kvscrub.plugin.engine.transfers.loads import Load


def begin_load(reads: Reads, manager: KVCacheManager, load: Load, run: Run | None) -> list[int]:
    """Note the load's targets. Return the blocks of its request's hit that it may overwrite."""
    tables, overwritten = manager.get_block_ids(load.request_id), list[int]()
    for number, size, kind, has_checksums in reads.groups:
        if not has_checksums or kind is CacheKind.CROSS_ATTENTION:
            continue
        # A synchronous load shares its step with the model, which may write to the last block.
        stop = -(-load.end // size) if load.is_async else load.end // size
        first = (load.end - 1) // size if kind is CacheKind.RECURRENT else load.start // size
        if reads.verifies:
            reads.unread_loads |= dict.fromkeys(tables[number][first:stop], load)
        for check in () if load.is_ordered else reads.checks.pending:
            check.overtaken.update(tables[number][0 if load.writes_over_hit else first :])
        if load.writes_over_hit and kind is not CacheKind.RECURRENT:
            hit = tables[number][: load.start // size]
            overwritten += hit
            if reads.verifies and load.is_ordered:
                reads.add("hit", number, reads.marked(hit))
    reads.unread_loads.pop(NULL_BLOCK, None)
    if overwritten and load.is_async:
        reads.being_overwritten[load.request_id] = set(overwritten)
    elif overwritten and reads.verifies and run:
        reads.checks.current().readers.append(Reader(run, (), overwritten))
    return overwritten


def read_before_rewriting(
    reads: Reads, manager: KVCacheManager, admission: Admission, run: Run
) -> list[int]:
    """Read what an asynchronous load has brought, and return the blocks that get new bytes.

    vLLM computes the last token of a fully loaded prompt again, in the loaded block. It also goes
    back for streamed input, and a recurrent layer can continue in the loaded state.
    """
    start, read, rewritten = admission.hit_tokens, list[int](), list[int]()
    for group in reads.groups:
        number, size, table = group.number, group.block_size, admission.block_ids[group.number]
        # Most requests begin in a block that is new, and then so are all their later ones.
        if not (run.load or reads.marked(table[start // size : start // size + 1])):
            continue
        rewritten += (marked := reads.marked(table[start // size :]))
        if not reads.verifies:
            continue
        if group.kind is not CacheKind.RECURRENT:
            reads.add("hit", number, marked)
            read += marked
        if run.load and run.load.is_async:
            stop = -(-start // size)
            # These are what a failed load left unfilled.
            for block_id in table[stop:] if reads.unread_loads else ():
                reads.unread_loads.pop(block_id, None)
            loaded = _read_loaded(reads, manager, admission, run.load, group)
            read += loaded
            rewritten += set(loaded).intersection(table[start // size :])
    if read:
        reads.checks.current().readers.append(Reader(run, (), read))
    return rewritten


def _read_loaded(
    reads: Reads, manager: KVCacheManager, admission: Admission, load: Load, group: Group
) -> list[int]:
    size, start = group.block_size, admission.hit_tokens
    first = load.start // size
    targets = admission.block_ids[group.number][first : -(-start // size)]
    ids = [i if i in reads.unread_loads else NULL_BLOCK for i in targets]
    # If vLLM has gone back by more than the last token, the end of the load has failed.
    end = load.end if start >= load.end - 1 else start
    num_full = max(end // size - first, 0)
    if group.kind is CacheKind.RECURRENT:
        for block_id in ids[:num_full]:
            if reads.add_state(manager.block_pool.blocks[block_id], "load"):
                ids[ids.index(block_id)] = NULL_BLOCK
        num_full = 0
    else:
        content_at = reads.contents_from(admission.request, size, first)
        reads.add("load", group.number, ids[:num_full], content_at)
    reads.add("load", group.number, ids[num_full:], is_final=False)
    return targets
