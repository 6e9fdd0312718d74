"""Where clearing is not safe, vLLM's own behaviour stays whole, and kvscrub says so."""

import copy
import dataclasses

import pytest

import kvscrub
from kvscrub import CacheView
from kvscrub.commands.check import worker_cache
from kvscrub.plugin.compat.runner import VllmRunnerAdapter
from kvscrub.plugin.compat.views import spec_of
from kvscrub.plugin.worker.prepare import worker_limits
from tests.engines import scenarios
from tests.engines.host import HostError
from tests.engines.releases import RELEASE, needs_0_35
from tests.engines.sinks import static_sink_layers
from tests.plugin.engine.test_startup import embed

BATCHES = [[list(range(30, 50))], [[9, 10]]]


def assert_same_as_stock(host, scenario, name, options, reason, more_limits=0):
    model = host.model(name)
    stock = host.run(scenario, model, options, BATCHES, environment={"KVSCRUB_MODE": "off"})
    seen = host.run(scenario, model, options, BATCHES)

    assert seen.report == stock.report
    assert seen.report.stale
    assert seen.answers == stock.answers
    limit, *others = seen.status["limits"]
    assert reason in limit
    assert len(others) == more_limits
    assert (seen.status["protected"], seen.status["backend"]) == (False, None)
    in_force = {"mode": "disabled", "backend": "none", "on_nan": "off", "on_update": "keep"}
    assert seen.status["settings"].items() >= in_force.items()
    (line,) = [line for line in host.last_log.splitlines() if "kvscrub" in line and limit in line]
    assert "WARNING" in line
    assert "NOT protecting" in line
    return seen


def test_a_kv_connector_whose_values_a_clear_would_erase(cpu_host):
    connector = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    options = cpu_host.engine_defaults | {"kv_transfer_config": connector}
    assert_same_as_stock(cpu_host, scenarios.observe, "dense", options, "KV connector")


def observe_with_sink_layers(model, options, batches):
    with static_sink_layers():
        return scenarios.observe(model, options, batches)


@pytest.mark.hooks
def test_static_sink_blocks(cpu_host):
    # The layers' manager is a limit too, and up to 0.34 so is their spec.
    more_limits = 1 if RELEASE >= (0, 35) else 2
    arguments = observe_with_sink_layers, "dense", cpu_host.engine_defaults
    assert_same_as_stock(cpu_host, *arguments, "static sink", more_limits)


def observe_with_a_subclassed_spec(model, options, batches):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    initialize = WorkerWrapperBase.initialize_from_config

    def with_subclass(wrapper, configs):
        (group,) = configs[0].kv_cache_groups
        spec = spec_of(group, group.layer_names[-1])
        object.__setattr__(spec, "__class__", type("NewSpec", (type(spec),), {"__slots__": ()}))
        return initialize(wrapper, configs)

    scenarios.prepare_vllm()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(WorkerWrapperBase, "initialize_from_config", with_subclass)
        return scenarios.observe(model, options, batches)


def observe_with_a_subclassed_manager(model, options, batches):
    from vllm.v1.core.sched.scheduler import Scheduler

    class SchedulerWithNewManager(Scheduler):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            manager = self.kv_cache_manager.coordinator.single_type_managers[-1]
            manager.__class__ = type("NewManager", (type(manager),), {})

    return scenarios.observe(model, options | {"scheduler_cls": SchedulerWithNewManager}, batches)


@pytest.mark.hooks
@pytest.mark.parametrize(
    ("scenario", "name"),
    [
        (observe_with_a_subclassed_spec, "NewSpec"),
        (observe_with_a_subclassed_manager, "NewManager"),
    ],
)
def test_a_subclass_of_a_safe_class_is_not_trusted(cpu_host, scenario, name):
    reason = f".{name}, whose blocks are not known to be safe to clear"
    assert_same_as_stock(cpu_host, scenario, "dense", cpu_host.engine_defaults, reason)


