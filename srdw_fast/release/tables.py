"""Reads lists and CSV files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from srdw_fast.errors import InputError

MAX_BYTES = 1 << 28
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_NO_VALUES = {"", *(f"sep={separator}".strip() for separator in _SEPARATORS)}  # the second is a hint for Excel


@dataclass(frozen=True)
class Table:
    separator: str
    columns: list[str]  # as `heading` gives them
    rows: list[tuple[int, list[str]]]  # the line number and cells of each row that is not empty
    line: int  # of the headings
    crowded: bool  # a lone heading directly under another line might be just one more value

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


def heading(cell: str) -> str:
    return " ".join(cell.replace("_", " ").replace("-", " ").casefold().split())


def find_table(text: str, path: Path, wanted: Collection[str]) -> Table | None:
    """The rows below the first row that has one of the wanted headings, under whichever separator gives one."""
    lines = io.StringIO(text, newline=None).readlines()
    for start, line in enumerate(lines[:_TITLE_ROWS]):
        for separator in sorted(_SEPARATORS, key=lambda separator: -line.count(separator)):
            columns = [
                heading(cell)
                for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            ]
            if any(column in wanted for column in columns):
                crowded = len(columns) == 1 and start > 0 and lines[start - 1].strip() not in _NO_VALUES
                rows = split_rows(lines[start + 1 :], separator, path, start + 1)
                return Table(separator, columns, rows, start + 1, crowded)
    return None


def split_rows(lines: list[str], separator: str, path: Path, skipped: int = 0) -> list[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [(skipped + reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}") from None
