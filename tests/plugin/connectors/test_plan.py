"""Which connectors count as known, what status says of each, and what a reset reports."""

import asyncio
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import kvscrub
from kvscrub.integration.connectors import Loads, Stores
from kvscrub.plugin.compat.connectors import dotted_name, transfers_of
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.offloading import (
    OFFLOADING,
    SIMPLE,
    THIRD_PARTY,
    connector_config,
    multi,
    offload_to_host_memory,
)
from tests.engines.processes import FORKED
from tests.engines.releases import RELEASE

PROMPT = scenarios.random_prompt(1, 37)
SETTING = "KVSCRUB_ORDERED_CONNECTORS"


def example(folder):
    return connector_config("ExampleConnector", shared_storage_path=str(folder))


def third_party(name):
    return connector_config(name, THIRD_PARTY)


def status_and_reset(model, options):
    from tests.engines.third_party import NeverFlushes, Shared

    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        patches.setattr(NeverFlushes, "shared", Shared(), raising=False)
        with driving(model, options, watched=False) as driver:
            return driver.status, kvscrub.reset(driver.llm)["connectors_not_reset"]


@pytest.fixture
def beside(cpu_host):
    def beside(connector, vouched="", **options):
        options = cpu_host.engine_defaults | {"kv_transfer_config": connector} | options
        arguments = cpu_host.model("dense"), options
        return cpu_host.run(status_and_reset, *arguments, environment={SETTING: vouched})

    return beside


def warnings_in(host):
    return [line for line in host.last_log.splitlines() if "WARNING" in line and "kvscrub " in line]


def test_a_subclass_that_leaves_the_transfers_alone_is_known(cpu_host, beside):
    status, not_reset = beside(third_party("OffloadingWithStats"))
    assert (status["protected"], status["limits"], not_reset) == (True, [], [])
    assert status["details"]["connector"] == "OffloadingWithStats"
    assert not warnings_in(cpu_host)


def test_a_subclass_that_starts_its_own_loads_is_unknown_until_vouched_for(cpu_host, beside):
    name = f"{THIRD_PARTY}.OffloadingWithOwnLoads"
    status, _ = beside(third_party("OffloadingWithOwnLoads"), vouched=f"{THIRD_PARTY}.Another")
    (limit,) = status["limits"]
    assert (status["protected"], status["backend"]) == (False, "cuda")
    assert name in limit
    assert SETTING in limit
    assert limit in warnings_in(cpu_host)[0]

    status, not_reset = beside(third_party("OffloadingWithOwnLoads"), vouched=f"a.B, {name}")
    assert (status["protected"], status["limits"]) == (True, [])
    assert not_reset == ["OffloadingWithOwnLoads"], "its reset_cache returned True"


def test_vouching_for_a_base_does_not_cover_a_subclass_that_changes_it(beside):
    status, _ = beside(third_party("LoadsAtOnce"), vouched=f"{THIRD_PARTY}.LoadsInStep")
    assert not status["protected"]


def classify_a_subclass_of_hf3fs():
    from vllm.distributed.kv_transfer.kv_connector.v1.hf3fs.hf3fs_connector import HF3FSKVConnector

    class Subclass(HF3FSKVConnector):
        def handle_preemptions(self, kv_connector_metadata):
            super().handle_preemptions(kv_connector_metadata)

    # Its constructor needs a 3FS cluster.
    connector = object.__new__(Subclass)
    return [transfers_of(connector, "cuda", vouched) for vouched in ([], [dotted_name(Subclass)])]


def test_neither_a_subclass_nor_vouching_hides_stores_that_are_never_flushed(cpu_host):
    unknown, vouched = cpu_host.run(classify_a_subclass_of_hf3fs)
    assert unknown.loads is not Loads.ORDERED
    assert vouched.loads is Loads.ORDERED
    assert unknown.stores is vouched.stores is Stores.NEVER_FLUSHED


