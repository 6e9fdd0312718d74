"""Watches the cache bytes of an in-process engine. It shares no code with the product."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class CacheReport:
    handed_out: list = field(default_factory=list)
    stale: set = field(default_factory=set)
    """(layer, block) that held a non-zero byte when a request received it."""
    damaged: set = field(default_factory=set)
    """(layer, block) that changed although it was not new, or is unlike its copy's source."""
    cleared: set = field(default_factory=set)
    """Blocks that held data in some layer before a step's update, and none there after it."""
    copies: int = 0
    layers: list = field(default_factory=list)


class CacheChecker:
    """Compares every layer's own tensors before and after the runner applies a step."""

    WATCHED_BLOCKS = 128

    def __init__(self, llm, freeing=False, watching=True):
        """With `freeing`, it is no damage to zero a block that is neither held nor cached."""
        core = llm.llm_engine.engine_core.engine_core
        self._runner = runner = core.model_executor.driver_worker.worker.model_runner
        pool = core.scheduler.kv_cache_manager.block_pool
        self._num_blocks = pool.num_gpu_blocks
        self._new_ids = set()
        self._is_checking = True
        self._may_be_zeroed = lambda block: (
            freeing and pool.blocks[block].ref_cnt == 0 and pool.blocks[block].block_hash is None
        )
        self.report = CacheReport(layers=sorted({layer for layer, _ in self.blocks()}))

        self.runner_name = "V2" if hasattr(runner, "update_requests") else "V1"
        self.update_method = "update_requests" if self.runner_name == "V2" else "_update_states"
        if watching:
            get_new_blocks, update = pool.get_new_blocks, getattr(runner, self.update_method)
            pool.get_new_blocks = lambda count: self._note(get_new_blocks(count))
            setattr(runner, self.update_method, lambda output: self._watch(update, output))

    @torch.inference_mode()
    def poison(self, byte=0xFF):
        for _, blocks in self.blocks():
            blocks[1:] = byte

    @contextmanager
    def not_checking(self):
        self._is_checking = False
        yield
        self._is_checking = True

    def blocks(self):
        """Each cache tensor of each layer, as bytes, with one block per index of axis 0."""
        extensible = getattr(self._runner, "extensible_kv_cache", None)
        for name, layer in self._runner.compilation_config.static_forward_context.items():
            cache = getattr(layer, "kv_cache", ())
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                spans_reserve = extensible and len(tensor) == extensible.capacity_blocks
                blocks = tensor.unflatten(
                    0, (len(tensor) if spans_reserve else self._num_blocks, -1)
                )
                yield name, blocks[: self.WATCHED_BLOCKS].unsqueeze(-1).view(torch.uint8)

    def snapshot(self):
        return [(name, blocks.flatten(1).cpu().clone()) for name, blocks in self.blocks()]

    def _note(self, blocks):
        self._new_ids.update(block.block_id for block in blocks)
        self.report.handed_out += [block.block_id for block in blocks]
        return blocks

    def _watch(self, update, scheduler_output):
        if not self._is_checking:
            return update(scheduler_output)
        before = self.snapshot()
        result = update(scheduler_output)
        sources = {
            dst: src for src, dst in getattr(scheduler_output, "kv_cache_block_copies", None) or ()
        }
        self.report.copies += len(sources)
        for (layer, old), (_, new) in zip(before, self.snapshot(), strict=True):
            assert max(self._new_ids, default=0) < len(new)
            for block in range(len(new)):
                if block in self._new_ids and block not in sources:
                    if new[block].any():
                        self.report.stale.add((layer, block))
                elif block and self._may_be_zeroed(block) and not new[block].any():
                    pass
                elif not new[block].equal(old[sources.get(block, block)]):
                    self.report.damaged.add((layer, block))
                if old[block].any() and not new[block].any():
                    self.report.cleared.add(block)
        self._new_ids.clear()
        return result
