"""Where the V1 and V2 model runners compute logits and sample from them."""

import itertools
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import ModuleType
from typing import Protocol, TypeAlias

import torch

from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.runner import adapter_for, is_v2

RowOffsets: TypeAlias = Sequence[int] | torch.Tensor | None
"""The first row of each request's logits, then the number of rows. None if each has one row.

Requests are in the order of the output's `req_ids`. A tensor is on the host, and is filled
by the time that the step's tokens are.
"""


class _V2InputBatch(Protocol):
    num_reqs: int
    cu_num_logits: torch.Tensor
    cu_num_logits_np: Sequence[int]


def reason_logits_cannot_be_checked(runner: ModelRunner) -> str | None:
    if probes.BATCH_SHARDER.read(runner) is not None:
        return "with batch-sharded sampling, the rank that answers sees only some of the logits"
    if is_v2(runner) and probes.FUSED_LM_HEAD.read(require(runner, "model_state")) is not None:
        return "with --monokernel, this model samples inside its LM head and returns no logits"
    if probes.IS_DIFFUSION.read(require(runner, "model_config")):
        return "a diffusion model does not sample one token after another"
    return adapter_for(runner).reason_logits_cannot_be_checked() if samples_tokens(runner) else None


def samples_tokens(runner: ModelRunner) -> bool:
    """False for a pooling model, and for a pipeline stage that never sees the logits.

    Only the last stage does, except that under `external_launcher` it broadcasts them to all.
    """
    from vllm.distributed import get_pp_group

    has_logits = get_pp_group().is_last_rank or bool(probes.BROADCAST_PP_OUTPUT.read(runner))
    return has_logits and not require(runner, "is_pooling_model")


def draft_logits_methods(runner: ModelRunner) -> Iterator[tuple[object, str]]:
    """Yield the owner and the name of each method that computes a drafter's logits."""
    drafter = probes.V2_DRAFTER.read(runner) or probes.V1_DRAFTER.read(runner)
    model = probes.DRAFT_MODEL.read(drafter)
    if probes.COMPUTE_LOGITS.exists_on(model):
        yield model, probes.COMPUTE_LOGITS.name
    # Before 0.28, verification reads a draft's logits even if the draft is withdrawn.
    if probes.COMPUTE_DRAFT_LOGITS.exists_on(model) and verifier_of_sampled_drafts(runner):
        yield model, probes.COMPUTE_DRAFT_LOGITS.name


def verifier_of_sampled_drafts(runner: ModelRunner) -> ModuleType | None:
    """Return the module that calls V2's `rejection_sample`, or None unless drafts are sampled."""
    config = require(runner, "vllm_config.speculative_config")
    if not (is_v2(runner) and config) or require(config, "draft_sample_method") == "greedy":
        return None
    module = import_module("vllm.v1.worker.gpu.spec_decode.rejection_sampler")
    require(module, "rejection_sample")
    return module


def cached_draft_logits(cache: object) -> torch.Tensor:
    """Return `[request, draft, token]` logits. Newer releases keep the tensor in an object."""
    return cache if isinstance(cache, torch.Tensor) else require(cache, "values")


def logits_methods(runner: ModelRunner) -> Iterator[tuple[object, str]]:
    """Yield the owner and the name of each method from which `sample_tokens` can get logits."""
    if is_v2(runner):
        yield require(runner, "model"), "compute_logits"
        if has_own_way_to_logits(model_state := require(runner, "model_state")):
            yield model_state, probes.COMPUTE_SAMPLE_LOGITS.name


def has_own_way_to_logits(model_state: object) -> bool:
    """Whether its class overrides the method that otherwise calls the model's `compute_logits`."""
    name = probes.COMPUTE_SAMPLE_LOGITS.name
    return sum(name in vars(cls) for cls in type(model_state).__mro__) > 1


def v1_row_offsets(num_draft_tokens: Sequence[int]) -> RowOffsets:
    return [0, *itertools.accumulate(1 + count for count in num_draft_tokens)]


def v2_row_offsets(runner: ModelRunner, batch: _V2InputBatch) -> RowOffsets:
    if (prefill_context := probes.PCP_MANAGER.read(runner)) is not None:
        # With prefill context parallelism, the runner samples for all ranks' parts of the batch.
        batch = require(prefill_context, "_global_batch")
    end = batch.num_reqs + 1
    if probes.ADAPTIVE_VERIFICATION.read(runner) is not None:
        # Only the device knows how many of its drafts each request verifies.
        return batch.cu_num_logits[:end].to("cpu", non_blocking=True, copy=True)
    return list(batch.cu_num_logits_np[:end])
