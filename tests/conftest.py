import os
import sys

import pytest

from kvscrub.harness.interpreter import ENGINE_DEFAULTS, interpreter_environment
from kvscrub.harness.isolation import local_environment
from tests.distribution import build_wheel, install, install_example_vendor
from tests.engines.host import ROOT, Host

# A pool so small that requests must reuse each other's blocks.
SMALL_ENGINE = ENGINE_DEFAULTS | {
    "dtype": "float32",
    "max_model_len": 64,
    "num_gpu_blocks_override": 12,
}
SMALL_GPU_ENGINE = SMALL_ENGINE | {
    "attention_backend": "TRITON_ATTN",
    "gpu_memory_utilization": 0.1,
}


def pytest_collection_finish():
    """On a GPU, the stand-ins would make Triton compile for another device in this process."""
    if "kvscrub.harness.interpreter.shims" in sys.modules:
        raise pytest.UsageError("a test module imports the CPU worker, which patches torch.cuda")


@pytest.fixture(scope="session")
def engine_environment():
    """For engines on this machine's own platform. `KVSCRUB_MODE` passes through."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return local_environment(os.environ) | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": search_path,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }


@pytest.fixture(scope="session")
def cpu_environment(engine_environment, tmp_path_factory):
    """For engines on the CPU, with the real Triton kernels under the interpreter."""
    environment = engine_environment | {"KVSCRUB_BACKEND": "cuda"}
    return interpreter_environment(environment, tmp_path_factory.mktemp("platform"))


@pytest.fixture(scope="session")
def cpu_host(cpu_environment, tmp_path_factory):
    # vLLM compiles a few helpers even for an eager engine. That is slow with a cold cache, and
    # starts Inductor's thread pool, on which a worker forked later would wait for ever.
    environment = cpu_environment | {"TORCHDYNAMO_DISABLE": "1"}
    with Host.running(environment, tmp_path_factory.mktemp("cpu"), SMALL_ENGINE) as host:
        yield host


@pytest.fixture(scope="session")
def gpu_host(engine_environment, tmp_path_factory):
    with Host.running(engine_environment, tmp_path_factory.mktemp("gpu"), SMALL_GPU_ENGINE) as host:
        yield host


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def host(request):
    return request.getfixturevalue(f"{request.param}_host")


@pytest.fixture(scope="session")
def wheel_environment(tmp_path_factory):
    """A virtual environment in which kvscrub comes from a wheel."""
    scratch = tmp_path_factory.mktemp("wheel")
    return install(build_wheel(scratch), scratch / "environment")


@pytest.fixture(scope="session")
def example_vendor(tmp_path_factory):
    """The folder into which pip has installed `examples/vendor`."""
    return install_example_vendor(tmp_path_factory.mktemp("vendor"))


@pytest.fixture
def installed_environment(users_environment):
    """Gives a user's environment in which these folders, and not the checkout, are searched."""
    return lambda *folders: users_environment | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


@pytest.fixture(scope="session")
def pretrained_model():
    """Its name on the hub. It is downloaded here, because the tests' engines are offline."""
    # It reads HF_HUB_OFFLINE at import, which the model of the NPU sets after this file loads.
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return name


@pytest.fixture
def users_environment(tmp_path):
    """A machine with no accelerator and no network, where nothing has been set for the check."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return environment | {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(tmp_path),
    }
