"""Plain-text tables. Rich's own take seconds for thousands of rows, and cut cells to fit a pipe."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from trialstore._errors import plain


def table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> str:
    """Columns are set to the right, but for those in `left`."""
    columns = []
    for index, given in enumerate(zip(*rows, strict=True)):
        if (whole := "".join(given)).isascii() and whole.isprintable():
            cells = list(given)
            widths = list(map(len, given))
        else:
            cells = list(map(plain, given))
            widths = list(map(cell_len, cells))
        widest = max(widths)
        pad = str.ljust if index in left else str.rjust
        columns.append([pad(c, widest + len(c) - w) for c, w in zip(cells, widths, strict=True)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
