"""The cache tensors to which a runner's layers are bound, which can change after start-up."""

from collections.abc import Iterator

import torch

from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.patching import Attachment

REBOUND_LAYERS: Attachment[frozenset[str]] = Attachment("rebound_layers")
"""Kept on the runner: the layers whose cache is no longer the one that vLLM allocated."""


class Bindings:
    def __init__(self, runner: ModelRunner) -> None:
        self._layers = runner.compilation_config.static_forward_context
        # vLLM keeps layers with no cache there too, such as a mixture of experts.
        has_cache = probes.LAYER_CACHE.exists_on
        self._names = [name for name, layer in self._layers.items() if has_cache(layer)]
        self._addresses = self._read_addresses()

    def take_changed_layers(self) -> list[str]:
        """Return the layers whose tensors have moved since the last call. Steps call this."""
        addresses, before = self._read_addresses(), self._addresses
        if addresses == before:
            return []
        self._addresses = addresses
        compared = zip(self._names, addresses, before, strict=True)
        return [name for name, new, old in compared if new != old]

    def _read_addresses(self) -> list[object]:
        caches = [self._layers[name].kv_cache for name in self._names]
        # One tensor is the usual case, and much quicker to read.
        return [c.data_ptr() if type(c) is torch.Tensor else addresses_in(c) for c in caches]


def addresses_in(cache: object) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors_in(cache)]


def tensors_in(cache: object) -> Iterator[torch.Tensor]:
    if isinstance(cache, torch.Tensor) and cache.numel():
        yield cache
    elif isinstance(cache, list | tuple):
        for part in cache:
            yield from tensors_in(part)
