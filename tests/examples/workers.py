"""CPU workers that stand in for what the examples need of a GPU."""

import pytest
import torch

from kvscrub.harness.interpreter.worker import InterpreterWorker
from tests.engines.attention import use_torch_attention
from tests.engines.host_pools import offload_to_real_pools
from tests.engines.sleeper import SleepingWorker


class Level2Worker(SleepingWorker):
    """Also loses its weights in a sleep of level 2."""

    def sleep(self, level=1):
        super().sleep(level)
        if level == 2:
            for parameter in self.model_runner.get_model().parameters():
                parameter.data.fill_(torch.nan)


class ServerWorker(InterpreterWorker):
    """Offloads with host copies, and lets a test in another process damage its cache."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        use_torch_attention()
        self.host_memory = offload_to_real_pools(pytest.MonkeyPatch())
        self.host_memory.is_hurried = True

    def count_loads(self):
        return self.host_memory.counts["loads"]

    @torch.inference_mode()
    def damage_cache(self):
        """Turn every value that the first layer has cached into NaN."""
        layer = next(iter(self.model_runner.compilation_config.static_forward_context.values()))
        blocks = layer.kv_cache[1:]
        blocks.masked_fill_(blocks != 0, torch.nan)
