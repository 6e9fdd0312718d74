"""Twenty runs on a sound server raise no alarm. `pytest -s` shows each run's figures."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvscrub.bench.models import CONFIGS
from kvscrub.harness.interpreter import ENGINE_DEFAULTS
from tests.commands.live_check.deployments import STOCK, check, deployed_on, with_random_weights

pytestmark = pytest.mark.long

RUNS = 20


def test_a_pretrained_model_on_the_cpu(pretrained_model, cpu_environment, tmp_path):
    flags = ENGINE_DEFAULTS | {"dtype": "float32", "skip_tokenizer_init": False, "max_num_seqs": 32}
    flags |= {"kv_cache_memory_bytes": 1 << 30, "num_gpu_blocks_override": 1400}
    short = "--rounds=1", "--max-prompt-tokens=44"
    with (
        deployed_on(pretrained_model, flags, cpu_environment | STOCK, tmp_path) as server,
        ThreadPoolExecutor(10) as clients,
    ):
        results = list(clients.map(lambda _: check(server.url, *short), range(RUNS)))
    assert [result["verdict"] for result in results] == ["clean"] * RUNS


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "settings", "runs"), [("1b", STOCK, RUNS), ("hybrid", {}, 2)], ids=["1b", "hybrid"]
)
def test_bfloat16_on_a_gpu(shape, settings, runs, engine_environment, tmp_path):
    config, environment = CONFIGS[shape](tiny=False), engine_environment | settings
    # Granite's default of 1 would make attention with random weights a hard choice of one token.
    config.attention_multiplier = 128**-0.5
    with with_random_weights(
        config, {"kv_cache_memory_bytes": 24 << 30}, environment, tmp_path
    ) as server:
        # On an idle server, and then with six runs as each other's traffic.
        results = [check(server.url) for _ in range(2)]
        with ThreadPoolExecutor(6) as clients:
            results += clients.map(check, [server.url] * (runs - 2))
    assert [result["verdict"] for result in results] == ["clean"] * runs
