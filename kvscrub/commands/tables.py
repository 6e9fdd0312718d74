"""Plain-text tables for the command line."""

from collections.abc import Iterable, Sequence


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """Labels to the left and figures to the right. A row of one cell sets no column's width."""
    columns = zip(*(row for row in rows if len(row) > 1), strict=True)
    label_width, *widths = (max(map(len, column)) for column in columns)
    return [
        "   ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in rows
    ]


def labelled(rows: Iterable[tuple[str, str]], label_width: int = 10) -> str:
    """One line for each label and its text."""
    return "\n".join(label.ljust(label_width) + text for label, text in rows)


def escaped(text: str) -> str:
    """Make a server's text unable to control the terminal, or to add a line."""
    return text.encode("unicode_escape").decode()
