"""The engine's table of patches is whole from start-up, and one call removes it."""

import sys
from collections import Counter

import pytest

import kvscrub
from kvscrub.plugin.compat.connectors import with_members
from kvscrub.plugin.engine.patches import PATCHES
from tests.engines import offloading, scenarios
from tests.engines.driver import driving

pytestmark = pytest.mark.hooks

EVERY_SETTING = {"KVSCRUB_RETENTION": "1h", "KVSCRUB_ON_NAN": "recover", "KVSCRUB_BACKEND": "torch"}


def replaced_methods(engine):
    manager = engine.scheduler.kv_cache_manager
    owners = engine.core, engine.scheduler, manager, manager.coordinator, engine.pool
    owners += (engine.scheduler.encoder_cache_manager,)
    if connector := engine.scheduler.connector:
        owners += connector.connector_scheduler, connector.connector_scheduler.manager
    return {
        (id(owner), name): value
        for owner in (*owners, *filter(None, with_members(engine.scheduler.connector)))
        for name, value in vars(owner).items()
        if callable(getattr(type(owner), name, None))
    }


def use_every_feature(model, options):
    with pytest.MonkeyPatch.context() as patches:
        offloading.offload_to_host_memory(patches)
        with driving(model, options, watched=False) as engine:
            table, at_start = PATCHES.get(engine.core), replaced_methods(engine)
            assert at_start.keys() == {(id(row.owner), row.method) for row in table.rows}
            engine.ask(scenarios.random_prompt(1, 20), 1, salt="tenant")
            kvscrub.forget(engine.llm, "tenant")
            kvscrub.reset(engine.llm)
            engine.core.kvscrub_recent_status()
            assert replaced_methods(engine) == at_start
            table.uninstall()
            assert replaced_methods(engine) == {}


def test_traffic_adds_no_patch_and_one_call_removes_them_all(cpu_host):
    connector = offloading.connector_config(offloading.OFFLOADING)
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    cpu_host.run(use_every_feature, cpu_host.model("dense"), options, environment=EVERY_SETTING)


def start_with_kvscrub_off(model, options):
    with driving(model, options, watched=False) as engine:
        with pytest.raises(kvscrub.KVScrubError, match="KVSCRUB_MODE is off"):
            kvscrub.reset(engine.llm)
        return engine.status["mode"], list(replaced_methods(engine))


def test_an_engine_in_which_kvscrub_is_off_has_no_patch(cpu_host):
    arguments = start_with_kvscrub_off, cpu_host.model("dense"), cpu_host.engine_defaults
    assert cpu_host.run(*arguments, environment={"KVSCRUB_MODE": "off"}) == ("off", [])


def forget_after_an_allocation_by_a_plugin(model, options):
    with driving(model, options, watched=False) as engine:
        engine.ask([5], 1, salt="tenant")
        engine.pool.get_new_blocks(1)
        return kvscrub.forget(engine.llm, "tenant")["not_reached"]


def test_a_receipt_admits_to_blocks_whose_owner_was_not_found(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    (place,) = cpu_host.run(forget_after_an_allocation_by_a_plugin, *arguments)
    assert "outside vLLM's cache managers" in place


def calls_in_a_decode_step(engine, salts):
    calls = Counter()

    def count(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith("kvscrub.plugin.engine"):
            calls[frame.f_code.co_name] += 1

    for salt in salts:
        engine.add(f"request {len(engine.scheduler.requests)}", [5], 6, salt=salt)
    engine.step()
    engine.step()
    sys.setprofile(count)
    engine.step()
    sys.setprofile(None)
    engine.finish()
    return calls


def calls_with_and_without_salts(model, options):
    with driving(model, options, watched=False) as engine:
        return [calls_in_a_decode_step(engine, salts) for salts in ([None], "abc")]


def test_salts_and_further_requests_add_no_call_to_a_step(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    without, with_salts = cpu_host.run(calls_with_and_without_salts, *arguments)
    assert with_salts == without
    assert without["schedule"] == 1
