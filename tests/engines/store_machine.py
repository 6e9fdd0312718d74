"""The state machine with tenants, whose marks it follows into a connector's pool and files."""

from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
import torch

import kvscrub
from kvscrub.plugin.engine.offload import pools, tiers
from kvscrub.plugin.engine.startup import SCRUBBER
from tests.engines import connector_machine
from tests.engines.driver import driving
from tests.engines.host_pools import block_files, offload_to_real_pools, pool_rows
from tests.engines.machine import Machine
from tests.engines.marking_model import LiveByteError, StaleByteError
from tests.engines.stream import Stream
from tests.engines.tenant_machine import SALTS, _blocks_with_marks, with_tenants

WANTED = {"loads", "stores", "forgotten_slots"}
_Machine, _Model = with_tenants(
    connector_machine.MachineWithConnector, connector_machine.ModelWithTransfers
)


def slots_marked_by(salt):
    (tensors,) = pool_rows()
    return _blocks_with_marks(torch.cat(tensors, dim=1), salt)


class ModelWithStores(_Model):
    @contextmanager
    def _loading(self, block_ids):
        with super()._loading(block_ids):
            yield
        if not self._read_cache(block_ids).any(1).all():
            raise LiveByteError("a load read a slot that was zeroed")


class MachineWithStores(_Machine):
    def __init__(self, folder, *args):
        super().__init__(*args)
        self._folder, self._overwritten = folder, set()
        save = self.model.memory.save

        def note_then_save(pages):
            self._overwritten.update(slot for (_, slot, *_), _ in pages)
            save(pages)

        self.model.memory.save = note_then_save

    def run_until(self, steps, wanted=()):
        with pytest.MonkeyPatch.context() as patches:
            for module in (pools, tiers):
                patches.setattr(module, "monotonic", lambda: self._now)
            super().run_until(steps, wanted)

    def _moves(self):
        return super()._moves() | {
            self._drop_entries: 2,
            self._let_everything_expire: 4 * self._has_retention,
        }

    def _files_marked_by(self, salt):
        marked = set()
        for path in block_files(self._folder):
            with suppress(FileNotFoundError):
                content = torch.from_numpy(np.fromfile(path, np.uint8))
                marked |= {path} if _blocks_with_marks(content[None], salt) else set()
        return marked

    def _forget(self):
        self._before = {one: (slots_marked_by(one), self._files_marked_by(one)) for one in SALTS}
        self._overwritten.clear()
        super()._forget()

    def _check_forgotten(self, salt):
        super()._check_forgotten(salt)
        if left := slots_marked_by(salt) or self._files_marked_by(salt):
            raise StaleByteError(f"a forget left the tenant's marks in the store: {sorted(left)}")
        slots, files = self._before.pop(salt)
        self.counts.update(forgotten_slots=len(slots), forgotten_files=len(files))
        for other, (slots, files) in () if self._has_retention else self._before.items():
            # In the steps that a forget takes, a store can land in a slot that it has evicted.
            lost = slots - slots_marked_by(other) - self._overwritten
            if lost := lost or files - block_files(self._folder):
                raise LiveByteError(f"a forget erased other tenants' copies: {sorted(lost)}")

    def _reset(self):
        try:
            Machine._reset(self)
        except kvscrub.KVScrubError:
            return
        self.model.memory.is_discarding = True
        self._check_store_is_empty("a reset")

    def _drop_entries(self):
        """vLLM's own reset, which leaves the bytes."""
        self._drain()
        self._end_transfers()
        with suppress(NotImplementedError):
            self._driver.llm.reset_prefix_cache(reset_connector=True)

    def _let_everything_expire(self):
        self._drain()
        self._end_transfers()
        for _ in range(3):
            self._let_time_pass()
        SCRUBBER.get(self._driver.core).retention.evict_all_expired()
        self._check_store_is_empty("retention")
        self.counts["all_expired"] += 1

    def _end_transfers(self):
        self.model.memory.is_hurried = True
        for _ in range(4):
            SCRUBBER.get(self._driver.core).steps.ask_for_step()
            self._step_even_if_idle()
        self.model.memory.is_hurried = False

    def _check_store_is_empty(self, cause):
        if left := set().union(*map(slots_marked_by, SALTS)) or block_files(self._folder):
            raise StaleByteError(f"{cause} left data in the store: {sorted(left)}")


def run_machine(model, options, folder, steps, wanted, plant=None):
    with pytest.MonkeyPatch.context() as patches:
        memory, stream = offload_to_real_pools(patches), Stream(patches)
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            make_model = partial(ModelWithStores, memory, stream)
            machine = MachineWithStores(folder, driver, steps, make_model)
            machine.run_until(steps, wanted)
            return machine.counts
