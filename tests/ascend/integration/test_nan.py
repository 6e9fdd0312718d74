"""`KVSCRUB_ON_NAN` in vllm-ascend's runners.

Their own `sample_tokens` runs as far as the sampler. The logits are NaN for a request that holds a
block with a NaN, as the layers would make them.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvscrub
from kvscrub.commands.cli import main
from tests.ascend.engine import ATTENTION, IS_V1, dense
from tests.engines.releases import RELEASE

pytestmark = pytest.mark.npu_model("A2")

VOCABULARY = 1024
DAMAGED_BYTE = 0xFF


class _ReachedSampler(Exception):
    pass


class Sampling:
    def __init__(self):
        self.engine, self.sampled_rows = None, []

    def prepare(self, runner):
        sample_tokens = runner.sample_tokens

        def sample_as_far_as_possible(grammar_output):
            with pytest.MonkeyPatch.context() as patches:
                patches.setattr(runner, "_sample" if IS_V1 else "sampler", self._sample)
                with pytest.raises(_ReachedSampler):
                    sample_tokens(grammar_output)
            return self._output

        runner.sample_tokens = sample_as_far_as_possible
        runner.model.compute_logits = lambda hidden_states: hidden_states

    def sample_tokens(self, worker, grammar_output):
        runner, self._output = worker.model_runner, worker._output
        logits = torch.ones(len(self._output.req_ids), VOCABULARY, dtype=torch.float16)
        cache = self.engine.blocks()[0][ATTENTION, 1]
        for row, name in enumerate(self._output.req_ids):
            (table,) = self.engine.scheduler.kv_cache_manager.get_block_ids(name)
            if (cache[table] == DAMAGED_BYTE).any():
                logits[row] = torch.nan
        runner.execute_model_state = _state_with(runner, logits.to(runner.device))
        return runner.sample_tokens(grammar_output)

    def _sample(self, logits, *args):
        self.sampled_rows += logits.cpu().sum(1).tolist()
        raise _ReachedSampler


def _state_with(runner, logits):
    modules = (sys.modules[cls.__module__] for cls in type(runner).__mro__)
    state_class = next(one.ExecuteModelState for one in modules if "ExecuteModelState" in vars(one))
    rows = len(logits)
    batch = SimpleNamespace(
        num_reqs=rows,
        num_draft_tokens=0,
        logits_indices=torch.arange(rows).to(logits.device),
        cu_num_logits_np=np.arange(rows + 1),
    )
    known = {"logits": logits, "hidden_states": logits, "input_batch": batch}
    return state_class(**{name: known.get(name) for name in state_class._fields})


@pytest.fixture
def saturating(monkeypatch):
    """A 310P always saturates, and this variable makes an A2 do so."""
    monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", "1")


@pytest.mark.npu_model("310P", "A2")
@pytest.mark.parametrize(
    ("setting", "options"), [("recover", {}), ("abort", {"runner": "pooling"})], ids=str
)
def test_a_chip_that_only_saturates_stops_start_up(start, device, saturating, setting, options):
    cause = {"310P": "this NPU has no other mode", "A2": "INF_NAN_MODE_FORCE_DISABLE=1"}[device.soc]
    with pytest.raises(kvscrub.KVScrubError, match=f"{setting} cannot work .* saturates.*{cause}"):
        start(dense(), {"ON_NAN": setting}, **options)


@pytest.mark.npu_model("310P", "A2")
def test_with_no_setting_such_a_chip_serves_without_recovery(start, saturating):
    engine = start(dense(), {"STRICT": "on"})
    assert engine.serve([300]).handed_out
    status = engine.status
    assert (status["protected"], status["on_nan"], status["nan_requests"]) == (True, "off", {})
    assert status["details"]["nan_recovery"].startswith("off, because the NPU saturates")


@pytest.mark.npu_model("310P", "A2")
def test_info_says_so(saturating, capsys):
    main(["info"])
    assert "off, because the NPU saturates" in capsys.readouterr().out


@pytest.mark.npu_model("310P", "A2")
def test_a_setting_stops_start_up_for_a_model_with_no_cache_too(start, saturating):
    encoder = dense(is_causal=False)
    with pytest.raises(kvscrub.KVScrubError, match=r"abort cannot work .* saturates"):
        start(encoder, {"ON_NAN": "abort"}, runner="pooling")


@pytest.mark.npu_model("310P", "A2")
def test_the_audit_warns_that_it_cannot_see_an_overflow(start, saturating, warnings):
    engine = start(dense())
    assert warnings == []
    kvscrub.audit(engine.llm)
    (warning,) = warnings
    assert "cannot find an overflow" in warning


@pytest.mark.skipif(RELEASE > (0, 29), reason="this release has no such feature")
def test_logits_that_stay_split_over_the_ranks_stop_start_up(start, after_allocation, monkeypatch):
    after_allocation(
        lambda runner: monkeypatch.setattr(runner.ascend_config, "enable_reduce_sample", True)
    )
    with pytest.raises(kvscrub.KVScrubError, match=r"cannot work .* enable_reduce_sample"):
        start(dense(), {"ON_NAN": "abort"})


def test_a_damaged_prefix_is_recomputed(start, after_allocation, warnings, monkeypatch):
    from tests.ascend.npu_model.worker import WithoutLayers

    sampling = Sampling()
    after_allocation(sampling.prepare)
    monkeypatch.setattr(WithoutLayers, "sample_tokens", lambda *args: sampling.sample_tokens(*args))
    engine = sampling.engine = start(dense(), enable_prefix_caching=True)
    kvscrub.reset(engine.llm)
    _, second, _ = engine.serve([300]).handed_out
    assert set(sampling.sampled_rows) == {VOCABULARY}

    # The stand-in for the layers would write over the blocks of a hit.
    write_blocks = WithoutLayers._write_blocks

    def write_then_damage_once(worker, step):
        write_blocks(worker, step)
        monkeypatch.setattr(WithoutLayers, "_write_blocks", write_blocks)
        with torch.inference_mode():
            engine.blocks()[0][ATTENTION, 1][second] = DAMAGED_BYTE

    monkeypatch.setattr(WithoutLayers, "_write_blocks", write_then_damage_once)
    engine.serve([300, 40])
    assert set(sampling.sampled_rows) == {0, VOCABULARY}
    assert engine.status["nan_requests"] == {
        "recovered": 1,
        "failed": 0,
        "aborted": 0,
        "cancelled": 0,
    }
    assert kvscrub.audit(engine.llm)["non_finite"] == []
    assert not any("overflow" in warning for warning in warnings)
    assert engine.serve([300]).prefix_hits == 256
