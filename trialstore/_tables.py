"""Plain-text tables. Rich's own take seconds for thousands of rows, and cut cells to fit a pipe."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from trialstore._errors import plain


def table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> str:
    """Lay out rows of text. Columns are set to the right, but for those in `left`."""
    columns = [
        _padded(cells, is_left=index in left) for index, cells in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _padded(cells: Sequence[str], is_left: bool) -> list[str]:
    """One column's cells, escaped for a terminal and all equally wide on it."""
    whole = "".join(cells)
    if whole.isascii() and whole.isprintable():
        widths = list(map(len, cells))
    else:
        cells = list(map(plain, cells))
        widths = list(map(cell_len, cells))
    widest = max(widths)
    pad = str.ljust if is_left else str.rjust
    return [
        pad(cell, len(cell) + widest - width) for cell, width in zip(cells, widths, strict=True)
    ]
