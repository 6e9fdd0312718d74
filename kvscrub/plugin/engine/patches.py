"""Every method of vLLM's that kvscrub wraps in the engine core, and why.

The table is installed once, when the scheduler exists, and nothing else in the engine patches vLLM.
"""

from collections.abc import Iterator
from functools import partial

from kvscrub.integration.attributes import require
from kvscrub.plugin.compat import connector_probes, probes
from kvscrub.plugin.compat.connector_internals import is_offloading_before_0_35
from kvscrub.plugin.compat.connectors import with_members
from kvscrub.plugin.compat.engine import has_busy_loop
from kvscrub.plugin.compat.protocols import KVConnector
from kvscrub.plugin.engine.between_steps import BetweenSteps
from kvscrub.plugin.engine.scrubber import Scrubber
from kvscrub.plugin.patching import Attachment, Patch, Patches
from kvscrub.plugin.workarounds import (
    advanced_states,
    block_hashes,
    early_frees,
    encoder_names,
    evicted_stores,
    finished_stores,
    overstated_hits,
    unwritten_blocks,
)

PATCHES: Attachment[Patches] = Attachment("patches")
"""Kept on the engine core. After `uninstall`, an idle engine steps as stock vLLM's does."""


def engine_patches(scrubber: Scrubber) -> Iterator[Patch]:
    engine, plan = scrubber.engine, scrubber.transfers.plan
    scheduler, pool = engine.scheduler, scrubber.ledger.pool
    manager = scheduler.kv_cache_manager
    coordinator, calls = manager.coordinator, BetweenSteps(scrubber)

    # Status and resets also work while kvscrub is disabled, and need these.
    yield Patch(scheduler, "add_request", calls.add_request)
    yield Patch(scheduler, "set_pause_state", calls.set_pause_state)
    yield Patch(engine, "collective_rpc", calls.collective_rpc)
    # A request leaves its token ids and its images behind when it ends.
    encoder_cache = require(scheduler, "encoder_cache_manager")
    yield Patch(encoder_cache, "free", scrubber.tenant_data.release_inputs)
    # The input thread answers heartbeats, which say whether the engine is blocked on purpose.
    if has_busy_loop(engine):
        yield Patch(require(engine, "input_queue"), "put_nowait", scrubber.responder.queue_input)
        yield Patch(engine, "_invoke_utility_method", scrubber.responder.invoke_utility_method)
    # A reset must know which connectors have emptied their stores. Before 0.34, it can also stop
    # an `OffloadingConnector` whose stores are running.
    for member in dict.fromkeys([*plan.outermost, *plan.with_own_cache]):
        yield Patch(member, "reset_cache", partial(scrubber.transfers.reset_cache, member))
    # A reset can abort a request whose tokens that connector would take for computed.
    for member in filter(is_offloading_before_0_35, plan.without_multi):
        limit_stores = partial(finished_stores.store_only_computed_tokens, member)
        yield Patch(require(member, "connector_scheduler"), "request_finished", limit_stores)
    # A proxy drops an encoder's names for its outputs. This can go when 0.30 is the oldest release.
    if encoder_names.is_needed(engine.vllm_config):
        encoder = require(scheduler, "ec_connector")
        yield Patch(encoder, "request_finished", encoder_names.report_no_shapes)
    # Forget, retention and reset must know which slots and files an offloading connector fills.
    yield from scrubber.offload.patches()
    if not scrubber.ledger.is_kept:
        return

    # The step. `has_requests` decides whether there is one, and asks the first of these only if no
    # request is unfinished, so a busy engine does not pay for it.
    yield Patch(scheduler, "has_finished_requests", scrubber.has_finished_requests)
    yield Patch(scheduler, "schedule", scrubber.schedule)
    yield Patch(scheduler, "update_from_output", scrubber.update_from_output)
    yield Patch(engine, "post_step", scrubber.post_step)

    # The ledger. Every cache group allocates through `get_new_blocks`, and a prefix hit never does.
    yield Patch(pool, "get_new_blocks", scrubber.get_new_blocks)
    yield Patch(coordinator, "allocate_new_computed_blocks", scrubber.allocate_new_computed_blocks)
    yield Patch(pool, "free_blocks", scrubber.free_blocks)
    yield Patch(pool, "evict_blocks", scrubber.evict_blocks)
    yield Patch(pool, "reset_prefix_cache", scrubber.reset_block_pool)
    # Checks and a connector's rules depend on who releases a block, which the pool is not told.
    # From 0.24, vLLM can also take a request's blocks and free them after the steps in flight.
    if scrubber.checker or plan.outermost:
        yield Patch(manager, "free", scrubber.release_request)
        if probes.POP_BLOCKS_FOR_FREE.exists_on(manager):
            yield Patch(manager, probes.POP_BLOCKS_FOR_FREE.name, scrubber.release_request)

    # These calls can free blocks and leave the engine with no step to take. A busy loop takes a
    # step after an abort, but an in-process engine does not.
    yield Patch(engine, "reset_prefix_cache", calls.reset_prefix_cache)
    if not has_busy_loop(engine):
        yield Patch(engine, "abort_requests", calls.abort_requests)
    # A caller that owns the workers can put them to sleep while the engine is paused.
    yield Patch(engine, "resume_scheduler", calls.resume_scheduler)
    # An adapter that is loaded again may have other weights.
    if scrubber.keys:
        yield Patch(engine, "add_lora", calls.add_lora)
        yield Patch(engine, "remove_lora", calls.remove_lora)
    # An idle busy loop would wait for input for ever, while cached blocks expire or go unchecked.
    has_timers = scrubber.retention or (scrubber.checker and scrubber.checker.background)
    if has_timers and has_busy_loop(engine):
        yield Patch(require(engine, "input_queue"), "get", calls.wait_for_input)

    # A preemption can take tokens out of the step after their blocks were hashed.
    yield Patch(
        scheduler, "_preempt_request", partial(unwritten_blocks.evict_then_preempt, manager)
    )
    # A step copies a block that it has yet to fill. This can go when 0.36 is the oldest release.
    if unwritten_blocks.may_copy_too_early(manager):
        wait_for_source = partial(
            unwritten_blocks.allocate_if_source_is_written, scheduler, scrubber.ledger.new_blocks
        )
        yield Patch(manager, "allocate_slots", wait_for_source)
    # A running state gets its prompt's hash. This can go when 0.33 is the oldest release.
    for group in advanced_states.affected_managers(manager):
        yield Patch(group, probes.CACHE_PARTIAL_TAIL.name, advanced_states.cache_prompt_once)
    # With a drafter, a hit can be longer than its blocks. This can go when 0.26 is the oldest.
    if overstated_hits.is_needed(scheduler):
        find_hit = partial(overstated_hits.look_no_further_for_mamba, coordinator)
        yield Patch(coordinator, "find_longest_cache_hit", find_hit)
    # A hash keeps a token that streamed input has replaced. This can go when 0.32 is the oldest.
    if block_hashes.keeps_hash_of_replaced_token():
        rehash = partial(block_hashes.rehash_replaced_token, scheduler)
        yield Patch(scheduler, "_update_request_as_session", rehash)
    # A window frees a block that is still in use. This can go when 0.26 is the oldest release.
    if early_frees.is_needed(scheduler):
        keep_blocks = partial(early_frees.ignore_tokens_in_flight, scheduler)
        yield Patch(coordinator, "remove_skipped_blocks", keep_blocks)

    for connector in plan.outermost:
        yield from _connector_patches(scrubber, connector)


