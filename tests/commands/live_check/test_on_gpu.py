"""The live check in bfloat16, where a right hit differs from a cold run by rounding."""

import pytest

from kvscrub.bench.models import dense_config
from tests.commands.live_check.deployments import STOCK, check, kinds_of, plant, with_random_weights

pytestmark = pytest.mark.cuda

SMALL = "--rounds=1", "--max-prompt-tokens=512", "--seed=1"
stock_and_kvscrub = pytest.mark.parametrize("settings", [STOCK, {}], ids=["stock", "kvscrub"])


def test_a_sound_cache_and_then_one_from_other_weights(engine_environment, tmp_path):
    flags = {"enforce_eager": True, "kv_cache_memory_bytes": 2 << 30, "compilation_config": False}
    flags["block_size"] = 32
    config = dense_config(tiny=False)
    with with_random_weights(config, flags, engine_environment | STOCK, tmp_path) as server:
        sound = check(server.url, *SMALL)
        plant(server, "draw_weights", seed=1)
        stale = check(server.url, *SMALL)
    assert (sound["verdict"], sound["block_size"]) == ("clean", 32)
    assert sound["noise"] > 0
    assert kinds_of(stale) == {"wrong_answer"}


@pytest.mark.long
@stock_and_kvscrub
def test_damage_to_cached_blocks(settings, engine_environment, tmp_path):
    config, found = dense_config(tiny=False), []
    flags = {"kv_cache_memory_bytes": 2 << 30}
    with with_random_weights(config, flags, engine_environment | settings, tmp_path) as server:
        for seed, damage in enumerate(["shift_blocks", "fill_blocks_with_nan"]):
            assert check(server.url, *SMALL, f"--seed={seed}")["verdict"] == "clean"
            plant(server, damage)
            found.append(kinds_of(check(server.url, *SMALL, f"--seed={seed}")))
    if settings:
        assert (found[0], "nan" in found[1]) == ({"wrong_answer"}, True)
    else:
        assert found == [set(), set()]


@pytest.mark.long
@stock_and_kvscrub
def test_wrong_loads_from_host_memory(settings, engine_environment, tmp_path):
    # The device has room for 4,096 tokens, and the host for 65,536.
    flags = {"kv_cache_memory_bytes": 128 << 20, "kv_offloading_size": 2, "max_model_len": 1024}
    evicting = "--rounds=1", "--max-prompt-tokens=256", "--evict-tokens=5,000"
    config = dense_config(tiny=False)
    with with_random_weights(config, flags, engine_environment | settings, tmp_path) as server:
        sound = check(server.url, *evicting)
        plant(server, "shift_loads")
        damaged = check(server.url, *evicting)
        has_repaired = "kvscrub: corrupt block" in server.log
    assert (sound["verdict"], sound["notes"]) == ("clean", [])
    expected = ({"wrong_answer"}, False) if settings else (set(), True)
    assert (kinds_of(damaged), has_repaired) == expected
