"""`KVSCRUB_STRICT`, and the limits that appear only while an engine runs."""

import pytest

import kvscrub
import kvscrub.plugin
from kvscrub.plugin.frontend import routes
from kvscrub.plugin.messages.status import status_when_off
from tests.engines import scenarios
from tests.engines.driver import driving
from tests.engines.host import HostError
from tests.engines.inspector import Inspector
from tests.engines.offloading import THIRD_PARTY, connector_config, offload_to_host_memory
from tests.engines.processes import FORKED

STRICT = {"KVSCRUB_STRICT": "on"}
STOPS = "KVSCRUB_STRICT is on, so kvscrub stops this engine: "
NEVER_CLEARS = {"worker_cls": "tests.engines.forgetful.LastRankNeverClears"}
PROMPT = [5, 6, 7]


def serve(model, options):
    with pytest.MonkeyPatch.context() as patches:
        offload_to_host_memory(patches)
        with scenarios.engine(model, options) as llm:
            scenarios.generate(llm, [PROMPT])
            return kvscrub.status(llm)


def test_a_misspelt_name_stops_the_plugin_loading(monkeypatch):
    for name, value in (STRICT | {"KVSCRUB_MOD": "free"}).items():
        monkeypatch.setenv(name, value)
    reason = r"'KVSCRUB_MOD' is not a setting \(the nearest is KVSCRUB_MODE"
    with pytest.raises(kvscrub.KVScrubError, match=STOPS + reason):
        kvscrub.plugin.register()


def test_routes_that_find_no_plugin_stop_start_up(monkeypatch):
    monkeypatch.setenv("KVSCRUB_STRICT", "on")
    with pytest.raises(kvscrub.KVScrubError, match=f"{STOPS}the plugin is not loaded"):
        routes._report_limits([status_when_off(0)])


@pytest.mark.parametrize(
    ("connector", "reason"),
    [
        (connector_config("DecodeBenchConnector"), "the KV connector DecodeBenchConnector"),
        (
            connector_config("OffloadingWithOwnLoads", THIRD_PARTY),
            "the blocks that the KV connector .* are not cleared",
        ),
    ],
    ids=["disabled", "partial"],
)
def test_a_limit_stops_start_up(cpu_host, connector, reason):
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    with pytest.raises(HostError, match=STOPS + reason):
        cpu_host.run(serve, cpu_host.model("dense"), options, environment=STRICT)


def test_without_it_a_misspelt_name_and_a_runner_that_never_clears_are_reported(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | NEVER_CLEARS
    (after,) = cpu_host.run(serve, *arguments, environment={"KVSCRUB_MOD": "secret"})

    (limit,) = after["limits"]
    assert (after["protected"], "did not clear a step's new blocks" in limit) == (False, True)
    assert cpu_host.last_log.count(limit) == 1
    assert "'KVSCRUB_MOD' is not a setting (the nearest is KVSCRUB_MODE)" in cpu_host.last_log
    assert "secret" not in cpu_host.last_log


def serve_until_the_runner_stops_clearing(model, options):
    with driving(model, options) as engine:
        assert engine.ask(PROMPT)[0]
        Inspector.stop_clearing(engine.worker)
        engine.add("unprotected", PROMPT)
        for _ in range(2):
            with pytest.raises(kvscrub.KVScrubError, match=f"{STOPS}.* did not clear"):
                engine.finish()
        assert engine.tokens("unprotected") == []


@pytest.mark.hooks
def test_a_limit_that_appears_later_stops_the_engine_before_any_token(host):
    arguments = host.model("dense"), host.engine_defaults | {"async_scheduling": True}
    kubernetes = {"KVSCRUB_SERVICE_HOST": "127.0.0.1", "KVSCRUB_PORT": "tcp://127.0.0.1:80"}
    host.run(serve_until_the_runner_stops_clearing, *arguments, environment=STRICT | kubernetes)


@pytest.mark.slow
def test_so_does_one_on_a_rank_whose_errors_the_engine_does_not_hear(cpu_host):
    options = cpu_host.engine_defaults | NEVER_CLEARS | {"tensor_parallel_size": 2}
    with pytest.raises(HostError, match="EngineDeadError"):
        cpu_host.run(serve, cpu_host.model("dense"), options, environment=STRICT | FORKED)
    assert STOPS in cpu_host.last_log