def _connector_patches(scrubber: Scrubber, connector: KVConnector) -> Iterator[Patch]:
    rules, plan = scrubber.transfers, scrubber.transfers.plan
    manager = scrubber.engine.scheduler.kv_cache_manager

    # A step ends the stores from the blocks that it clears.
    yield Patch(connector, "build_connector_meta", scrubber.build_connector_meta)

    # A load waits for the step's clear, and the targets of one that cannot wait are not cleared.
    # From 0.36, a `MultiConnector` can ask a member for a range of tokens through a second method.
    for member in dict.fromkeys([connector, *plan.with_unordered_loads, *plan.without_multi]):
        yield Patch(member, "get_num_new_matched_tokens", partial(rules.match_tokens, member))
        yield Patch(member, "update_state_after_alloc", partial(rules.load_tokens, member))
        if connector_probes.RANGE_LOAD.exists_on(member):
            yield Patch(member, connector_probes.RANGE_LOAD.name, partial(rules.load_range, member))
    if plan.with_unordered_loads:
        yield Patch(connector, "update_connector_output", rules.update_connector_output)

    # A decode server must know which weights computed the KV that it receives.
    if keys := scrubber.keys:
        yield Patch(scrubber.engine.scheduler, "_connector_finished", keys.connector_finished)

    # A store with keys of its own must not see the requests that they cannot tell apart.
    for member in plan.with_own_keys:
        yield Patch(member, "on_new_request", partial(rules.store_keys.on_new_request, member))
        yield Patch(member, "request_finished", partial(rules.store_keys.request_finished, member))
        if member is not connector:
            build = partial(rules.store_keys.build_connector_meta, member)
            yield Patch(member, "build_connector_meta", build)

    # A late peer can read the blocks of a lease that has run out.
    for member, lease in plan.leases:
        start_lease = partial(rules.request_finished, partial(lease, member))
        yield Patch(member, "request_finished", start_lease)
        if connector_probes.HYBRID_REQUEST_FINISHED.exists_on(member):
            yield Patch(member, connector_probes.HYBRID_REQUEST_FINISHED.name, start_lease)

    # A prefix hit comes without its recurrent state. This can go when 0.27 is the oldest release.
    if rules.hybrid_hits:
        yield Patch(manager.coordinator, probes.HIT_PER_GROUP.name, rules.hybrid_hits.find_hit)

    # `SimpleCPUOffloadConnector` does not expect us to evict a block while it is storing it.
    for member in with_members(connector):
        offloading = connector_probes.SIMPLE_OFFLOAD_SCHEDULER.read(member)
        if connector_probes.SIMPLE_STORE_COMPLETION.exists_on(offloading):
            complete = partial(evicted_stores.complete_if_cached, offloading, manager.block_pool)
            yield Patch(offloading, connector_probes.SIMPLE_STORE_COMPLETION.name, complete)
