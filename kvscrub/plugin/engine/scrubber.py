"""One step of the engine, in order, and what the block pool tells the ledger meanwhile.

Each public method wraps vLLM's method of the same name, which it receives as `original`.
`patches.py` says which of them an engine gets. Several run in every step, where each Python call
shows in a small model's speed, so they test for work before they call a client.
"""

import sys
from collections.abc import Callable, Iterable, Sequence

from kvscrub.integration.step_ids import StepIds
from kvscrub.plugin.compat.engine import (
    block_tables,
    request_in_allocation,
    request_that_skips,
)
from kvscrub.plugin.compat.outputs import OutputsByClient
from kvscrub.plugin.compat.preemption import admissions_in, drop_outputs, may_resume_as_cached
from kvscrub.plugin.compat.protocols import (
    EngineCore,
    KVCacheBlock,
    ModelRunnerOutput,
    Request,
    SchedulerOutput,
)
from kvscrub.plugin.engine.checksums.checker import Checker
from kvscrub.plugin.engine.forget import Forgetter
from kvscrub.plugin.engine.heartbeat import HeartbeatResponder
from kvscrub.plugin.engine.idle import IdleClearer
from kvscrub.plugin.engine.keys.requests import RequestKeys, has_anything_to_key
from kvscrub.plugin.engine.ledger import Ledger
from kvscrub.plugin.engine.offload.tiers import OffloadTiers
from kvscrub.plugin.engine.pause import Pauses
from kvscrub.plugin.engine.recovery.requests import NanRecovery
from kvscrub.plugin.engine.recovery.restarts import Restarter
from kvscrub.plugin.engine.reset import Resetter
from kvscrub.plugin.engine.retention import Retention
from kvscrub.plugin.engine.status import StatusReporter
from kvscrub.plugin.engine.steps import Steps
from kvscrub.plugin.engine.tenant_data import TenantData
from kvscrub.plugin.engine.transfers.failures import discard_work_on_failed_loads
from kvscrub.plugin.engine.transfers.plan import ConnectorPlan
from kvscrub.plugin.engine.transfers.rules import TransferRules
from kvscrub.plugin.engine.verifier import Verifier
from kvscrub.plugin.messages.forget import tenant_of
from kvscrub.plugin.settings import OnNan, OnUpdate, Settings
from kvscrub.plugin.workarounds import padded_prompts
from kvscrub.plugin.workarounds.block_hashes import NameClashes
from kvscrub.plugin.workarounds.freed_entries import FreedEntries


