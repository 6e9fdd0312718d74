"""Hooks that make a worker's model mishandle a NaN as real ones do, through `collective_rpc`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from kvscrub.commands.check import worker_model
from kvscrub.plugin.patching import replaced


def hide_nans_in_attention(worker: Any) -> None:
    """Make attention turn a NaN into zero, as FlashAttention 3 does in a long context.

    The hooks go on the methods that vLLM's attention operators call, so compiled code runs them.
    """
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    def attend_then_hide(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = attend(*args, **kwargs)
        output = kwargs.get("output", result)
        # torch has no such operation for an output that is quantized to one byte.
        if output.element_size() > 1:
            output.nan_to_num_(0, 0, 0)
            worker.kvscrub_has_hidden = True
        return result

    worker.kvscrub_has_hidden = False
    worker.kvscrub_fault = hooks = ExitStack()
    for layer in worker.model_runner.get_model().modules():
        if isinstance(layer, Attention | MLAAttention):
            is_mla = isinstance(layer, MLAAttention)
            owner, name = (layer, "forward_impl") if is_mla else (layer.impl, "forward")
            hook = partial(attend_then_hide, getattr(owner, name))
            hooks.enter_context(replaced(owner, name, hook))


def stop_hiding_nans(worker: Any) -> bool:
    """Return whether the hooks have run."""
    worker.kvscrub_fault.close()
    return bool(worker.kvscrub_has_hidden)


def give_token_a_nan(worker: Any, token: int) -> None:
    """Make the requests that have this token compute NaN, and no others.

    A model may compute its logits from the table of embeddings, where the NaN would reach every
    request. So the embedding is restored while it does.
    """
    model = worker.model_runner.get_model()
    compute_logits = model.compute_logits

    def compute_with_sound_embedding(*args: Any, **kwargs: Any) -> Any:
        worker_model.restore_embedding(worker)
        logits = compute_logits(*args, **kwargs)
        worker_model.set_embedding_to_nan(worker, token)
        return logits

    worker_model.set_embedding_to_nan(worker, token)
    worker.kvscrub_fault = hooks = ExitStack()
    hooks.enter_context(replaced(model, "compute_logits", compute_with_sound_embedding))


def restore_token(worker: Any) -> None:
    worker.kvscrub_fault.close()
    worker_model.restore_embedding(worker)
