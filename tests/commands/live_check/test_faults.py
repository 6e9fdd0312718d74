"""The live check finds vLLM's own faults on a stock server, and none of them with kvscrub."""

import shutil

import pytest

from tests.commands.live_check.deployments import STOCK, check, deployed_on, kinds_of, plant
from tests.engines.nans import save_tokenizer
from tests.engines.releases import ALIGNED_STATE, RELEASE

pytestmark = pytest.mark.long

# With this seed, the prompts and salts of two runs are the same.
ONE_ROUND = "--rounds=1", "--seed=1"
ROOMY = {
    "dtype": "float32",
    "max_model_len": 128,
    "num_gpu_blocks_override": 400,
    "max_num_seqs": 6,
}


@pytest.fixture(params=["stock", "kvscrub"])
def is_stock(request):
    return request.param == "stock"


@pytest.fixture
def serve(is_stock, cpu_host, cpu_environment, tmp_path):
    def start(name, flags):
        environment = cpu_environment | (STOCK if is_stock else {})
        # Older releases give no log-probabilities without a tokenizer.
        model = shutil.copytree(cpu_host.model(name), tmp_path / name)
        save_tokenizer(model)
        flags = cpu_host.engine_defaults | ROOMY | {"skip_tokenizer_init": False} | flags
        return deployed_on(str(model), flags, environment, tmp_path)

    return start


def expect(result, is_stock, kind):
    assert (result["verdict"], kinds_of(result)) == (
        ("faulty", {kind}) if is_stock else ("clean", set())
    )


def test_a_connector_whose_key_leaves_out_the_salt(serve, is_stock, tmp_path):
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path / "store")}
    with serve("dense", {"kv_transfer_config": connector}) as server:
        result = check(server.url, *ONE_ROUND, "--max-prompt-tokens=60")
    assert (result["salts"], result["verdict"]) == (
        ("shared", "faulty") if is_stock else ("apart", "clean")
    )


def test_blocks_from_before_a_weight_update(serve, is_stock, cpu_host):
    with serve("dense", {}) as server:
        assert check(server.url, *ONE_ROUND, "--max-prompt-tokens=60")["verdict"] == "clean"
        plant(server, "reload_weights", weights_path=cpu_host.model("retrained_dense"))
        expect(check(server.url, *ONE_ROUND, "--max-prompt-tokens=60"), is_stock, "wrong_answer")


@pytest.mark.skipif(
    RELEASE != (0, 35), reason="0.36 has no such fault, and on 0.26 it stays hidden"
)
def test_a_hit_inside_a_block_that_the_same_step_fills(serve, is_stock):
    with serve("mamba2_hybrid", ALIGNED_STATE | {"prefix_match_unit": 8}) as server:
        expect(check(server.url, *ONE_ROUND, "--max-prompt-tokens=44"), is_stock, "wrong_answer")


@pytest.mark.skipif(not (0, 25) <= RELEASE < (0, 30), reason="this release has no such fault")
def test_placeholder_drafts_in_a_recurrent_state(serve, is_stock):
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    with serve("mamba2_hybrid", ALIGNED_STATE | {"speculative_config": ngram}) as server:
        expect(check(server.url, *ONE_ROUND, "--max-prompt-tokens=64"), is_stock, "wrong_answer")


@pytest.mark.skipif(
    RELEASE >= (0, 25), reason="0.26 has no such fault, and 0.25 has the one above too"
)
def test_a_hybrid_models_hit_with_eagle(serve, is_stock, cpu_host):
    eagle = {
        "method": "eagle",
        "model": cpu_host.model("narrow_eagle"),
        "num_speculative_tokens": 2,
    }
    with serve("mamba2_hybrid", ALIGNED_STATE | {"speculative_config": eagle}) as server:
        expect(check(server.url, *ONE_ROUND), is_stock, "wrong_answer")
