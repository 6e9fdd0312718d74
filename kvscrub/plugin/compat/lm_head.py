"""Whether a CUDA graph can stand in for a model's `compute_logits`.

A graph repeats the kernels that it captured, and none of the Python code. So it must be certain
that the code would launch the same kernels on the same weight in every step.
"""

import copy
import inspect
from typing import Protocol

import torch

from kvscrub.adapters.logits import ComputeLogits
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.runner import is_v2
from kvscrub.plugin.compat.sampling import has_own_way_to_logits

# The only attributes and globals that the code of `compute_logits` may name, in their order.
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
    logits_processor: object


class PlainLmHead:
    """A `compute_logits` that only gives an unquantized weight to vLLM's `LogitsProcessor`."""

    def __init__(self, compute_logits: ComputeLogits, model: _LanguageModel) -> None:
        self.compute_logits = compute_logits
        self._model, self._head, self._processor = model, model.lm_head, model.logits_processor
        self._addresses = self._read_addresses()
        self._settings = {name: copy.copy(value) for name, value in vars(self._processor).items()}

    def new_hidden_states(self, rows: int) -> torch.Tensor:
        return self._head.weight.new_zeros(rows, self._head.weight.shape[1])

    def is_unchanged(self) -> bool:
        """False once a parameter has moved, or the processor has another setting or a hook."""
        return (
            self._model.lm_head is self._head
            and self._model.logits_processor is self._processor
            and self._read_addresses() == self._addresses
            and vars(self._processor) == self._settings
        )

    def _read_addresses(self) -> list[int]:
        # `parameters()` takes several times as long, and this runs in every step.
        return [one.data_ptr() for one in self._head._parameters.values() if one is not None]


def find_plain_lm_head(runner: ModelRunner) -> PlainLmHead | None:
    """Call this before any hook is on the model's `compute_logits`."""
    if (
        not is_v2(runner)
        or has_own_way_to_logits(require(runner, "model_state"))
        or runner.parallel_config.tensor_parallel_size > 1
    ):
        return None
    method = compute_logits = require(runner, "model.compute_logits")
    while _names_in(method) == _CALLS_LANGUAGE_MODEL:
        method = method.__self__.language_model.compute_logits
    if _names_in(method) in _CALLS_PROCESSOR and _has_plain_layers(method.__self__, runner.device):
        return PlainLmHead(compute_logits, method.__self__)
    return None


def most_rows_in_graphs(runner: ModelRunner) -> int:
    """As many as vLLM's own graphs take. Read it after vLLM has captured those."""
    config = require(runner, "compilation_config")
    return 0 if config.cudagraph_mode.name == "NONE" else int(config.max_cudagraph_capture_size)


def _names_in(method: object) -> tuple[str, ...]:
    """Empty for anything but a method whose function has no closure."""
    function = method.__func__ if inspect.ismethod(method) else None
    return (
        function.__code__.co_names
        if inspect.isfunction(function) and not function.__closure__
        else ()
    )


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
        and not any(map(_is_hook, vars(processor).values()))
    )


def _is_hook(attribute: object) -> bool:
    """True for a replaced method, and for one of torch's tables of hooks that has an entry."""
    return callable(attribute) or (isinstance(attribute, dict) and bool(attribute))
