"""On a device that calls itself `cuda` and runs no Triton kernel, the error says what to do."""

import sys

import numpy as np
import pytest
import torch
import triton

from kvscrub import KVScrubError, clear_stale_decode_states, create_zeroer
from kvscrub.adapters.selection import backend_for, select_backend
from kvscrub.adapters.views import resolve_views
from kvscrub.commands.conformance.suite.arena import Arena
from kvscrub.cuda import kernels, launcher, staging
from tests.cuda.test_grids import needs_interpreter
from tests.engines import scenarios
from tests.engines.host import HostError

pytestmark = needs_interpreter

ADVICE = r'set KVSCRUB_BACKEND=torch, or pass backend="torch"'
KUNLUNS_ERROR = "CUDA_ERROR_NOT_SUPPORTED"
BLOCKS = 40
ROWS = torch.tensor([False]), torch.tensor([1])


def fail_every_launch(patches):
    def fail(*args, **kwargs):
        raise RuntimeError(KUNLUNS_ERROR)

    patches.setattr(type(kernels.fetch_ids), "run", fail)
    # Under the interpreter, nothing is launched ahead of its use.
    patches.setattr(launcher, "INTERPRETED", False)
    # An earlier test in this process may have compiled the kernels.
    launcher.compile_once.cache_clear()


def zeroer(cache):
    return create_zeroer(cache, BLOCKS, "cuda")


def scan(cache):
    find = backend_for(cache.device, "cuda").find_non_finite
    find(*resolve_views(cache, BLOCKS), np.arange(BLOCKS))


CALLS = {
    "warmup": lambda cache: zeroer(cache).warmup(),
    "short list": lambda cache: zeroer(cache).zero_block_ids([1]),
    "long list": lambda cache: zeroer(cache).zero_block_ids(range(BLOCKS)),
    "clear_all": lambda cache: zeroer(cache).clear_all(),
    "dirty_block_ids": lambda cache: zeroer(cache).dirty_block_ids(),
    "stale states": lambda cache: zeroer(cache).clear_stale_states(*ROWS),
    "a layer's states": lambda cache: clear_stale_decode_states(*ROWS, cache, backend="cuda"),
    "scan": scan,
    "logits": lambda cache: backend_for(cache.device, "cuda").load_logits_guard()(cache.device),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_first_launch_that_fails(monkeypatch, call):
    fail_every_launch(monkeypatch)
    # Other tests use the process's own, and would find a slot taken.
    monkeypatch.setattr(staging, "ring", staging.ring.__wrapped__)
    monkeypatch.setattr("kvscrub.adapters.layer_states._plans", {})
    arena = Arena(BLOCKS * 16)
    with pytest.raises(KVScrubError, match=f"{KUNLUNS_ERROR}.*{ADVICE}") as raised:
        CALLS[call](arena.view((BLOCKS, 4), dtype=torch.float32))
    assert repr(raised.value.__cause__) == repr(RuntimeError(KUNLUNS_ERROR))
    arena.assert_untouched()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has one")
def test_a_triton_that_finds_no_driver():
    with pytest.raises(KVScrubError, match=f"could not load its driver.*{ADVICE}") as raised:
        launcher.stream_finder(0)
    assert "active drivers" in str(raised.value.__cause__)


def test_a_triton_too_old_to_import_the_kernels(monkeypatch):
    """Kunlun's is 3.0, which has no `knobs`."""
    monkeypatch.delitem(sys.modules, kernels.__name__)
    monkeypatch.delattr(triton, "knobs")
    with pytest.raises(KVScrubError, match=f"could not load the kernels.*{ADVICE}") as raised:
        select_backend(torch.device("cuda", 0))
    assert isinstance(raised.value.__cause__, AttributeError)
    assert select_backend(torch.device("cuda", 0), "torch").backend == "torch"


def start_without_working_kernels(model, options):
    from kvscrub.plugin.worker import prepare

    prepare_zeroer = prepare._prepare_zeroer

    def prepare_with_failing_launches(*arguments):
        # vLLM's own kernels must go on working here, where no port has replaced them.
        with pytest.MonkeyPatch.context() as patches:
            fail_every_launch(patches)
            prepare_zeroer(*arguments)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(prepare, "_prepare_zeroer", prepare_with_failing_launches)
        with scenarios.engine(model, options):
            pass


def test_start_up_stops_with_the_same_advice(cpu_host):
    arguments = cpu_host.model("dense"), cpu_host.engine_defaults
    with pytest.raises(HostError, match=f"TritonError: .*{KUNLUNS_ERROR}.*{ADVICE}"):
        cpu_host.run(start_without_working_kernels, *arguments)
