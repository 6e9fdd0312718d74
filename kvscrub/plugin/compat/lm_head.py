"""Whether a CUDA graph can stand in for a model's `compute_logits`.

A graph repeats the kernels that it captured, and none of the Python code. So it must be certain
that the code would launch the same kernels on the same weight in every step.
"""

import inspect
import operator
from typing import Any, Protocol

import torch

from kvscrub.adapters.logits import ComputeLogits
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.runner import is_v2
from kvscrub.plugin.compat.sampling import has_own_way_to_logits

# All the attributes and globals that the code of `compute_logits` may name, in their order.
_CALLS_PROCESSOR = {
    ("logits_processor", "lm_head"),
    ("logits_processor", "lm_head", "bias"),
    # The Transformers back end, which uses the last three only if it has an opaque head.
    ("opaque_head", "logits_processor", "lm_head", "bias", "unsqueeze", "logits", "squeeze"),
}
_CALLS_LANGUAGE_MODEL = ("language_model", "compute_logits")


class _LmHead(Protocol):
    weight: torch.Tensor
    quant_method: object
    _parameters: dict[str, torch.Tensor | None]


class _LanguageModel(Protocol):
    lm_head: _LmHead
    logits_processor: torch.nn.Module


class PlainLmHead:
    """A `compute_logits` that only gives an unquantized weight to vLLM's `LogitsProcessor`.

    `model` has both. In a multimodal model, `inner_models` are those that the call goes through.
    """

    def __init__(
        self, compute_logits: ComputeLogits, model: _LanguageModel, inner_models: list[object]
    ) -> None:
        self.compute_logits = compute_logits
        self._model, self._inner_models = model, inner_models
        owners = require(compute_logits, "__self__"), *inner_models
        self._classes: list[Any] = list(filter(probes.COMPUTE_LOGITS.exists_on, map(type, owners)))
        self._objects, self._addresses = self._read_objects(), self._read_addresses()

    def new_hidden_states(self, rows: int) -> torch.Tensor:
        weight = self._model.lm_head.weight
        return weight.new_zeros(rows, weight.shape[1])

    def is_unchanged(self) -> bool:
        """Whether the call's layers, settings, hooks and addresses are as when it was found."""
        objects = self._read_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._read_addresses() == self._addresses
        )

    def _read_objects(self) -> list[object]:
        processor = self._model.logits_processor
        return [
            self._model.lm_head.quant_method,
            *vars(processor).values(),
            *_forward_hooks(processor),
            *[vars(inner).get("compute_logits") for inner in self._inner_models],
            *[cls.compute_logits for cls in self._classes],
        ]

    def _read_addresses(self) -> list[int]:
        # `parameters()` takes several times as long, and this runs in every step.
        parameters = self._model.lm_head._parameters.values()
        return [one.data_ptr() for one in parameters if one is not None]


def find_plain_lm_head(runner: ModelRunner) -> PlainLmHead | None:
    """Return None if the head is not plain, or if this runner's logits cannot come from a graph.

    Call this before any hook is on the model's `compute_logits`.
    """
    if (
        # V1's logits are checked in `sample_tokens`, which does not compute them.
        not is_v2(runner)
        or has_own_way_to_logits(require(runner, "model_state"))
        # Gathering the ranks' logits would be a collective in the graph.
        or runner.parallel_config.tensor_parallel_size > 1
    ):
        return None
    method = compute_logits = require(runner, "model.compute_logits")
    inner_models = []
    while _names_in(method) == _CALLS_LANGUAGE_MODEL:
        inner_models.append(method.__self__.language_model)
        method = inner_models[-1].compute_logits
    if _names_in(method) in _CALLS_PROCESSOR and _has_plain_layers(method.__self__, runner.device):
        return PlainLmHead(compute_logits, method.__self__, inner_models)
    return None


def _names_in(method: object) -> tuple[str, ...]:
    """Empty for anything but an undecorated method of vLLM's own.

    Names do not show all that code does, and only vLLM's methods are known to do no more.
    """
    function = method.__func__ if inspect.ismethod(method) else None
    if not inspect.isfunction(function) or function.__closure__:
        return ()
    return function.__code__.co_names if function.__module__.startswith("vllm.") else ()


def _has_plain_layers(model: _LanguageModel, device: torch.device) -> bool:
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        UnquantizedEmbeddingMethod,
        VocabParallelEmbedding,
    )

    processor, head = model.logits_processor, model.lm_head
    return (
        probes.OPAQUE_HEAD.read(model) is None
        # LoRA and platforms' plugins put other classes here.
        and type(processor) is LogitsProcessor
        and isinstance(head, VocabParallelEmbedding)
        and type(head.quant_method) in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
        and head.weight.device == device
        # With another dtype, the graphs could keep a converted copy of the weight.
        and probes.HEAD_DTYPE.read(processor) in (None, head.weight.dtype)
        and not _forward_hooks(processor)
        # A callable attribute is a method that someone has replaced.
        and not any(map(callable, vars(processor).values()))
    )


def _forward_hooks(module: torch.nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
