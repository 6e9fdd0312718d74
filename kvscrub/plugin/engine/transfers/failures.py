"""Undoes what was computed from a synchronous load that failed.

Such a load runs inside a step, so its failure is known only after that step, and any step in
flight, has computed from the empty blocks and hashed the results. vLLM evicts those blocks only if
their request is still running, and before 0.36 only if it fails the request. Otherwise it moves the
request's position back, which the V2 runner and asynchronous scheduling do not follow.
"""

from collections import Counter
from collections.abc import Collection

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat.engine import block_sizes, blocks_sent_for, copies_of
from kvscrub.plugin.compat.preemption import Admission
from kvscrub.plugin.compat.protocols import EngineCore, Request
from kvscrub.plugin.engine.steps import Step, Steps
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers


def discard_work_on_failed_loads(
    engine: EngineCore,
    invalid_ids: Collection[int],
    step: Step,
    steps: Steps,
    transfers: TransferRules,
) -> list[Request]:
    """Evict the blocks, and drop the outputs. Return the requests that they belong to."""
    manager, this_and_later = engine.scheduler.kv_cache_manager, [step, *steps.in_flight]
    sizes, outputs = block_sizes(manager), [one.output for one in this_and_later]
    bad_ids, affected = set(invalid_ids), dict[str, Request]()
    # In this order, because a request can hit what an earlier one has computed.
    for one in this_and_later:
        bad_ids |= copies_of(bad_ids, one.output)
        for admission in one.admissions:
            if (first_bad := _first_bad_token(admission, sizes, bad_ids)) is None:
                continue
            request = affected[admission.request.request_id] = admission.request
            tables = zip(admission.block_ids, sizes, strict=True)
            sound_ids = {NULL_BLOCK}.union(*(table[: first_bad // size] for table, size in tables))
            bad_ids |= blocks_sent_for({request.request_id}, outputs) - sound_ids
            # Its load could fail for ever, and a connector may have stored the bad blocks.
            transfers.refuse_loads(request, first_bad)
    if affected:
        manager.block_pool.evict_blocks(bad_ids)
        steps_to_undo = Counter(
            name for one in this_and_later for name in one.drop_outputs(affected)
        )
        call_workers(engine, worker_calls.undo_steps, dict(steps_to_undo))
    return list(affected.values())


def _first_bad_token(admission: Admission, sizes: list[int], bad_ids: set[int]) -> int | None:
    """Return where the first bad block of the request's hit starts, or None if it has none."""
    starts = (
        start
        for table, size in zip(admission.block_ids, sizes, strict=True)
        for start, block_id in zip(range(0, admission.hit_tokens, size), table, strict=False)
        if block_id in bad_ids
    )
    return min(starts, default=None)
