"""The error with which `KVSCRUB_STRICT` stops an engine, in whichever process finds a limit."""

from collections.abc import Sequence

from kvscrub.adapters.errors import KVScrubError
from kvscrub.plugin.settings import STRICT


class StrictModeError(KVScrubError, RuntimeError):
    def __init__(self, reasons: Sequence[str]) -> None:
        super().__init__(reasons)

    def __str__(self) -> str:
        return f"{STRICT} is on, so kvscrub stops this engine: {'; '.join(self.args[0])}."