class Scrubber:
    """Until `enable` is called, it serves only status, reset and audit."""

    def __init__(self, engine: EngineCore, settings: Settings, plan: ConnectorPlan) -> None:
        self.engine, self.settings, self._scheduler = engine, settings, engine.scheduler
        self.ledger = Ledger(
            engine.scheduler,
            is_free_mode=settings.clears_freed_blocks,
            can_clear_early=not plan.with_untracked_transfers,
        )
        self.steps, self.restarter = Steps(engine), Restarter(engine)
        self._preempter = self.restarter.preempter
        self._may_resume_as_cached = may_resume_as_cached(engine.scheduler)
        self.transfers = TransferRules(engine.scheduler, plan, self.ledger)
        self.offload = OffloadTiers(engine, plan, self.ledger, settings.retention_seconds)

        self.idle = IdleClearer(engine, self.ledger, self.steps, self.transfers)
        self.pauses = Pauses(engine, self.steps)
        self.status = StatusReporter(engine, self.ledger, self.pauses)
        self.responder = HeartbeatResponder(engine)
        self.resetter = Resetter(engine, settings.strict, self.ledger, self.transfers, self.offload)
        self.forgetter = Forgetter(engine, self.ledger, self.steps, self.transfers, self.offload)
        self.tenant_data = TenantData(engine)
        self.name_clashes: NameClashes | None = None
        self.retention: Retention | None = None
        self.recovery: NanRecovery | None = None
        self.checker: Checker | None = None
        self.verifier: Verifier | None = None
        self.keys: RequestKeys | None = None
        self._freed_entries: FreedEntries | None = None
        self.padding: padded_prompts.PromptPadding | None = None
        self._with_groups = False

    def enable(
        self, with_groups: bool, freed_entries: FreedEntries | None, checker: Checker | None
    ) -> None:
        """`with_groups` says that some worker must be told which cache group received a block."""
        engine, settings, ledger = self.engine, self.settings, self.ledger
        ledger.is_kept = True
        self._with_groups, self._freed_entries = with_groups, freed_entries
        if padded_prompts.is_needed(engine.scheduler):
            self.padding = padded_prompts.PromptPadding(engine.scheduler)
        if NameClashes.is_needed(engine.scheduler):
            seen = self.tenant_data.seen
            self.name_clashes = NameClashes(lambda name: seen.has(tenant_of(name)) is not False)
        if seconds := settings.retention_seconds:
            self.retention = Retention(engine, seconds, ledger, self.steps, self.offload)
        if settings.on_update is OnUpdate.INVALIDATE and has_anything_to_key(engine):
            self.keys = RequestKeys(engine, self.transfers)
        owners = ledger, self.steps, self.transfers, self.restarter
        if settings.on_nan is not OnNan.OFF:
            self.recovery = NanRecovery(engine, settings.on_nan, *owners)
        if checker:
            self.checker = self.restarter.checker = self.status.checker = checker
            self.verifier = Verifier(engine, checker, *owners)

    # One step.

    def has_finished_requests(self, original: Callable[[], bool]) -> bool:
        """If this is true, an engine with no request to run takes a step with no tokens."""
        return original() or self._needs_step()

    def schedule(
        self, original: Callable[..., SchedulerOutput], *args: object, **kwargs: object
    ) -> SchedulerOutput:
        ledger, steps, checker = self.ledger, self.steps, self.checker
        if steps.in_flight and steps.has_lost_steps():
            self._take_over_lost_steps()
        if (keys := self.keys) and (keys.looks_at_every_step or keys.versions.are_weights_stale):
            keys.before_step()
        # Choose the freed blocks first, because a step can still read a block that its own
        # scheduling frees, such as the source of a copy.
        if ledger.due:
            steps.next.flushed |= ledger.take_due(self.transfers.blocks_in_stores())
        if self.padding:
            self.padding.turn_on_or_off()

        output = original(*args, **kwargs)  # With a connector, this calls `build_connector_meta`.

        if ledger.new_blocks:
            self._list_new_blocks(output)
        if self._with_groups and output.new_block_ids_to_zero:
            self._add_groups(output)
        # vLLM also runs steps with no tokens while the cache is asleep, so those clear nothing.
        if ledger.flushed and output.total_num_scheduled_tokens:
            listed = ledger.append_flushed_to(StepIds.of(output.new_block_ids_to_zero))
            if listed.freed:
                output.new_block_ids_to_zero = listed
            ledger.flushed.clear()
        if self._freed_entries:
            self._freed_entries.add_to_step(output)
        if self._preempter.unannounced:
            self._preempter.announce(output)
        if output.scheduled_new_reqs or self._may_resume_as_cached:
            steps.next.admissions = admissions_in(output, self._scheduler)
            if self.recovery:
                self.recovery.note_admitted(steps.next)
        if loads := self.transfers.started_loads:
            self.transfers.started_loads = []
        # The workers must read the last step's blocks before this step can reuse them.
        if checker and (checker.checks.open or steps.next.admissions or loads):
            checker.before_step(steps.next, loads)
        step = steps.begin(output)
        if checker:
            checker.after_step(step)
        return output

    def build_connector_meta(
        self, original: Callable[[SchedulerOutput], object], scheduler_output: SchedulerOutput
    ) -> object:
        """Some connectors read the list of blocks to zero, so complete it before they see it."""
        self.transfers.skip_unsafe_clears(scheduler_output)
        if self.ledger.new_blocks:
            self._list_new_blocks(scheduler_output)
        self._preempter.announce(scheduler_output)
        metadata = self.transfers.build_metadata(
            original, scheduler_output, self.steps.next.flushed, self._with_groups
        )
        if self.offload.servers:
            self.offload.note_step(metadata)
        return metadata

    def update_from_output(
        self,
        original: Callable[[SchedulerOutput, ModelRunnerOutput], OutputsByClient],
        scheduler_output: SchedulerOutput,
        model_runner_output: ModelRunnerOutput,
    ) -> OutputsByClient:
        step = self.steps.end(scheduler_output)
        recovery, checker, verifier = self.recovery, self.checker, self.verifier
        if not step:
            return original(scheduler_output, model_runner_output)
        of_connector, to_recompute = model_runner_output.kv_connector_output, None
        if of_connector and of_connector.invalid_block_ids:
            to_recompute = discard_work_on_failed_loads(
                self.engine, of_connector.invalid_block_ids, step, self.steps, self.transfers
            )
        if step.dropped:
            drop_outputs(model_runner_output, step.dropped)
        found = checker.conclude_due(step) if checker and checker.checks.pending else []
        with_nan = recovery.remove_nans(step, model_runner_output, found) if recovery else []
        if verifier and found and verifier.repair.isolate(found, step, with_nan):
            drop_outputs(model_runner_output, step.dropped)

        outputs = original(scheduler_output, model_runner_output)

        if to_recompute:
            # Under `kv_load_failure_policy="fail"`, vLLM has ended those that were still running.
            self.restarter.preempt([one for one in to_recompute if not one.is_finished()])
        if recovery and (with_nan or recovery.open_events):
            recovery.restart_or_end(with_nan, step, found, outputs)
        if verifier:
            if found:
                verifier.repair.conclude(found)
            verifier.end_step(outputs)
        return outputs

    def post_step(self, original: Callable[[bool], None], model_executed: bool) -> None:
        """A busy loop also calls this when it has woken and found no step to take."""
        original(model_executed)
        if self.retention:
            self.retention.evict_some_expired()
        if self.offload.zeroing:
            self.offload.give_back_zeroed()
        if self.verifier and not model_executed:
            self.verifier.check_while_idle()
        if self.ledger.due or self.ledger.flushed:
            self.idle.clear_after_step(model_executed)
        while self.steps.callbacks_to_run:
            self.steps.callbacks_to_run.popleft()()

    def _needs_step(self) -> bool:
        steps = self.steps
        if steps.next.callbacks or steps.callbacks_to_run or steps.has_lost_steps():
            return True
        if self.verifier and self.verifier.needs_step():
            return True
        # Some executors refuse every call while they sleep.
        return bool(self.ledger.due) and not self.engine.model_executor.is_sleeping

    def _take_over_lost_steps(self) -> None:
        """The workers may not have run these steps, so their flushes and clears are due again."""
        for step in self.steps.take_lost_steps():
            listed = StepIds.of(step.output.new_block_ids_to_zero)
            # A new block has a hash that nothing wrote, and its last owner's data.
            self.ledger.erase(set(listed.without_freed()), "allocate")
            self.ledger.mark_due([*listed, *step.flushed])
        self.transfers.note_lost_flush()

    def _list_new_blocks(self, output: SchedulerOutput) -> None:
        new_blocks = self.ledger.new_blocks
        if output.new_block_ids_to_zero:
            new_blocks.update(dict.fromkeys(output.new_block_ids_to_zero))
        output.new_block_ids_to_zero = list(new_blocks)
        new_blocks.clear()

    def _add_groups(self, output: SchedulerOutput) -> None:
        """Tell the workers which cache group received each block, where memory is by group.

        Read it from the step's block tables, and not at allocation: after a preemption, a block can
        go to a second group within the same step.
        """
        listed = output.new_block_ids_to_zero = StepIds.of(output.new_block_ids_to_zero)
        new_ids = set(listed)
        listed.groups = dict(listed.groups) | {
            block_id: group
            for table in block_tables(output)
            for group, block_ids in enumerate(table)
            for block_id in block_ids
            if block_id in new_ids
        }
        # Once a request holds a block, forget and retention cannot reach its last group's memory.
        listed.in_every_group = self.ledger.has_seen_salt or self.retention is not None

    # The block pool.

    def get_new_blocks(
        self, original: Callable[[int], list[KVCacheBlock]], num_blocks: int
    ) -> list[KVCacheBlock]:
        blocks, owner = original(num_blocks), None
        if self.ledger.needs_owners:
            owner = request_in_allocation(sys._getframe(1), self._scheduler)
        self.ledger.note_allocated(blocks, owner)
        self.transfers.note_allocated(blocks)
        if self.checker:
            self.checker.planner.note_allocated(blocks)
        return blocks

    def allocate_new_computed_blocks(
        self,
        original: Callable[..., None],
        request_id: str,
        new_computed_blocks: Sequence[Sequence[KVCacheBlock]],
        *args: object,
        **kwargs: object,
    ) -> None:
        original(request_id, new_computed_blocks, *args, **kwargs)
        self.ledger.note_hit(new_computed_blocks)

    def free_blocks(
        self,
        original: Callable[..., None],
        ordered_blocks: Iterable[KVCacheBlock],
        *args: object,
        **kwargs: object,
    ) -> None:
        blocks = list(ordered_blocks)
        original(blocks, *args, **kwargs)
        if blocks:
            self.ledger.note_freed(blocks)
            self.transfers.note_freed(blocks)
            if self.checker and self.checker.planner.watches_frees:
                passed_by = request_that_skips(sys._getframe(1), self._scheduler)
                self.checker.planner.note_freed(blocks, passed_by)

    def release_request(self, original: Callable[[Request], object], request: Request) -> object:
        """The request gives up all its blocks, because it has finished or is preempted."""
        if self.transfers.plan.outermost:
            self.transfers.note_release(request)
            self.offload.note_use(request)
        if self.checker:
            self.checker.finishes.note_release(request)
        return original(request)

    def evict_blocks(self, original: Callable[[set[int]], None], block_ids: set[int]) -> None:
        # `Ledger.erase` has made its blocks due already, and its caller sees to their clear.
        are_all_due = self.ledger.due.issuperset(block_ids)
        original(block_ids)
        self.ledger.note_evicted(block_ids)
        if not are_all_due:
            self.idle.clear_if_idle()

    def reset_block_pool(self, original: Callable[[], bool]) -> bool:
        """Wraps the pool's `reset_prefix_cache`."""
        if has_succeeded := original():
            self.ledger.note_all_evicted()
        return has_succeeded
