"""Progress lines, which go to standard error so that standard output holds only the result."""

import sys
import time


def show_progress(started_at: float, subject: str, text: str) -> None:
    """`started_at` is the value of `time.monotonic()` when the command began."""
    print(f"[{time.monotonic() - started_at:4.0f} s] {subject}: {text}", file=sys.stderr)
