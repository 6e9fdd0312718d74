"""A `worker_extension_cls` that shows cache bytes to a test in another process."""

import time
from dataclasses import replace
from pathlib import Path

import torch

NAME = f"{__name__}.Inspector"


class Inspector:
    @torch.inference_mode()
    def poison_cache(self):
        for words in self._cache_words():
            words[1:] = -1

    def count_used_blocks(self):
        """Blocks that have been written since poisoning, and those with poison left in them."""
        poisoned = torch.cat([words[1:].flatten(1) == -1 for words in self._cache_words()], dim=1)
        used = ~poisoned.all(dim=1)
        return {"used": int(used.sum()), "stale": int((used & poisoned.any(dim=1)).sum())}

    def count_dirty_blocks(self):
        return int(torch.cat([w[1:].flatten(1) for w in self._cache_words()], dim=1).any(1).sum())

    def layers_with_a_cache(self):
        layers = self.model_runner.compilation_config.static_forward_context
        return [name for name, layer in layers.items() if hasattr(layer, "kv_cache")]

    def is_scheduling_asynchronous(self):
        return self.vllm_config.scheduler_config.async_scheduling

    def _cache_words(self):
        for layer in self.model_runner.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", ())
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                yield tensor.view(torch.int32)

    def stop_clearing(self):
        runner = self.model_runner
        method = "update_requests" if hasattr(runner, "update_requests") else "_update_states"
        update = getattr(runner, method)
        setattr(runner, method, lambda step: update(replace(step, new_block_ids_to_zero=None)))

    def block_while_file_exists(self, path):
        Path(path).touch()
        while Path(path).exists():
            time.sleep(0.05)
