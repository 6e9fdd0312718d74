"""What `kvscrub check` and the self-test do to the cache, and the check's start-up."""

import multiprocessing

import pytest
import torch

from kvscrub.commands.check import worker_cache, worker_model
from kvscrub.plugin.messages import worker_calls
from kvscrub.plugin.messages.rpc import call_workers
from tests.ascend.engine import NUM_BLOCKS, dense, hybrid, job_on

pytestmark = pytest.mark.npu_model("310P", "A2")


def all_tensors(engine):
    return [blocks for group in engine.blocks() for blocks in group.values()]


def test_the_self_test_leaves_the_cache_as_it_was(start):
    engine = start(hybrid())
    with torch.inference_mode():
        for blocks in all_tensors(engine):
            # Every float that these bytes can make is finite.
            blocks.random_(1, 0x7C)
    before = [blocks.clone() for blocks in all_tensors(engine)]
    assert call_workers(engine.llm, worker_calls.self_test) == [None]
    assert all(map(torch.equal, all_tensors(engine), before))


def test_the_check_fills_exactly_the_blocks_that_it_names(start, device):
    engine = start(hybrid(), {"MODE": "off"})
    engine.llm.collective_rpc(worker_cache.fill_blocks, args=(0, NUM_BLOCKS, False))
    assert not any(blocks.any() for blocks in all_tensors(engine))

    engine.llm.collective_rpc(worker_cache.fill_blocks, args=(2, 3, True))
    for blocks in all_tensors(engine):
        assert (blocks[:2].any(), blocks[2:5].all(), blocks[5:].any()) == (False, True, False)
        is_nan = blocks[2:5].view(torch.float16).isnan()
        assert is_nan.unique().tolist() == [not device.saturates]


def test_the_check_writes_back_the_bytes_that_it_saved(start):
    engine = start(dense(), {"MODE": "off"})
    with torch.inference_mode():
        for blocks in all_tensors(engine):
            blocks.random_(1, 0x7C)
    before = [blocks[2].clone() for blocks in all_tensors(engine)]
    engine.llm.collective_rpc(worker_cache.save_blocks, args=([[2]],))
    engine.llm.collective_rpc(worker_cache.fill_blocks, args=(0, NUM_BLOCKS, False))
    engine.llm.collective_rpc(worker_cache.write_saved_blocks, args=([[2]],))
    for blocks, saved in zip(all_tensors(engine), before, strict=True):
        assert torch.equal(blocks[2], saved)
        assert (blocks[:2].any(), blocks[3:].any()) == (False, False)


def test_the_check_puts_back_the_embedding_that_it_changed(start, device):
    engine = start(dense(), {"MODE": "off"})
    table = engine.runner.get_model().model.embed_tokens.weight.data.fill_(1)
    engine.llm.collective_rpc(worker_model.set_embedding_to_nan, args=(5,))
    assert table.cpu().ne(1).any(1).nonzero().tolist() == [[5]]
    engine.llm.collective_rpc(worker_model.restore_embedding)
    assert table.cpu().eq(1).all()


def test_the_check_can_fork_its_workers(vllm_ascend, device, tmp_path, monkeypatch):
    """vLLM starts workers with `spawn` only if CUDA or an XPU is initialised, and not an NPU."""
    from kvscrub.commands.check.program import make_tiny_hybrid
    from kvscrub.harness.engine_flags import read_flags

    monkeypatch.setattr(device, "initialised_by", None)
    arguments, _ = read_flags(job_on(device, tmp_path), make_tiny_hybrid)
    assert (arguments.dtype == "float16") == (device.soc == "310P")

    worker = multiprocessing.get_context("fork").Process(target=torch.npu.set_device, args=[0])
    worker.start()
    worker.join()
    assert worker.exitcode == 0
