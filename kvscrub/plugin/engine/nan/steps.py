"""The outputs that must not reach a client: those with a NaN, and those computed after one."""

import math
from collections import deque

from kvscrub.plugin.compat.preemption import drop_output
from kvscrub.plugin.compat.protocols import ModelRunnerOutput, Request, SchedulerOutput


class StepsInFlight:
    """The steps that are scheduled, and whose outputs the scheduler has not seen yet."""

    def __init__(self) -> None:
        self.steps: deque[SchedulerOutput] = deque()
        """Oldest first. Its owner adds and removes them."""
        self.to_drop: dict[int, set[str]] = {}
        """By the `id` of a step, the requests whose part of its output must be dropped."""

    def drop_later_outputs(self, request: Request) -> int:
        """Have the request's outputs dropped when they arrive. Return how many more that drops."""
        count, request_id = 0, request.request_id
        for step in self.steps:
            if request_id in step.num_scheduled_tokens:
                to_drop = self.to_drop.setdefault(id(step), set())
                count += request_id not in to_drop
                to_drop.add(request_id)
        return count

    def remove_nans(self, step: SchedulerOutput, output: ModelRunnerOutput) -> list[str]:
        """Remove from a step's output the tokens with or after a NaN.

        Returns the requests whose NaN is new.
        """
        to_drop = self.to_drop.pop(id(step), set())
        with_new_nan = [name for name in _requests_with_nan(output) if name not in to_drop]
        for request_id in (*to_drop, *with_new_nan):
            drop_output(output, request_id)
            (output.num_nans_in_logits or {}).pop(request_id, None)
        return with_new_nan


def _requests_with_nan(output: ModelRunnerOutput) -> list[str]:
    """The workers have checked the logits. Pooled outputs are on the host, so check them here."""
    flagged = [name for name, count in (output.num_nans_in_logits or {}).items() if count]
    for request_id, pooled in zip(output.req_ids, output.pooler_output or (), strict=False):
        # The maximum of a tensor that has a NaN is NaN.
        if pooled is not None and pooled.numel() and not pooled.max().item() < math.inf:
            flagged.append(request_id)
    return flagged
