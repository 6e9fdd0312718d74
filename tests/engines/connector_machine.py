"""The state machine beside a connector whose stores read late, and whose loads write early.

The runner's own `execute_model` applies each step, so the order of its calls is vLLM's.
"""

from contextlib import contextmanager, suppress
from functools import partial

import pytest

import kvscrub
from kvscrub.plugin.engine.transfers.rules import TransferRules
from tests.engines.driver import driving
from tests.engines.machine import Machine, engine_for
from tests.engines.marking_model import MarkingModel, StaleByteError, without_requests
from tests.engines.mla import fill_cache_instead_of_attending, keep_prefix_caching
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    THIRD_PARTY,
    connector_config,
    multi,
    offload_to_host_memory,
)
from tests.engines.releases import RELEASE, selecting
from tests.engines.stream import Stream

CONNECTORS = {
    "offloading": connector_config(OFFLOADING),
    "on_preemption": connector_config(OFFLOADING, store_trigger="on_preemption"),
    "simple": connector_config(SIMPLE),
    "vouched": connector_config("LoadsInStep", THIRD_PARTY),
    "unordered": connector_config("LoadsAtOnce", THIRD_PARTY),
    "subclass": connector_config("OffloadingWithOwnLoads", THIRD_PARTY),
}
CONNECTORS["multi"] = multi(CONNECTORS["vouched"], CONNECTORS["offloading"])
SETTINGS = {"KVSCRUB_BACKEND": "torch", "KVSCRUB_ORDERED_CONNECTORS": f"{THIRD_PARTY}.LoadsInStep"}
WANTED = {"aborts", "preemptions", "loads", "stores"}


class ModelWithTransfers(MarkingModel):
    def __init__(self, memory, stream, driver, random):
        super().__init__(driver, random)
        self._stream, self._is_protected = stream, driver.status["protected"]
        self.memory = memory
        memory.loading, memory.counts = self._loading, self.counts

    @contextmanager
    def _loading(self, block_ids):
        new_ids = self._new_ids.intersection(block_ids) - self._stream.copied_into
        if self._is_protected and (stale := new_ids & self.dirty_blocks()):
            raise StaleByteError(f"blocks {sorted(stale)} hold data when a load begins")
        yield
        self._accept(block_ids)

    def _accept(self, block_ids):
        self._new_ids.difference_update(block_ids)
        self._written[block_ids] = self._read_cache(block_ids)

    def _apply(self, step):
        copies = getattr(step, "kv_cache_block_copies", None) or ()
        self._stream.copied_into = {destination for _, destination in copies}
        waits_before, loads_before = self._stream.waits_for_events, self.counts["loads"]
        self._transfers = self._driver.worker.model_runner.execute_model(
            without_requests(step, "kv_connector_metadata", "finished_req_ids")
        ).kv_connector_output
        self._stream.run()
        self._stream.copied_into, self.memory.is_discarding = set(), False
        if self._is_protected:
            has_waited = self._stream.waits_for_events > waits_before
            assert not has_waited or self.counts["loads"] > loads_before, "a needless wait"
        else:
            self._accept(self._blocks_of_unfinished_loads())

    def _blocks_of_unfinished_loads(self):
        scheduler = self._driver.scheduler
        return [
            block
            for name, request in scheduler.requests.items()
            if request.status.name == "WAITING_FOR_REMOTE_KVS"
            for table in scheduler.kv_cache_manager.get_block_ids(name)
            for block in self._new_ids.intersection(table)
        ]

    def _output(self):
        output = super()._output()
        output.kv_connector_output = self._transfers
        return output


class MachineWithConnector(Machine):
    # A transfer that a lost step would have started never ends, with or without kvscrub.
    can_lose_steps = False

    def _reset(self):
        # A reset is refused while a transfer holds blocks.
        with suppress(kvscrub.KVScrubError):
            super()._reset()
            # The next step ends the stores that were running, and the connector drops them.
            self.model.memory.is_discarding = True

    def _check_nothing_remains(self):
        """Take the steps that a busy loop would take before it waits for input, and no more."""
        self.model.memory.is_hurried = True
        while self._driver.scheduler.has_requests() or self._driver.core.batch_queue:
            self._step_even_if_idle()
        self.model.memory.is_hurried = False
        super()._check_nothing_remains()


def start_stores_without_a_forward_pass(patches):
    """Here no step has one, and vLLM 0.29's `SimpleCPUOffloadConnector` would never store."""
    from vllm.v1.simple_kv_offload.worker import SimpleCPUOffloadWorker as Worker

    start_load_kv = Worker.start_load_kv
    patches.setattr(Worker, "start_load_kv", lambda it: (start_load_kv(it), it.wait_for_save()))


def no_flush_for_freed_blocks(patches):
    """A fault to plant."""
    build_metadata = TransferRules.build_metadata

    def build_without_freed(rules, build, step, freed, with_groups):
        return build_metadata(rules, build, step, (), with_groups)

    patches.setattr(TransferRules, "build_metadata", build_without_freed)


def run_machine(model, options, steps, plant, extend):
    from tests.engines.third_party import NeverFlushes, Shared

    with pytest.MonkeyPatch.context() as patches:
        memory, stream = offload_to_host_memory(patches), Stream(patches)
        patches.setattr(NeverFlushes, "shared", Shared(memory), raising=False)
        if model.endswith("mla"):
            fill_cache_instead_of_attending(patches)
            keep_prefix_caching(patches)
        if RELEASE == (0, 29):
            start_stores_without_a_forward_pass(patches)
        if plant:
            plant(patches)
        with driving(model, options, watched=False) as driver:
            machine_class, model_class = MachineWithConnector, ModelWithTransfers
            if extend:
                machine_class, model_class = extend(machine_class, model_class)
            machine = machine_class(driver, steps, partial(model_class, memory, stream))
            machine.run_until(steps, WANTED)
            return machine.counts, driver.status


def run(
    host,
    name,
    connector,
    steps,
    *,
    mode,
    runner="V2",
    asynchronous=True,
    plant=None,
    extend=None,
    settings=(),
):
    """`extend` takes the classes of the machine and its model, and returns subclasses."""
    model, options = engine_for(host, name, asynchronous=asynchronous)
    options |= {"kv_transfer_config": CONNECTORS[connector]}
    if name in ("dense", "mla"):
        # With more blocks, 0.23 never has to preempt.
        options["num_gpu_blocks_override"] = 16
    if name == "mla":
        options |= {"load_format": "dummy", "dtype": "float16"}
    environment = SETTINGS | selecting(runner) | {"KVSCRUB_MODE": mode}
    environment |= dict(settings)
    return host.run(run_machine, model, options, steps, plant, extend, environment=environment)
