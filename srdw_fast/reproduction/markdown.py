"""Markdown tables, in the form that the reports and the docs have."""

from collections.abc import Iterable, Iterator, Sequence


def table(headings: Sequence[str], rows: Iterable[Iterable[object]], left: int | None = None) -> str:
    """Each line ends in a newline. The first `left` columns, by default all, are aligned left, and the rest right."""
    return "".join(f"{line}\n" for line in lines(headings, rows, left))


def lines(headings: Sequence[str], rows: Iterable[Iterable[object]], left: int | None = None) -> Iterator[str]:
    """The same a line at a time, for rows that each take minutes to measure."""
    left = len(headings) if left is None else left
    yield _line(headings)
    yield _line(["---"] * left + ["---:"] * (len(headings) - left))
    yield from map(_line, rows)


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