def observe_with_a_shifted_view(model, options, batches):
    cache_views = VllmRunnerAdapter.cache_views

    def with_shifted_view(runner):
        groups = cache_views(runner)
        tensor = next(iter(groups[0].values()))[0].tensor
        shifted = tensor.as_strided((len(tensor), 2), (tensor.stride(0) - 1, 1))
        return [*groups, {"shifted": [CacheView(shifted, 0, 1)]}]

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(VllmRunnerAdapter, "cache_views", with_shifted_view)
        return scenarios.observe(model, options, batches)


def test_views_in_which_ids_share_bytes(cpu_host):
    options = cpu_host.engine_defaults
    seen = assert_same_as_stock(
        cpu_host, observe_with_a_shifted_view, "mamba2_hybrid", options, "shares bytes"
    )
    assert seen.report.cleared, "vLLM's own zeroing of attention blocks must go on"


def observe_with_a_second_pool(model, options, batches):
    from vllm.v1.core.sched.scheduler import Scheduler

    class SchedulerWithTwoPools(Scheduler):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            group = self.kv_cache_manager.coordinator.single_type_managers[-1]
            group.block_pool = copy.copy(group.block_pool)

    return scenarios.observe(model, options | {"scheduler_cls": SchedulerWithTwoPools}, batches)


def test_a_scheduler_with_a_second_pool(cpu_host):
    options = cpu_host.engine_defaults
    assert_same_as_stock(
        cpu_host, observe_with_a_second_pool, "sliding_window", options, "more than one pool"
    )


def limits_with_a_host_group(model, options):
    """HiSparse itself needs a GPU and a sparse MLA model."""
    with scenarios.engine(model, options) as llm:
        core = llm.llm_engine.engine_core.engine_core
        config = core.scheduler.kv_cache_config
        group = dataclasses.replace(config.kv_cache_groups[0], host_resident=True)
        config.kv_cache_groups.append(group)
        return worker_limits(core.vllm_config, config)


@needs_0_35
def test_a_host_resident_group_is_a_limit(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    (limit,) = cpu_host.run(limits_with_a_host_group, *arguments)
    assert "host-resident" in limit


PORT = {"worker_cls": "tests.engines.out_of_tree.PortWorker"}
UNKNOWN_RUNNER = "the model runner tests.engines.out_of_tree.PortRunner is not one of vLLM's"


def serve_and_try_to_clear(model, options):
    with scenarios.engine(model, options) as llm:
        answers = scenarios.answers_of(scenarios.generate(llm, BATCHES[0]))
        for call in (kvscrub.reset, kvscrub.audit):
            with pytest.raises(kvscrub.KVScrubError, match=UNKNOWN_RUNNER):
                call(llm)
        with pytest.raises(kvscrub.KVScrubError, match=UNKNOWN_RUNNER):
            llm.collective_rpc(worker_cache.watch_received_blocks)
        return answers, kvscrub.status(llm)


def test_a_ports_own_runner_is_served_without_protection(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | PORT
    answers, (status,) = cpu_host.run(serve_and_try_to_clear, *arguments)
    assert "NOT protecting" in cpu_host.last_log
    (limit,) = status["limits"]
    assert limit.startswith(UNKNOWN_RUNNER)
    assert (status["protected"], status["backend"], status["blocks_cleared"]) == (False, None, 0)
    assert answers == cpu_host.transformers_answers("dense", BATCHES[0])


@pytest.mark.parametrize("setting", [{"KVSCRUB_STRICT": "on"}, {"KVSCRUB_ON_NAN": "recover"}])
def test_a_setting_that_needs_protection_stops_at_a_ports_own_runner(cpu_host, setting):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults | PORT
    with pytest.raises(HostError, match=f"{next(iter(setting))}.*{UNKNOWN_RUNNER}"):
        cpu_host.run(serve_and_try_to_clear, *arguments, environment=setting)


def test_a_ports_own_runner_with_no_cache_has_no_limit(cpu_host):
    arguments = cpu_host.model("encoder"), cpu_host.engine_defaults | PORT
    _, (status,) = cpu_host.run(embed, *arguments)
    assert (status["protected"], status["limits"]) == (True, [])