def classify_vouched(name):
    """Returns the rows of the class and of a subclass, when both are vouched for."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    # Neither KVBM nor FlexKV runs without a GPU, and a row goes by the class's name alone.
    module, _, class_name = name.rpartition(".")
    base = type(class_name, (KVConnectorBase_V1,), {"__module__": module})
    subclass = type("Subclass", (base,), {"start_load_kv": None})
    base.__abstractmethods__ = subclass.__abstractmethods__ = frozenset()
    vouched = [name, dotted_name(subclass)]
    return [transfers_of(object.__new__(cls), "cuda", vouched) for cls in (base, subclass)]


@pytest.mark.parametrize(
    "name",
    [
        "kvbm.vllm_integration.connector.dynamo_connector.DynamoConnector",
        "vllm.distributed.kv_transfer.kv_connector.v1.flexkv_connector.FlexKVConnectorV1",
    ],
)
def test_a_connector_whose_loads_are_known_to_start_early_cannot_be_vouched_for(cpu_host, name):
    rows = cpu_host.run(classify_vouched, name)
    assert [(row.loads, row.stores) for row in rows] == [
        (Loads.UNORDERED, Stores.NEVER_FLUSHED)
    ] * 2


def classify_mooncake(name, role, mode):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    settings = connector_config(name, transfer_mode=mode) | {"kv_role": role}
    config = KVTransferConfig(**settings)
    # Its own constructor needs Mooncake's transfer engine.
    connector = object.__new__(KVConnectorFactory.get_connector_class(config))
    KVConnectorBase_V1.__init__(connector, SimpleNamespace(kv_transfer_config=config), None, None)
    return transfers_of(connector, "cuda", [])


@pytest.mark.skipif(RELEASE < (0, 36), reason="this release has no such mode")
@pytest.mark.parametrize("name", ["MooncakeConnector", "MooncakePullConnector"])
def test_a_mooncake_producer_that_sends_by_layer_cannot_have_a_nan_handled(cpu_host, name):
    cases = [("kv_producer", "layerwise"), ("kv_consumer", "layerwise"), ("kv_producer", "request")]
    rows = [cpu_host.run(classify_mooncake, name, *case) for case in cases]
    assert [row.loads for row in rows] == [Loads.ORDERED] * 3
    assert [bool(row.forbids_nan_handling) for row in rows] == [True, False, False]


def rate_offloading(model, options, settings):
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        with driving(model, options, watched=False) as driver:
            connector, rows = driver.scheduler.connector, []
            # A row goes by the settings, and the other tiers need peers or an object store.
            for extra in settings:
                connector._kv_transfer_config.kv_connector_extra_config = extra
                rows.append(transfers_of(connector, "cuda", []))
            return [row.returns_exact_bytes for row in rows]


def test_offloading_is_exact_only_with_tiers_that_tell_whose_copy_they_have(cpu_host):
    tiering = {"spec_name": "TieringOffloadingSpec"}
    settings = [{}, tiering, {"spec_name": "SpecOfAPlugin"}]
    settings += [tiering | {"secondary_tiers": [{"type": name}]} for name in ("p2p", "obj", "Own")]
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector_config(OFFLOADING)}
    are_exact = cpu_host.run(rate_offloading, cpu_host.model("dense"), options, settings)
    assert are_exact == [True, True, False, False, False, False]


@pytest.mark.hooks
def test_each_member_of_a_multi_connector_counts(cpu_host, beside, tmp_path):
    members = multi(connector_config(OFFLOADING), example(tmp_path)), third_party("NeverFlushes")
    status, not_reset = beside(multi(*members))
    assert status["details"]["connector"] == (
        "MultiConnector(MultiConnector(OffloadingConnector, ExampleConnector), NeverFlushes)"
    )
    (limit,) = status["limits"]
    assert "NeverFlushes may load into, or still be storing" in limit
    assert not_reset == ["ExampleConnector", "NeverFlushes"]
    assert "ExampleConnector and NeverFlushes did not empty" in warnings_in(cpu_host)[-1]


@pytest.mark.skipif(RELEASE < (0, 26), reason="its reset_cache raises in this release")
def test_a_connector_that_keeps_no_cache_is_not_reported_by_a_reset(beside):
    status, not_reset = beside(connector_config(SIMPLE), enable_prefix_caching=False)
    assert (status["protected"], not_reset) == (True, [])


def test_beside_a_connector_that_disables_kvscrub_a_reset_still_works(beside):
    status, not_reset = beside(connector_config("DecodeBenchConnector"))
    assert (status["protected"], status["backend"], not_reset) == (False, None, [])


def reset_twice_during_a_store(model, options):
    with pytest.MonkeyPatch.context() as patches:
        memory = offload_to_host_memory(patches)
        with driving(model, options, watched=False) as driver:
            driver.start("storing", PROMPT, scenarios.ANSWER_TOKENS)
            kvscrub.reset(driver.llm)
            kvscrub.reset(driver.llm)
            # The connector drops what those stores read.
            memory.is_discarding = True
            driver.finish()
            return driver.tokens("storing")


@pytest.mark.hooks
def test_the_offloading_connector_can_be_reset_twice_during_a_store(cpu_host):
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector_config(OFFLOADING)}
    answer = cpu_host.run(reset_twice_during_a_store, cpu_host.model("dense"), options)
    assert [answer] == cpu_host.transformers_answers("dense", [PROMPT])


def store_reset_and_load(model, options):
    """Each layer's loaded blocks after storing and after loading, the answers, and the report."""
    with driving(model, options, watched=False) as driver:
        pages, answers = [], []
        for name in ("stores", "loads"):
            with kvscrub.empty_cache(driver.llm) as report:
                driver.checker.poison()
            driver.start(name, PROMPT, scenarios.ANSWER_TOKENS)
            assert not driver.poisoned
            cache = driver.checker.snapshot()
            pages.append([blocks[driver.blocks_of(name, layer)[:2]] for layer, blocks in cache])
            driver.finish()
            answers.append((driver.tokens(name), driver.outputs[name].num_cached_tokens))
        return pages, answers, report, driver.status


