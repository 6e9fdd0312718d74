"""Has the back end capture the check for NaN in graphs, together with `compute_logits`."""

import torch

from kvscrub.adapters.logits import CheckedLogits, LogitsGraphs, LogitsGuard
from kvscrub.plugin.compat.lm_head import PlainLmHead


class LogitsReplayer:
    def __init__(self, head: PlainLmHead, guard: LogitsGuard) -> None:
        self._head, self._guard = head, guard
        self.graphs: LogitsGraphs | None = None

    @property
    def details(self) -> dict[str, str]:
        """For status."""
        if self.graphs is None:
            return {}
        if not self._head.is_unchanged():
            return {"nan_graphs": "not in use, because the LM head or its processor has changed"}
        return {"nan_graphs": f"in use for up to {self.graphs.most_rows} rows"}

    def capture(self, most_rows: int) -> int:
        """Capture the graphs unless there are some. Return the bytes that this took."""
        if self.graphs is not None or not self._head.is_unchanged():
            return 0
        with torch.inference_mode():
            hidden_states = self._head.new_hidden_states(most_rows)
            self.graphs = self._guard.capture(self._head.compute_logits, hidden_states)
        return self.graphs.num_bytes if self.graphs else 0

    def replay(self, hidden_states: torch.Tensor) -> CheckedLogits | None:
        """Return None if the caller must compute and check these logits itself."""
        if self.graphs is None or not self._head.is_unchanged():
            return None
        return self.graphs.replay(hidden_states)
