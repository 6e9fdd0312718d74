"""Has the back end capture the check for NaN in graphs, together with `compute_logits`."""

import torch

from kvscrub.adapters.logits import CheckedLogits, LogitsGraphs, LogitsGuard
from kvscrub.integration.attributes import require
from kvscrub.integration.protocols import ModelRunner
from kvscrub.plugin.compat.lm_head import find_plain_lm_head, most_rows_in_graphs
from kvscrub.plugin.compat.sampling import Replay
from kvscrub.plugin.patching import replaced
from kvscrub.plugin.worker.state import WorkerState


def capture_logits_later(
    state: WorkerState, runner: ModelRunner, guard: LogitsGuard
) -> Replay | None:
    """Capture right after vLLM does, and return what replays the graphs from then on.

    vLLM has then tuned its kernels, and has yet to size an extensible cache by the free memory.
    """
    if (head := find_plain_lm_head(runner)) is None:
        return None
    capture_model = require(runner, "capture_model")
    graphs: LogitsGraphs | None = None

    def capture_model_then_logits(*args: object, **kwargs: object) -> object:
        nonlocal graphs
        result = capture_model(*args, **kwargs)
        if graphs is None and head.is_unchanged() and (rows := most_rows_in_graphs(runner)):
            with torch.inference_mode():
                graphs = guard.capture(head.compute_logits, head.new_hidden_states(rows))
            state.rows_in_logits_graphs = graphs.most_rows if graphs else 0
        return result

    def replay(hidden_states: torch.Tensor) -> CheckedLogits | None:
        return graphs.replay(hidden_states) if graphs and head.is_unchanged() else None

    state.hooks.enter_context(replaced(runner, "capture_model", capture_model_then_logits))
    return replay
