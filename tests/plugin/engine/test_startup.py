"""Start-up and shutdown."""

import gc
import weakref
from types import SimpleNamespace

import pytest

import kvscrub
from tests.engines import scenarios
from tests.engines.host import HostError
from tests.engines.nans import RECOVER
from tests.engines.releases import RUNNERS, selecting

OFF = {"KVSCRUB_MODE": "off"}


def embed(model, options):
    with scenarios.engine(
        model, options | {"runner": "pooling", "skip_tokenizer_init": False}
    ) as llm:
        (output,) = llm.embed([{"prompt_token_ids": [5, 6, 7]}], use_tqdm=False)
        return output.outputs.embedding, kvscrub.status(llm)


def test_a_model_with_no_cache_starts_as_before(cpu_host):
    model, options = cpu_host.model("encoder"), cpu_host.engine_defaults
    stock, _ = cpu_host.run(embed, model, options, environment=OFF)
    embedding, (status,) = cpu_host.run(embed, model, options)

    assert embedding == stock
    assert (status["mode"], status["limits"], status["bytes_per_block"]) == ("allocate", [], 0)
    assert "kvscrub: this model has no cache" in cpu_host.last_log


def cache_outlives_shutdown(model, options):
    def storage_of_cache(worker):
        layer = next(iter(worker.model_runner.compilation_config.static_forward_context.values()))
        return weakref.ref(layer.kv_cache.untyped_storage())

    with scenarios.engine(model, options) as llm:
        (storage,) = llm.collective_rpc(storage_of_cache)
        (status,) = kvscrub.status(llm)
    # `llm` is still alive here, as it can be in a user's process.
    gc.collect()
    return status["protected"], storage() is not None


@pytest.mark.parametrize("runner", RUNNERS)
def test_shutdown_frees_the_cache_as_before(host, runner):
    arguments = cache_outlives_shutdown, host.model("dense"), host.engine_defaults
    _, stock_keeps_it = host.run(*arguments, environment=selecting(runner) | OFF)
    if stock_keeps_it:
        pytest.skip("this runner keeps its cache until the LLM is collected")
    # With this setting, kvscrub holds all that it holds without it, and more.
    assert host.run(*arguments, environment=selecting(runner) | RECOVER) == (True, False)


def start_without(model, options, owner, attribute):
    scenarios.prepare_vllm()
    with pytest.MonkeyPatch.context() as patches:
        patches.delattr(f"{owner}.{attribute}")
        with scenarios.engine(model, options):
            pass


@pytest.mark.parametrize(
    ("owner", "attribute", "message"),
    [
        (
            "vllm.v1.worker.worker_base.WorkerWrapperBase",
            "kvscrub_configure",
            "kvscrub is not loaded in every worker",
        ),
        (
            "vllm.v1.worker.gpu.model_runner.GPUModelRunner",
            "_init_kv_zero_meta",
            r"it has no \w+._init_kv_zero_meta",
        ),
    ],
    ids=["worker-without-plugin", "runner-without-hook"],
)
def test_start_up_stops_rather_than_run_unprotected(cpu_host, owner, attribute, message):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    with pytest.raises(HostError, match=f"{message}.*KVSCRUB_MODE=off"):
        cpu_host.run(start_without, *arguments, owner, attribute, environment=selecting("V2"))


def start_beside_an_older_worker(model, options):
    from kvscrub.plugin.worker import startup

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(startup, "metadata", SimpleNamespace(version=lambda name: "0.0.1"))
        with scenarios.engine(model, options):
            pass


def test_a_worker_with_another_version_of_kvscrub_stops_start_up(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    with pytest.raises(HostError, match=r"(?s)worker has kvscrub 0\.0\.1.*Install that version"):
        cpu_host.run(start_beside_an_older_worker, *arguments)


def start_as(version, model, options):
    import vllm

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(vllm, "__version__", version)
        with scenarios.engine(model, options) as llm:
            return kvscrub.status(llm)[0]


def test_a_newer_release_whose_hooks_fit_runs_and_says_that_it_is_untested(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    status = cpu_host.run(start_as, "0.37.0", *arguments)
    assert status["protected"]
    (line,) = [line for line in cpu_host.last_log.splitlines() if "kvscrub is tested" in line]
    assert "WARNING" in line
    assert "tested with vLLM 0.23 to 0.36, and this is 0.37.0" in line
    (warning,) = status["untested"]
    assert warning in line
    assert cpu_host.run(start_as, "0.36.0", *arguments)["untested"] == []


def test_a_misspelt_setting_stops_start_up(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults, []
    with pytest.raises(HostError, match="KVSCRUB_MODE='alocate' is not valid; use one of allocate"):
        cpu_host.run(scenarios.observe, *arguments, environment={"KVSCRUB_MODE": "alocate"})
