"""Plain-text tables for the command line."""

from collections.abc import Sequence


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """Labels to the left and figures to the right. A row of one cell sets no column's width."""
    columns = zip(*(row for row in rows if len(row) > 1), strict=True)
    label_width, *widths = (max(map(len, column)) for column in columns)
    return [
        "   ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in rows
    ]
