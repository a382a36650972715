"""Reads lists and CSV files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from srdw_fast.errors import InputError

TITLE_ROWS = 20
_SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Heading:
    line: int
    separator: str
    columns: list[str]  # as `heading` gives them


@dataclass(frozen=True)
class Table:
    separator: str
    columns: list[str]
    rows: Iterator[tuple[int, list[str]]]  # the line number and cells of each row that is not empty, read on demand

    @classmethod
    def under(cls, found: Heading, lines: Iterable[str], path: Path) -> "Table":
        """`lines` are all of the file's."""
        rows = split_rows(islice(lines, found.line, None), found.separator, path, found.line)
        return cls(found.separator, found.columns, rows)

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line and trimmed cells, padded to the columns. Headings that joined files repeat are left out."""
        for line, cells in self.rows:
            if [heading(cell) for cell in cells] != self.columns:
                yield line, [cell.strip() for cell in cells] + [""] * (len(self.columns) - len(cells))


def decoded(data: bytes, path: Path) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f'{path} is not UTF-8 text: save it as "CSV UTF-8" or as plain UTF-8')
    return text


def lines_of(text: str) -> Iterator[str]:
    return io.StringIO(text, newline=None)


def heading(cell: str) -> str:
    return " ".join(cell.replace("_", " ").replace("-", " ").casefold().split())


def headings(lines: Iterable[str], fits: Callable[[list[str]], bool]) -> Iterator[Heading]:
    """Those of the first lines whose cells fit, each under whichever separator makes them."""
    for number, line in enumerate(islice(lines, TITLE_ROWS), 1):
        for separator in sorted(_SEPARATORS, key=lambda separator: -line.count(separator)):
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if fits(columns := [heading(cell) for cell in cells]):
                yield Heading(number, separator, columns)
                break


def find_heading(lines: Iterable[str], needed: Sequence[str]) -> Heading | None:
    """The first row that has all the needed headings. A title may well have one of them."""
    return next(headings(lines, set(needed).issubset), None)


def find_table(lines: Iterator[str], path: Path, needed: Sequence[str]) -> Table | None:
    first = list(islice(lines, TITLE_ROWS))
    found = find_heading(first, needed)
    return Table.under(found, chain(first, lines), path) if found else None


def split_rows(lines: Iterable[str], separator: str, path: Path, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from ((skipped + reader.line_num, row) for row in reader if any(map(str.strip, row)))
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}") from None
