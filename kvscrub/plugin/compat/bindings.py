"""The cache tensors to which a runner's layers are bound, which can change after start-up."""

import operator
from collections.abc import Iterator

import torch

from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.patching import Attachment

REBOUND_LAYERS: Attachment[frozenset[str]] = Attachment("rebound_layers")
"""Kept on the runner: the layers whose cache is no longer the one that vLLM allocated."""


class Bindings:
    """Remembers each layer's tensors, to tell when they change."""

    def __init__(self, runner: ModelRunner) -> None:
        self._layers = runner.compilation_config.static_forward_context
        self._placements: dict[str, list[object]] = {}
        self.take_changed_layers()

    def take_changed_layers(self) -> list[str]:
        """Return the layers whose tensors differ from the last call's in address, shape or type."""
        # vLLM keeps layers with no cache there too, such as a mixture of experts.
        has_cache = probes.LAYER_CACHE.exists_on
        self._names = [name for name, layer in self._layers.items() if has_cache(layer)]
        self._num_layers, self._tensors = len(self._layers), self._bound_tensors()
        self._addresses = [*map(torch.Tensor.data_ptr, self._tensors)]
        before, self._placements = self._placements, {}
        for name in self._names:
            tensors = tensors_in(self._layers[name].kv_cache)
            self._placements[name] = [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors]
        names = before.keys() | self._placements.keys()
        return [name for name in names if before.get(name) != self._placements.get(name)]

    def look_unchanged(self) -> bool:
        """Quick enough for a step. It misses only a tensor that was reshaped in place."""
        try:
            tensors = self._bound_tensors()
        except (KeyError, AttributeError):
            return False
        return (
            (len(self._layers), len(tensors)) == (self._num_layers, len(self._tensors))
            and all(map(operator.is_, tensors, self._tensors))
            and [*map(torch.Tensor.data_ptr, tensors)] == self._addresses
        )

    def _bound_tensors(self) -> list[torch.Tensor]:
        tensors = []
        for name in self._names:
            # One tensor is the usual case, and much quicker to take.
            if type(cache := self._layers[name].kv_cache) is torch.Tensor:
                tensors.append(cache)
            else:
                tensors += tensors_in(cache)
        return tensors


def addresses_in(cache: object) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors_in(cache)]


def tensors_in(cache: object) -> Iterator[torch.Tensor]:
    if isinstance(cache, torch.Tensor) and cache.numel():
        yield cache
    elif isinstance(cache, list | tuple):
        for part in cache:
            yield from tensors_in(part)