@pytest.mark.parametrize("mode", ["allocate", "free"])
def test_the_example_connector_is_protected_and_outlives_a_reset(cpu_host, tmp_path, mode):
    options = cpu_host.engine_defaults | {"kv_transfer_config": example(tmp_path)}
    (stored, loaded), answers, report, status = cpu_host.run(
        store_reset_and_load, cpu_host.model("dense"), options, environment={"KVSCRUB_MODE": mode}
    )
    assert (status["protected"], status["details"]["connector"]) == (True, "ExampleConnector")
    on_disk = [load_file(path)["kv_cache"] for path in sorted(tmp_path.rglob("*.safetensors"))]
    for written, read, saved in zip(stored, loaded, on_disk, strict=True):
        assert read.equal(written)
        assert (
            saved.flatten().sort().values.equal(written.view(saved.dtype).flatten().sort().values)
        )
        assert saved.all()
    (right,) = cpu_host.transformers_answers("dense", [PROMPT])
    assert answers == [(right, 0), (right, 32)]
    assert report == {"connectors_not_reset": ["ExampleConnector"]}


def reset_through_the_route(model, options):
    from fastapi import FastAPI
    from httpx import ASGITransport, AsyncClient

    from kvscrub.plugin.frontend.routes import Routes

    async def reset():
        with scenarios.async_engine(model, options) as llm:
            app = FastAPI()
            Routes().attach_router(app)
            app.state.kvscrub_engine = llm
            async with AsyncClient(transport=ASGITransport(app), base_url="http://test") as client:
                answer = await client.post("/v1/kvscrub/reset", headers={"X-Kvscrub-Key": "key"})
            return answer.json(), await kvscrub.reset_async(llm)

    return asyncio.run(reset())


def test_the_route_and_an_async_llm_report_it_too(cpu_host, tmp_path):
    options = cpu_host.engine_defaults | {"kv_transfer_config": example(tmp_path)}
    arguments = cpu_host.model("dense"), options
    environment = FORKED | {"KVSCRUB_ADMIN_KEY": "key"}
    answer, report = cpu_host.run(reset_through_the_route, *arguments, environment=environment)
    assert answer["connectors_not_reset"] == report["connectors_not_reset"] == ["ExampleConnector"]
    assert answer["workers"][0]["details"]["connector"] == "ExampleConnector"


def free_blocks_on_a_busy_server(model, options):
    """Counts of the blocks that free mode has cleared: while a long request runs, and after it."""

    def generate(llm, name, tokens):
        request = {"prompt_token_ids": scenarios.random_prompt(len(name), 17)}
        return llm.generate(request, scenarios.greedy(tokens), name)

    async def finish(outputs):
        async for _ in outputs:
            pass

    async def freed(llm):
        (status,) = await kvscrub.status_async(llm)
        assert "free_mode" not in status["details"]
        return status["cleared_by_cause"]["free"]["blocks"]

    async def main():
        with scenarios.async_engine(model, options) as llm:
            outputs = generate(llm, "a long one", 46)
            await anext(outputs)
            long = asyncio.ensure_future(finish(outputs))
            await finish(generate(llm, "short", 1))
            while not (while_busy := await freed(llm)) and not long.done():
                pass
            is_busy = not long.done()
            await long
            for _ in range(100):
                if not (left := (await kvscrub.audit_async(llm))["free_with_data"]):
                    break
            return is_busy, while_busy, left

    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        return asyncio.run(main())


def test_free_mode_clears_on_a_busy_server_and_leaves_nothing_on_an_idle_one(cpu_host):
    options = {"kv_transfer_config": connector_config(OFFLOADING), "enable_prefix_caching": False}
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | options
    environment = FORKED | {"KVSCRUB_MODE": "free"}
    is_busy, cleared_while_busy, left = cpu_host.run(
        free_blocks_on_a_busy_server, *arguments, environment=environment
    )
    assert is_busy
    assert cleared_while_busy
    assert left == []
