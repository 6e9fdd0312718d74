"""Taking outputs out of what a step sends to its clients, and adding others."""

from collections.abc import Container, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from kvscrub.plugin.compat import probes
from kvscrub.plugin.compat.protocols import EngineCoreOutput, EngineCoreOutputs, Request

OutputsByClient: TypeAlias = dict[int, EngineCoreOutputs]


class Output(NamedTuple):
    """One request's output, outside any step's."""

    client: int
    output: EngineCoreOutput
    logprobs: probes.LogprobsLists | None = None
    """From 0.36, a step packs the log-probabilities of all its outputs into one set of arrays."""


def error_output(request: Request, reason: str) -> Output:
    from vllm.v1 import engine

    output = engine.EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        # Without one, the front end takes a pooling request for a generating one, and stops.
        pooling_output=None if request.pooling_params is None else torch.empty(0, device="cpu"),
        finish_reason=engine.FinishReason.ERROR,
        stop_reason=reason,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
    return Output(request.client_index, output)


def finished_normally(outputs: OutputsByClient) -> list[str]:
    """Name the requests whose outputs say that they have finished, and were not cut short."""
    return [
        output.request_id
        for of_client in outputs.values()
        for output in of_client.outputs
        if output.finish_reason is not None and str(output.finish_reason) not in ("abort", "error")
    ]


def take(outputs: OutputsByClient, request_ids: Container[str]) -> list[Output]:
    """Remove and return the outputs of these requests."""
    taken: list[Output] = []
    for client, of_client in outputs.items():
        unpacked = _unpack(client, of_client)
        taken += (one for one in unpacked if one.output.request_id in request_ids)
        _pack(of_client, [one for one in unpacked if one.output.request_id not in request_ids])
    return taken


def add(outputs: OutputsByClient, added: Sequence[Output]) -> None:
    """An error follows its request's other outputs. Any other is older than this step's."""
    from vllm.v1 import engine

    for client in {one.client for one in added}:
        of_client = outputs.setdefault(client, engine.EngineCoreOutputs())
        its = [one for one in added if one.client == client]
        older = [one for one in its if str(one.output.finish_reason) != "error"]
        errors = [one for one in its if str(one.output.finish_reason) == "error"]
        _pack(of_client, older + _unpack(client, of_client) + errors)


def _unpack(client: int, of_client: EngineCoreOutputs) -> list[Output]:
    packed = probes.PACKED_LOGPROBS.read(of_client)
    return [
        Output(client, output, packed and packed.slice_request(index))
        for index, output in enumerate(of_client.outputs)
    ]


def _pack(of_client: EngineCoreOutputs, unpacked: list[Output]) -> None:
    of_client.outputs = [one.output for one in unpacked]
    if not (parts := [one.logprobs for one in unpacked if one.logprobs]):
        if probes.PACKED_LOGPROBS.read(of_client):
            setattr(of_client, probes.PACKED_LOGPROBS.name, None)
        return
    # Each step's rows are as wide as its widest request needs, and a reader takes only its own.
    width = max(part.logprobs.shape[1] for part in parts)

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        widened = (
            one if one.shape[1] == width else np.pad(one, ((0, 0), (0, width - one.shape[1])))
            for one in arrays
        )
        return np.concatenate(list(widened))

    num_rows = [len(one.logprobs.logprobs) if one.logprobs else 0 for one in unpacked]
    packed = parts[0]._replace(
        logprob_token_ids=joined([part.logprob_token_ids for part in parts]),
        logprobs=joined([part.logprobs for part in parts]),
        sampled_token_ranks=np.concatenate([part.sampled_token_ranks for part in parts]),
        cu_num_generated_tokens=[0, *accumulate(num_rows[:-1])],
    )
    setattr(of_client, probes.PACKED_LOGPROBS.name, packed)
