"""One table for all servers: a row for each, with its notes or its error below it."""

from collections.abc import Callable, Iterable, Sequence

from kvscrub.commands.fleet.calls import Answer, Result
from kvscrub.commands.tables import align, escaped, labelled


def render_table(
    results: Sequence[Result],
    columns: Sequence[str],
    cells: Callable[[Answer], list[object]],
    notes: Callable[[Answer], Iterable[str]],
    summary: Iterable[tuple[str, str]],
) -> str:
    rows: list[list[object]] = [["Server", *columns]]
    for result in results:
        if result.answer is None:
            rows += [[result.name, "FAILED", *[""] * len(columns[1:])], [f"  {result.error}"]]
        else:
            rows.append([result.name, *cells(result.answer)])
            rows += [[f"  {note}"] for note in notes(result.answer)]
        if result.address.proxy() and not result.address.ip:
            rows.append(["  called through a proxy, which reaches only one of a name's addresses"])
    texts = [[f"{c:,}" if isinstance(c, int) else escaped(str(c)) for c in row] for row in rows]
    return "\n".join([*align(texts), "", render_rows(summary)])


def render_rows(rows: Iterable[tuple[str, str]]) -> str:
    return labelled((label, escaped(text)) for label, text in rows)


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
