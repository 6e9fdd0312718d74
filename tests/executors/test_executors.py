"""The settings, status, recovery, forget and reset reach every rank on vLLM's own executors."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.host import ROOT, process_group
from tests.engines.releases import RELEASE, RUNNERS, selecting
from tests.executors.scenario import SETTINGS, WORKER_EXTENSION

pytestmark = pytest.mark.long

# torch's store listens on every interface, so these get a network with nothing but loopback. Ray
# leaves daemons, which end with the first process of their own process namespace.
ISOLATED = [
    *["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"],
    *["sh", "-c", 'ip link set lo up && "$@"', "sh"],
]
TORCHRUN = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m"]
EXTERNAL = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}


@pytest.fixture(params=["torch", "cuda"])
def run(request, cpu_host, cpu_environment, tmp_path):
    def run(modules, options, **variables):
        options = options | {"skip_tokenizer_init": True, "worker_extension_cls": WORKER_EXTENSION}
        arguments = cpu_host.model("dense"), json.dumps(cpu_host.engine_defaults | options)
        search_path = [cpu_environment["PYTHONPATH"], str(Path(sys.prefix, "ray"))]
        environment = cpu_environment | SETTINGS | {"KVSCRUB_BACKEND": request.param} | variables
        environment |= {
            "PYTHONPATH": os.pathsep.join(search_path),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "TORCHDYNAMO_DISABLE": "1",
            # vLLM's CPU workers would each want a NUMA node.
            "VLLM_CPU_SIM_MULTI_NUMA": "1",
        }
        command, log = [*ISOLATED, sys.executable, "-m", *modules, *arguments], tmp_path / "log"
        with log.open("w") as output:
            streams = {"stdout": output, "stderr": subprocess.STDOUT}
            with process_group(command, env=environment, cwd=ROOT, **streams) as process:
                # Ranks that are out of step wait for each other for ever.
                process.wait(timeout=400)
        print(log.read_text())
        return log.read_text()

    return run


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
        {"data_parallel_size": 2},
        {"data_parallel_size": 2, "data_parallel_backend": "ray"},
    ],
    ids=["tensor-parallel-on-ray", "data-parallel", "data-parallel-on-ray"],
)
def test_behind_one_front_end(run, options):
    output = run(["tests.executors.front_end"], options, VLLM_ENABLE_V1_MULTIPROCESSING="1")
    assert "every worker was reached" in output


@pytest.mark.skipif(RELEASE > (0, 26), reason="it is tested with 0.26, and 0.35 does not have it")
def test_behind_rays_older_executor(run):
    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
    older = {
        "VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0",
        "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE": "shm",
    }
    variables = older | selecting("V1") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    assert "every worker was reached" in run(["tests.executors.front_end"], options, **variables)


def test_the_ranks_of_an_external_launcher_stay_in_step(run):
    output = run([*TORCHRUN, "tests.executors.torchrun_rank"], EXTERNAL)
    assert "rank 0 is in step" in output
    assert "rank 1 is in step" in output


@pytest.mark.skipif("V1" not in RUNNERS, reason="only V1 has pipeline stages under torchrun")
def test_so_do_its_pipeline_stages(run):
    options = EXTERNAL | {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
    output = run([*TORCHRUN, "tests.executors.torchrun_rank"], options, **selecting("V1"))
    assert "rank 0 is in step" in output
    assert "rank 1 is in step" in output


def test_they_cannot_have_retention(run):
    output = run([*TORCHRUN, "tests.executors.torchrun_rank"], EXTERNAL, KVSCRUB_RETENTION="5m")
    assert "each rank would evict blocks by its own clock" in output
