"""Markdown tables, in the form that the docs quote."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    """Each line ends in a newline. The first `left` columns are aligned left, and the rest right."""
    rule = ["---"] * left + ["---:"] * (len(headings) - left)
    return "".join(f"{_line(cells)}\n" for cells in (headings, rule, *rows))


def print_table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    """A row at a time, since each may take minutes to measure."""
    print(f"\n{_line(headings)}\n{_line(['---'] * len(headings))}", flush=True)
    for cells in rows:
        print(_line(cells), flush=True)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
