"""Making a worker's model compute a NaN, as after an overflow, through `collective_rpc`."""

from typing import Any

import torch


@torch.inference_mode()
def set_embedding_to_nan(worker: Any, token: int) -> None:
    """Write in place, so that compiled code and CUDA graphs read the NaN too."""
    worker.kvscrub_saved_embeddings = [(row, row.clone()) for row in _embeddings_of(worker, token)]
    for row, _ in worker.kvscrub_saved_embeddings:
        row.fill_(torch.nan)


@torch.inference_mode()
def restore_embedding(worker: Any) -> None:
    for row, saved in worker.kvscrub_saved_embeddings:
        row.copy_(saved)


def _embeddings_of(worker: Any, token: int) -> list[torch.Tensor]:
    """Return the token's rows on this rank. A table that is quantized to integers has none."""
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        ParallelLMHead,
        VocabParallelEmbedding,
    )

    rows = []
    for layer in worker.model_runner.get_model().modules():
        if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
            shard = layer.shard_indices
            table = dict(layer.named_parameters()).get("weight")
            is_here = shard.org_vocab_start_index <= token < shard.org_vocab_end_index
            if is_here and table is not None and table.is_floating_point():
                rows.append(table[token - shard.org_vocab_start_index])
    return rows
