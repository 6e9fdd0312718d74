"""The state machine with tenants, and with a pool so small that its slots change hands.

Besides its other rules: after a forget, no slot or file has the tenant's mark, and every other
tenant's still does. A reset leaves no mark in either, and nor does retention once the time is up.
"""

import pytest

from kvscrub.plugin.compat.connector_pools import OffloadingPool
from kvscrub.plugin.engine.offload.files import FileTier
from kvscrub.plugin.engine.offload.pools import PoolLedger
from tests.engines.host import HostError
from tests.engines.machine import engine_for
from tests.engines.offloading import OFFLOADING, SIMPLE, connector_config, with_files
from tests.engines.releases import RUNNERS, selecting, skip_unless_served
from tests.engines.store_machine import WANTED, run_machine
from tests.engines.tenant_machine import RETENTION

SMALL = {"cpu_bytes_to_use": 192 << 10}
STORES = {
    "offloading": lambda folder: connector_config(OFFLOADING, **SMALL),
    "simple": lambda folder: connector_config(SIMPLE, **SMALL),
    "lazy": lambda folder: connector_config(SIMPLE, lazy_offload=True, cpu_bytes_to_use=2 << 20),
    "files": lambda folder: with_files(folder, **SMALL),
}


def run(host, folder, store, steps, name="dense", settings=None, plant=None):
    skip_unless_served(name, RUNNERS[0])
    model, options = engine_for(host, name, asynchronous=True)
    options |= {"kv_transfer_config": STORES[store](folder)}
    if name == "dense":
        options["num_gpu_blocks_override"] = 16
    wanted = WANTED | ({"forgotten_files"} if store == "files" else set())
    wanted |= {"all_expired"} if settings else set()
    environment = {"KVSCRUB_BACKEND": "torch"} | selecting(RUNNERS[0]) | (settings or {})
    arguments = model, options, folder, steps, wanted, plant
    counts = host.run(run_machine, *arguments, environment=environment)
    print(dict(counts))
    assert (+counts).keys() >= wanted


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("store", "name", "settings"),
    [
        ("files", "dense", RETENTION),
        ("simple", "dense", {}),
        long("files", "dense", {}),
        long("offloading", "windowed", {}),
        long("offloading", "mamba2_hybrid", RETENTION),
        long("simple", "windowed", RETENTION),
        long("lazy", "dense", {}),
    ],
)
def test_a_tenants_marks_leave_every_tier(cpu_host, pytestconfig, tmp_path, store, name, settings):
    run(cpu_host, tmp_path, store, pytestconfig.getoption("--steps"), name, settings)


def files_with_no_record(patches):
    patches.setattr(FileTier, "note_written", lambda *args: None)


def no_wait_for_a_slots_next_store(patches):
    patches.setattr(PoolLedger, "count_being_overwritten", lambda *args: 0)


def entries_that_stay(patches):
    patches.setattr(OffloadingPool, "take", lambda pool, slots: list(slots))
    patches.setattr(OffloadingPool, "give_back", lambda pool, slots: None)


@pytest.mark.long
@pytest.mark.parametrize(
    ("plant", "error"),
    [
        (files_with_no_record, "StaleByteError: a forget left"),
        (no_wait_for_a_slots_next_store, "StaleByteError: a forget left"),
        (entries_that_stay, "LiveByteError: a load read a slot that was zeroed"),
    ],
)
def test_it_catches_a_planted_fault(cpu_host, tmp_path, plant, error):
    store = "files" if plant is files_with_no_record else "offloading"
    with pytest.raises(HostError, match=rf"{error}.*\n$"):
        run(cpu_host, tmp_path, store, 3000, plant=plant)
