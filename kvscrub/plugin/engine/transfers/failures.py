"""Undoes what was computed from a synchronous load that failed.

Such a load runs inside a step, so its failure is known only after that step, and any step in
flight, has computed from the empty blocks and hashed the results. vLLM evicts those blocks only if
their request is still running, and before 0.36 only if it fails the request. Otherwise it moves the
request's position back, which the V2 runner and asynchronous scheduling do not follow.
"""

from collections.abc import Collection

from kvscrub.integration.zeroer import NULL_BLOCK
from kvscrub.plugin.compat import preemption
from kvscrub.plugin.compat.engine import block_sizes, blocks_sent_for
from kvscrub.plugin.compat.protocols import Request, Scheduler
from kvscrub.plugin.engine.steps import Step, Steps
from kvscrub.plugin.engine.transfers.rules import TransferRules


def discard_work_on_failed_loads(
    scheduler: Scheduler,
    invalid_ids: Collection[int],
    step: Step,
    steps: Steps,
    transfers: TransferRules,
) -> list[Request]:
    """Evict the blocks, and drop the outputs. Return the requests that must be recomputed."""
    manager, outputs = scheduler.kv_cache_manager, [one.output for one in (step, *steps.in_flight)]
    # A request may have been preempted or aborted since, so take its blocks from its admission.
    admissions = [one for output in outputs for one in preemption.admissions_in(output)]
    bad_ids, affected = set(invalid_ids), {}
    for request_id, hit_tokens, tables in admissions:
        sound_ids = {NULL_BLOCK}
        is_affected = False
        for table, block_size in zip(tables, block_sizes(manager), strict=True):
            hit = table[: -(-hit_tokens // block_size)]
            first_bad = next((at for at, i in enumerate(hit) if i in bad_ids), None)
            is_affected |= first_bad is not None
            sound_ids.update(hit[:first_bad])
        if is_affected:
            affected[request_id] = hit_tokens
            bad_ids |= blocks_sent_for({request_id}, outputs) - sound_ids
    if not affected:
        return []

    manager.block_pool.evict_blocks(bad_ids)
    for one in (step, *steps.in_flight):
        one.drop_outputs(affected)
    requests = list(filter(None, map(scheduler.requests.get, affected)))
    for request in requests:
        # Its load could fail for ever, and the connector may have stored what it computed.
        transfers.refuse_loads(request, affected[request.request_id])
    return requests
