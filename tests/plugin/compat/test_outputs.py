"""Outputs are taken from a step and added to another, each with its own log-probabilities."""

import numpy as np

from kvscrub.plugin.compat.outputs import Output, add, take
from tests.engines.releases import needs_0_36


def step_with(widths_by_request):
    """Each request has one row of log-probabilities, which are all the length of its name."""
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
    from vllm.v1.outputs import LogprobsLists

    names, width = list(widths_by_request), max(widths_by_request.values())
    rows = np.array([[len(name)] * width for name in names])
    packed = LogprobsLists(rows, rows.astype(float), rows[:, 0], list(range(len(names))))
    outputs = [EngineCoreOutput(name, [1]) for name in names]
    return {0: EngineCoreOutputs(outputs=outputs, packed_logprobs=packed)}


def as_read(outputs):
    packed = outputs[0].packed_logprobs
    return [
        (output.request_id, packed and packed.slice_request(index).logprobs[:, 0].tolist())
        for index, output in enumerate(outputs[0].outputs)
    ]


def move_an_output():
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    error = Output(0, EngineCoreOutput("error", [], finish_reason=FinishReason.ERROR))
    first, second, third = step_with({"a": 2, "bb": 3}), step_with({"ccc": 1}), step_with({"d": 1})
    add(second, [error, *take(first, ["bb"])])
    take(third, ["d"])
    add(third, [error, error])
    return as_read(first), as_read(second), as_read(third)


@needs_0_36
def test_each_output_keeps_its_rows_and_errors_come_last(cpu_host):
    assert cpu_host.run(move_an_output) == (
        [("a", [1])],
        [("bb", [2]), ("ccc", [3]), ("error", [])],
        [("error", None)] * 2,
    )
