"""The bench's tables."""

from typing import TypedDict

from kvscrub.commands.bench import set_up
from kvscrub.commands.bench.comparison import KVSCRUB, Comparison
from kvscrub.commands.bench.program import Load
from kvscrub.commands.bench.timing import Figure
from kvscrub.commands.installation import Machine, list_versions
from kvscrub.commands.tables import align

_METHOD = "Each figure is a median ± half the interquartile range."
_PAIRS = "One engine runs pairs of passes, without and with kvscrub. A share is their median ratio."


class Throughput(TypedDict):
    load: Load
    passes: int
    """On each side."""
    stock_tokens_per_s: Figure
    kvscrub_tokens_per_s: Figure
    share_of_stock: float
    share_interval: tuple[float, float]


class Throughputs(TypedDict):
    """One model with one set of settings."""

    model: str
    settings: dict[str, str]
    loads: dict[str, Throughput]


def render_comparisons(machine: Machine, backend: str, comparisons: list[Comparison]) -> str:
    lines = [f"{machine['device']}, {backend} back end", list_versions(machine), _METHOD]
    for work in dict.fromkeys(comparison["work"] for comparison in comparisons):
        rows = [[work, "Host µs", "Device µs", "Done µs", "GB/s", "Done ÷ kvscrub's"]]
        for comparison in comparisons:
            if comparison["work"] == work:
                rows += _rows_of(comparison)
        lines += ["", *align(rows)]
    return "\n".join(lines)


def render_throughputs(machine: Machine, interpreted: bool, results: list[Throughputs]) -> str:
    rows = [["Tokens per second", "stock", "kvscrub", "Share of stock", "95% interval", "Pairs"]]
    for result in results:
        settings = " ".join(f"{name}={value}" for name, value in result["settings"].items())
        rows.append([f"{result['model']}: {settings or 'default settings'}"])
        rows += [_throughput_row(name, figures) for name, figures in result["loads"].items()]
    caveat = "With no accelerator the kernels are interpreted, so this says nothing of a real cost."
    lines = [machine["device"], list_versions(machine), _METHOD, _PAIRS, "", *align(rows)]
    return "\n".join([*lines, "", caveat] if interpreted else lines)


def _throughput_row(name: str, throughput: Throughput) -> list[str]:
    load = "{requests} x ({prompt_tokens} + {answer_tokens}) tokens".format_map(throughput["load"])
    return [
        f"  {name}, {load}",
        _cell(throughput["stock_tokens_per_s"]),
        _cell(throughput["kvscrub_tokens_per_s"]),
        f"{throughput['share_of_stock']:.2%}",
        "{:.2%} to {:.2%}".format(*throughput["share_interval"]),
        str(throughput["passes"]),
    ]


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
