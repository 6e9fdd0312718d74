"""`examples/vendor`, installed by pip, in the library, in `info` and in real engines."""

import json
import os
import sys

import pytest
import torch

import kvscrub
from kvscrub.adapters.discovery import discover
from kvscrub.commands.cli import main
from kvscrub.commands.launcher import launching_engines
from kvscrub.plugin.compat.views import spec_of
from tests.engines import scenarios
from tests.engines.host import HostError
from tests.engines.processes import FORKED
from tests.engines.releases import needs_0_35
from tests.vendors.packages import ACME_MACHINE, on_search_path, write_vendor

BATCHES = [[list(range(30, 50))], [[9, 10]]]
NO_NAMED_BACKEND = {"KVSCRUB_BACKEND": ""}


@pytest.fixture
def acme(example_vendor, monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    monkeypatch.setenv("ACME_VISIBLE_DEVICES", "0")
    for name in ("KVSCRUB_BACKEND", "KVSCRUB_MODE"):
        monkeypatch.delenv(name, raising=False)
    with on_search_path(example_vendor):
        yield


@pytest.mark.usefixtures("acme")
def test_the_library_selects_it():
    discover()
    assert "kvscrub_acme.zeroer" not in sys.modules
    cache = torch.ones(3, 2)
    zeroer = kvscrub.create_zeroer(cache, 3)
    zeroer.zero_block_ids([1])
    assert (zeroer.backend, type(zeroer).__name__) == ("acme", "AcmeZeroer")
    assert cache.tolist() == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.usefixtures("acme")
@pytest.mark.parametrize(
    ("devices", "vendor", "backend", "remark"),
    [("0", "acme", "acme", "this machine's"), ("", None, "torch", "finds none of its own")],
)
def test_info_shows_it(monkeypatch, capsys, devices, vendor, backend, remark):
    monkeypatch.setenv("ACME_VISIBLE_DEVICES", devices)
    assert main(["info", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["vendor"], info["backend"], info["vendor_faults"]) == (vendor, backend, [])
    assert [each["name"] for each in info["vendors"]] == ["acme", "ascend", "cuda"]
    assert main(["info"]) == 0
    line = f"Vendor    acme (from kvscrub-acme 0.1.0), for cpu devices: {remark}\n"
    assert line in capsys.readouterr().out


@pytest.mark.usefixtures("acme")
def test_the_check_does_not_give_its_devices_the_interpreted_kernels(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    with launching_engines("check", []) as launcher:
        assert "KVSCRUB_BACKEND" not in launcher.describe_engine("kvscrub", "any").environment


def observe_with(folder, model, options):
    with on_search_path(folder):
        return scenarios.observe(model, options, BATCHES)


def observe_acmes_port(folder, model, options):
    """The port has a spec of its own, which a worker checks, and a manager, as the engine does."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def give_own_class(instance, name):
        own = type(name, (type(instance),), {"__slots__": (), "__module__": "vllm_acme"})
        object.__setattr__(instance, "__class__", own)

    class AcmeScheduler(Scheduler):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            (manager,) = self.kv_cache_manager.coordinator.single_type_managers
            give_own_class(manager, "AcmeAttentionManager")

    def with_own_spec(wrapper, configs):
        (group,) = configs[0].kv_cache_groups
        give_own_class(spec_of(group, group.layer_names[-1]), "AcmeAttentionSpec")
        return initialize(wrapper, configs)

    scenarios.prepare_vllm()
    initialize = WorkerWrapperBase.initialize_from_config
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(WorkerWrapperBase, "initialize_from_config", with_own_spec)
        return observe_with(folder, model, options | {"scheduler_cls": AcmeScheduler})


def test_an_engine_takes_its_back_end_and_its_integration_together(cpu_host, example_vendor):
    arguments = (
        observe_acmes_port,
        example_vendor,
        cpu_host.model("dense"),
        cpu_host.engine_defaults,
    )
    elsewhere = cpu_host.run(*arguments, environment=NO_NAMED_BACKEND)
    assert len(elsewhere.status["limits"]) == 2
    assert elsewhere.report.stale

    seen = cpu_host.run(*arguments, environment=NO_NAMED_BACKEND | ACME_MACHINE)
    assert (seen.status["protected"], seen.status["backend"]) == (True, "acme")
    assert seen.report.cleared
    assert (seen.report.stale, seen.report.damaged) == (set(), set())


WITH_ADAPTER = """
import kvscrub

class Adapter(RunnerAdapter):
    def cache_views(self):
        layers = self._runner.compilation_config.static_forward_context
        return [{name: [kvscrub.CacheView(layers[name].kv_cache, 0, 1)] for name in specs}
                for specs in self._specs]

    def create_zeroer(self, num_blocks, backend, settings):
        print("the vendor's adapter got", settings["KVSCRUB_ACME_DMA"])
        return RunnerZeroer([kvscrub.create_zeroer(self.cache_views(), num_blocks, backend)])

    def install(self, zeroer):
        self._runner.kv_block_zeroer = zeroer

VENDOR = vendor("acme", device_type="cpu", integration="acme_port:INTEGRATION")
SETTINGS = {"KVSCRUB_ACME_DMA": ("on",)}
INTEGRATION = Integration(load_runner_adapter=lambda: Adapter, settings=SETTINGS)
"""


@needs_0_35
def test_a_vendors_own_adapter_needs_only_what_the_manual_lists(cpu_host, tmp_path):
    write_vendor(tmp_path, "acme", WITH_ADAPTER)
    arguments = observe_with, tmp_path, cpu_host.model("dense"), cpu_host.engine_defaults
    seen = cpu_host.run(*arguments, environment=NO_NAMED_BACKEND)
    assert "the vendor's adapter got on" in cpu_host.last_log
    assert (seen.status["protected"], seen.status["backend"]) == (True, "acme")
    assert seen.report.cleared
    assert (seen.report.stale, seen.report.damaged) == (set(), set())


def test_a_broken_vendor_stops_an_engine_unless_kvscrub_is_off(cpu_host, tmp_path):
    write_vendor(tmp_path, "acme", "import acme_runtime")
    arguments = observe_with, tmp_path, cpu_host.model("dense"), cpu_host.engine_defaults
    with pytest.raises(HostError, match=r"the vendor acme .* No module named 'acme_runtime'"):
        cpu_host.run(*arguments)
    seen = cpu_host.run(*arguments, environment={"KVSCRUB_MODE": "off"})
    assert (seen.status["mode"], len(seen.answers)) == ("off", len(BATCHES))


def start_with_a_worker_that_finds_no_acme_device(folder, model, options):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def on_another_node(wrapper):
        del os.environ["ACME_VISIBLE_DEVICES"]
        discover.cache_clear()
        init_device(wrapper)

    scenarios.prepare_vllm()
    init_device = WorkerWrapperBase.init_device
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(WorkerWrapperBase, "init_device", on_another_node)
        observe_with(folder, model, options | {"distributed_executor_backend": "mp"})


def test_a_worker_with_another_vendor_stops_start_up(cpu_host, example_vendor):
    environment = FORKED | ACME_MACHINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    arguments = example_vendor, cpu_host.model("dense"), cpu_host.engine_defaults
    with pytest.raises(HostError, match="vendor for cpu is acme, but rank 0's is none"):
        cpu_host.run(
            start_with_a_worker_that_finds_no_acme_device, *arguments, environment=environment
        )
