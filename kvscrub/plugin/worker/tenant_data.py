"""Drops what finished requests have left in a model runner, outside the KV cache."""

import torch

from kvscrub.integration.attributes import MissingHookError
from kvscrub.plugin.compat.protocols import WorkerWrapperBase
from kvscrub.plugin.compat.token_buffers import encoder_outputs, zero_unused_token_ids
from kvscrub.plugin.worker.cache import synchronized


def drop_tenant_data(
    wrapper: WorkerWrapperBase, unfinished: list[str], width: int, encoder_keys: list[str]
) -> bool:
    runner = wrapper.worker.model_runner
    try:
        # An output is not zeroed, because it can be the very tensor that a caller passed in.
        for key in encoder_keys:
            encoder_outputs(runner).pop(key, None)
        with synchronized(wrapper), torch.inference_mode():
            zero_unused_token_ids(runner, set(unfinished), width)
    except MissingHookError:
        return False
    return True
