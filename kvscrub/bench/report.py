"""The bench's tables."""

from typing import TypedDict

from kvscrub.bench import set_up
from kvscrub.bench.comparison import KVSCRUB, Comparison
from kvscrub.bench.program import Load
from kvscrub.bench.timing import Figure
from kvscrub.installation import Machine, list_versions
from kvscrub.tables import align

_METHOD = "Each figure is a median ± half the interquartile range."


class Throughput(TypedDict):
    model: str
    load: Load
    passes: int
    """On each side."""
    stock_tokens_per_s: Figure
    kvscrub_tokens_per_s: Figure
    share_of_stock: float


def render_comparisons(machine: Machine, backend: str, comparisons: list[Comparison]) -> str:
    lines = [f"{machine['device']}, {backend} back end", list_versions(machine), _METHOD]
    for work in dict.fromkeys(comparison["work"] for comparison in comparisons):
        rows = [[work, "Host µs", "Device µs", "Done µs", "GB/s", "Done ÷ kvscrub's"]]
        for comparison in comparisons:
            if comparison["work"] == work:
                rows += _rows_of(comparison)
        lines += ["", *align(rows)]
    return "\n".join(lines)


def render_throughputs(
    machine: Machine, mode: str, interpreted: bool, results: list[Throughput]
) -> str:
    load = "{requests} requests of {prompt_tokens} tokens, each answered with {answer_tokens}"
    rows = [["Tokens per second", "stock", "kvscrub", "Share of stock"]] + [
        [
            result["model"],
            _cell(result["stock_tokens_per_s"]),
            _cell(result["kvscrub_tokens_per_s"]),
            f"{result['share_of_stock']:.1%}",
        ]
        for result in results
    ]
    caveat = "With no accelerator the kernels are interpreted, so this says nothing of a real cost."
    return "\n".join(
        [
            f"{machine['device']}, mode {mode}",
            list_versions(machine),
            f"{results[0]['passes']} passes a side of {load.format_map(results[0]['load'])}.",
            _METHOD,
            "",
            *align(rows),
            *(["", caveat] if interpreted else []),
        ]
    )


def _rows_of(comparison: Comparison) -> list[list[str]]:
    timings, heading = comparison["timings"], comparison["case"]
    if comparison["work"] == set_up.WORK and comparison["bytes"]:
        heading += f": {comparison['bytes'] / 2**20:.2f} MiB of tables"
    rows = [[heading]]
    for name, timing in timings.items():
        figures = timing["host_us"], timing["device_us"], timing["done_us"], timing["gb_per_s"]
        ratio = timing["done_us"]["median"] / timings[KVSCRUB]["done_us"]["median"]
        rows.append([f"  {name}", *map(_cell, figures), f"{ratio:,.2f}"])
    return rows + [[f"  {name}: not run; {why}"] for name, why in comparison["not_run"].items()]


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return "-"
    digits = 1 if figure["median"] < 1000 else 0
    return f"{figure['median']:,.{digits}f} ± {figure['spread']:,.{digits}f}"
