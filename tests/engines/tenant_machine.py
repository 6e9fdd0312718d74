"""Tenants, forgetting and a clock for the state machine. Each tenant has marks of its own."""

import itertools

import pytest

import kvscrub
from kvscrub.plugin.engine import ledger, retention
from kvscrub.plugin.engine.forget import _Call
from kvscrub.plugin.engine.startup import SCRUBBER
from kvscrub.plugin.messages.forget import tenant_of
from tests.engines.marking_model import MARKS, LiveByteError, StaleByteError, rows_with_any

SALTS = [None, "first tenant", "second tenant", "third tenant"]
# The clock moves 2 s at a time, so a block is either too young to expire, or a second too old.
RETENTION = {"KVSCRUB_RETENTION": "5s"}
WANTED = {"forgotten", "refusals", "aborts_by_forget"}
_RETENTION_SECONDS, _TICK_SECONDS = 5, 2


def with_tenants(machine_class, model_class):
    """Returns subclasses of a `Machine` and a `MarkingModel`."""
    machine = type("MachineWithTenants", (_Forgets, machine_class), {})
    return machine, type("ModelWithTenants", (_MarksByTenant, model_class), {})


def _marks_of(salt):
    return MARKS[SALTS.index(salt) :: len(SALTS)]


class _MarksByTenant:
    def __init__(self, *args):
        super().__init__(*args)
        self._marks_by_salt = {salt: itertools.cycle(_marks_of(salt)) for salt in SALTS}
        self.take_snapshot()

    def take_snapshot(self):
        self._snapshot = self._read_cache()
        self._only_cached = self._driver.cached - self._driver.held

    def blocks_marked_by(self, salt):
        return _blocks_with_marks(self._read_cache(), salt)

    def check_others_are_unchanged(self, salt, is_freeing):
        """Since the last step or snapshot. Free mode may clear others' free blocks meanwhile."""
        others = {
            b for one in SALTS if one != salt for b in _blocks_with_marks(self._snapshot, one)
        }
        changed = rows_with_any(self._read_cache().numpy() != self._snapshot.numpy())
        if not is_freeing and (damaged := others.intersection(changed) - {0}):
            raise LiveByteError(f"a forget changed blocks {sorted(damaged)} of other tenants")
        if evicted := others & self._only_cached - self._driver.cached:
            raise LiveByteError(f"a forget evicted blocks {sorted(evicted)} of other tenants")

    def _execute(self, step):
        output = super()._execute(step)
        self.take_snapshot()
        return output

    def _run(self, name, step, new_ids):
        self._marks = self._marks_by_salt[self._driver.scheduler.requests[name].cache_salt]
        return super()._run(name, step, new_ids)


def _blocks_with_marks(cache, salt):
    marks = cache.numpy()
    # There are four tenants, and a mask is quicker than a remainder.
    is_marked = (marks - 1 < MARKS[-1]) & ((marks - 1) & 3 == SALTS.index(salt))
    return set(rows_with_any(is_marked))


class _Forgets:
    def __init__(self, driver, *args):
        super().__init__(driver, *args)
        self._now, self._last_held = 0.0, {}
        self._has_retention = driver.status["retention_seconds"] is not None
        self._is_freeing |= self._has_retention
        # This connector holds blocks for its stores, and here that looks like a request's hold.
        self._knows_ages = "Simple" not in driver.status["details"].get("connector", "")
        free_blocks = driver.pool.free_blocks

        def note_then_free(blocks, *args, **kwargs):
            blocks = list(blocks)
            self._last_held |= {block.block_id: self._now for block in blocks}
            free_blocks(blocks, *args, **kwargs)

        driver.pool.free_blocks = note_then_free

    def run_until(self, steps, wanted=()):
        with pytest.MonkeyPatch.context() as patches:
            for module in (ledger, retention):
                patches.setattr(module, "monotonic", lambda: self._now)
            super().run_until(steps, {*WANTED, *wanted})

    def _moves(self):
        return super()._moves() | {
            self._forget: 25,
            self._lose_step_in_forget: 6 * self.can_lose_steps,
            self._let_time_pass: 60,
        }

    def _lose_step_in_forget(self):
        """The call goes on when the engine has recovered, as it does in a busy loop."""
        salt = self._random.choice(SALTS[1:])
        forgetter = SCRUBBER.get(self._driver.core).forgetter
        unfinished = forgetter.check_can_forget(tenant_of(salt))
        if unfinished or not self._open:
            return
        answer = forgetter.start(_Call(tenant_of(salt), abort=False, num_requests=0))
        was_waiting = not answer.done()
        if self._fail_during(self._step):
            assert answer.done(), "a forget still waits for a step that was lost"
            self.counts.update(lost_steps=1, lost_in_forget=was_waiting)
        while not answer.done():
            self._step_even_if_idle()
        self._check_forgotten(salt)

    def _on_finish(self, output):
        """`_forget` has closed the requests that it aborted."""
        if output.outputs[0].finish_reason != "abort":
            super()._on_finish(output)

    def _salt(self):
        return self._random.choice(SALTS)

    def _forget(self):
        salt, abort = self._random.choice(SALTS[1:]), self._random.random() < 0.5
        unfinished = {
            request.request_id.rpartition("-")[0]
            for request in self._driver.scheduler.requests.values()
            if request.cache_salt == salt and not request.is_finished()
        }
        marked = self.model.blocks_marked_by(salt) - {0}
        self.model.take_snapshot()
        try:
            receipt = kvscrub.forget(self._driver.llm, salt, abort=abort)
        except kvscrub.KVScrubError:
            if abort or not unfinished:
                raise
            self.counts["refusals"] += 1
            return
        assert receipt["aborted_requests"] == len(unfinished) * abort
        for name in unfinished:
            del self._open[name]
        self.counts.update(forgotten=len(marked), aborts_by_forget=len(unfinished))
        self._check_forgotten(salt)
        self.model.check_others_are_unchanged(salt, self._is_freeing)

    def _check_forgotten(self, salt):
        if left := self.model.blocks_marked_by(salt):
            raise StaleByteError(f"a forget left the tenant's marks in blocks {sorted(left)}")

    def _let_time_pass(self):
        driver = self._driver
        self._now += _TICK_SECONDS
        ages = {b: self._now - self._last_held[b] for b in driver.cached - driver.held}
        if self._knows_ages:
            status = driver.status
            assert status["cached_blocks"] == len(ages)
            assert status["oldest_cached_seconds"] == max(ages.values(), default=None)

        # As an idle busy loop does when its wait for input times out.
        driver.core.post_step(False)
        too_old = {b for b, age in ages.items() if self._has_retention and age > _RETENTION_SECONDS}
        if kept := too_old & driver.cached:
            raise StaleByteError(f"blocks {sorted(kept)} are cached for longer than the retention")
        if self._knows_ages and (lost := ages.keys() - too_old - driver.cached):
            raise LiveByteError(f"blocks {sorted(lost)} expired early")
        self.counts["expired"] += len(too_old)
