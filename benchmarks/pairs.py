"""Measuring a cost of under 1%.

Two engine processes differ by about 2% whatever they run. So one engine runs short passes of each
variant in turn, in random order, and each pass is compared with the others of its round.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from scipy.stats import bootstrap

T = TypeVar("T")


def run_rounds(variants: Mapping[str, Callable[[], T]], seconds: float) -> list[dict[str, T]]:
    """Return what each variant gave in each round, but for a first round that warms up."""
    rounds: list[dict[str, T]] = []
    deadline = float("inf")
    while len(rounds) < 4 or time.monotonic() < deadline:
        order = random.sample(list(variants), len(variants))
        rounds.append({name: variants[name]() for name in order})
        deadline = min(deadline, time.monotonic() + seconds)
    return rounds[1:]


def share_cells(ratios: list[float]) -> str:
    """Return Markdown cells with the median, its 95% interval and the number of ratios."""
    low, high = bootstrap([ratios], statistics.median, method="percentile").confidence_interval
    return f"{statistics.median(ratios):.2%} | {low:.2%} to {high:.2%} | {len(ratios)}"
