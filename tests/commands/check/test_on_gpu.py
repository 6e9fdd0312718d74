"""`kvscrub check` on the faults that stock vLLM shows on a GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.engines import models
from tests.engines.releases import RELEASE, needs_0_35

pytestmark = pytest.mark.cuda


FULL_DECODE_GRAPHS = '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'
SMALL = ("--gpu-memory-utilization=0.1", "--kv-cache-memory-bytes=16777216", "--max-num-seqs=16")


def stock_column_of_clean_check(*arguments, **settings):
    command = [sys.executable, "-m", "kvscrub", "check", *arguments, "--json"]
    check = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
    print(check.stdout)
    assert check.returncode == 0
    result = json.loads(check.stdout)
    assert result["kvscrub"]["workers"][0]["backend"] == "cuda"
    assert result["kvscrub"]["nan_request"]["changed_answers"] == 0
    for row, ours in [("foreign_prefix", "right"), ("late_write", "error")]:
        assert (result["stock"][row], result["kvscrub"][row]) == ("wrong", ours)
    passed = ["forget", "reset", "audit"]
    if "KVSCRUB_ON_NAN" not in settings:
        assert result["kvscrub"]["nan_in_prefix"] == "right"
        passed += ["recovery", "hidden_nan", "failed_request"]
    if "KVSCRUB_RETENTION" in settings:
        passed += ["free_mode", "retention"]
    outcomes = {name: result["kvscrub"]["features"][name]["outcome"] for name in passed}
    assert outcomes == dict.fromkeys(passed, "passed")
    return result["stock"]


@needs_0_35
@pytest.mark.whole_gpu
def test_a_mamba2_hybrid_with_the_default_cache_and_cuda_graphs():
    stock = stock_column_of_clean_check(
        "--attention-backend=TRITON_ATTN",
        FULL_DECODE_GRAPHS,
    )
    assert stock["earlier_traffic"]["stale_bytes"] > 0
    assert stock["left_in_cached_blocks"]["nonzero_bytes"] > 0


@pytest.mark.skipif(RELEASE > (0, 26), reason="later releases may default to a sound runner")
def test_a_one_token_prompt_on_a_full_decode_graph():
    stock = stock_column_of_clean_check(
        "--attention-backend=TRITON_ATTN",
        FULL_DECODE_GRAPHS,
        "--kv-cache-memory-bytes=268435456",
        KVSCRUB_ON_NAN="off",
    )
    assert stock["earlier_traffic"]["changed_answers"] == 2


@needs_0_35
def test_llama_with_flex_attention(tmp_path):
    stock = stock_column_of_clean_check(
        models.folder_of("dense", str(tmp_path)),
        "--attention-backend=FLEX_ATTENTION",
        "--enforce-eager",
        *SMALL,
        KVSCRUB_RETENTION="5s",
        # This attention spreads a NaN over the batch, so `failed_request` would fail.
        KVSCRUB_ON_NAN="off",
    )
    assert stock["poison"]["changed_answers"] > 0
    assert stock["nan_request"]["changed_answers"] > 0


@needs_0_35
@pytest.mark.parametrize(
    ("model", "flags", "is_harmed"),
    [("wide_mla", [], True), ("wide_dense", ["--block-size=128"], True), ("wide_dense", [], False)],
    ids=["mla", "llama-128", "llama"],
)
def test_a_nan_request_with_vllms_default_attention(tmp_path, model, flags, is_harmed):
    folder = models.folder_of(model, str(tmp_path))
    stock = stock_column_of_clean_check(
        folder, "--dtype=bfloat16", FULL_DECODE_GRAPHS, *SMALL, *flags
    )
    assert stock["nan_request"]["stale_bytes"] > 0
    assert bool(stock["nan_request"]["changed_answers"]) == is_harmed
    # With MLA, FlashAttention 3 splits even one block from the next, and hides its NaN.
    assert stock["nan_in_prefix"] == ("wrong" if model == "wide_mla" else "NaN")
