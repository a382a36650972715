"""The list of licensees. Each name becomes the message of its copy."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice, zip_longest
from pathlib import Path

from srdw_fast import tables
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited
from srdw_fast.protection.messages import encoded

MAX_LICENSEES = 1_000_000
MAX_BYTES = 1 << 28
# In order of preference.
_NOUNS = ("licensee", "name", "customer", "company", "client", "organisation", "organization")
_HEADINGS = [heading for noun in _NOUNS for heading in (noun, f"{noun}s", f"{noun} name")]
# Under these, a word such as "customer" is a value.
_CATEGORIES = {"type", "kind", "role", "category", "status", "group", "segment", "relationship", "tier", "class"}


def licensees_from(source: PathLike | Iterable[str], column: str | None = None) -> list[str]:
    """The distinct names of a file or an iterable, in order, trimmed and in Unicode's composed form."""
    if isinstance(source, str | os.PathLike):
        placed = [(f"{source}, line {line}", name) for line, name in _read(Path(source), column)]
    else:
        placed = [(f"licensee {number}", name) for number, name in enumerate(source, 1)]
    names: dict[str, None] = {}
    for place, name in placed:
        try:
            names[clean(name)] = None
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if not 0 < len(names) <= MAX_LICENSEES:
        raise InputError(f"the list has {len(names):,} licensees; it must have from 1 to {MAX_LICENSEES:,}")
    return list(names)


def clean(name: str) -> str:
    encoded(name)
    name = unicodedata.normalize("NFC", name.strip())
    if not name:
        raise InputError("the name is empty")
    if any(unicodedata.category(char) in ("Cc", "Zl", "Zp") for char in name):
        raise InputError(f"the name {name[:60]!r} has a tab, a line break or another control character")
    encoded(name)
    return name


def _read(path: Path, column: str | None) -> list[tuple[int, str]]:
    text = tables.decoded(read_limited(path, MAX_BYTES, "a list of licensees"), path)
    lines = list(tables.lines_of(text))
    wanted = (tables.heading(column),) if column else _HEADINGS
    if path.suffix.lower() not in (".csv", ".tsv") and not column and not any("\t" in line.strip() for line in lines):
        named = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        headed = [number for number, line in named[:2] if tables.heading(line) in wanted]
        if len(headed) == 2 and len({tables.heading(line) for _, line in named[:2]}) == 2:
            raise _unclear(path, headed[1])
        return named[1:] if named and named[0][0] in headed else named
    if found := _heading(lines, wanted, path):
        name = next(name for name in wanted if name in found.columns)
        if not column:
            _refuse_title(found, name, lines, path)
        return _column(tables.Table.under(found, lines, path), name, path, bool(column))
    if column:
        raise InputError(f"{path} has no column {column!r}")
    # Without a heading, only a single column is unambiguous.
    separator = next(
        (mark for mark in "\t;" if mark in text and all(mark in line for line in lines if line.strip())), ","
    )
    rows = list(tables.split_rows(lines, separator, path))
    for line, cells in rows:
        if any(cell.strip() for cell in cells[1:]):
            raise InputError(
                f"{path}, line {line}, has several columns, but none is headed 'licensee' or 'name': "
                "name the column to use, or give a .txt file with one whole name on each line"
            )
    return [(line, cells[0]) for line, cells in rows]


def _heading(lines: list[str], wanted: Collection[str], path: Path) -> tables.Heading | None:
    """A title, the heading and a record may each hold a word such as "customer". Where nothing tells, this refuses."""
    candidates = list(tables.headings(lines, lambda cells: any(cell in wanted for cell in cells)))
    if not candidates:
        return None
    found, doubt = candidates[0], None
    for later in candidates[1:]:
        if later.columns == found.columns:
            continue
        if _width(later.columns) > _width(found.columns):
            found, doubt = later, None
        elif not _is_record(later, found, candidates, wanted):
            below = _rows_under(later, lines, path)
            if any(_heads_numbers(cell, at, below) for at, cell in enumerate(later.columns)):
                found, doubt = later, None
            else:
                doubt = doubt or later
    above = lines[found.line - 2].strip() if found.line > 1 else ""
    if len(found.columns) == 1 and above and not re.fullmatch("sep=.?", above):  # which is a hint for Excel
        doubt = found
    if doubt:
        raise _unclear(path, doubt.line)
    return found


def _is_record(
    row: tables.Heading, found: tables.Heading, candidates: list[tables.Heading], wanted: Collection[str]
) -> bool:
    """Whether its heading-like words stand only in columns that sort licensees into kinds."""

    def sorts(at: int, title: str) -> bool:
        alike = [other for other in candidates if other.line > found.line and other.columns[at : at + 1] != [title]]
        repeats = sum(any(cell in wanted for cell in other.columns[at : at + 1]) for other in alike) > 1
        return title not in wanted and (repeats or not _CATEGORIES.isdisjoint(title.split()))

    pairs = enumerate(zip_longest(row.columns, found.columns, fillvalue=""))
    return all(sorts(at, title) for at, (cell, title) in pairs if cell in wanted)


def _refuse_title(found: tables.Heading, name: str, lines: list[str], path: Path) -> None:
    """Refuses if the next row looks like the true heading, though it has none of the words that are looked for."""
    if rows := _rows_under(found, lines, path):
        (line, cells), at = rows[0], found.columns.index(name)
        narrow = _width(found.columns) == 1 < _width(cells[: len(found.columns)])
        if narrow or (len(found.columns) > 1 and _heads_numbers("".join(cells[at : at + 1]), at, rows[1:])):
            raise _unclear(path, line)


def _rows_under(found: tables.Heading, lines: list[str], path: Path) -> list[tuple[int, list[str]]]:
    return list(islice(tables.Table.under(found, lines, path).rows, tables.TITLE_ROWS))


def _heads_numbers(cell: str, at: int, rows: list[tuple[int, list[str]]]) -> bool:
    numbers = ["".join(cells[at : at + 1]).strip().isdigit() for _, cells in rows]
    return bool(numbers) and all(numbers) and bool(cell.strip()) and not any(map(str.isdigit, cell))


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _unclear(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}, may be a heading under a title, or a licensee: remove the title, name the column to "
        "use, or give a .txt file with one whole name on each line"
    )


def _column(table: tables.Table, name: str, path: Path, chosen: bool) -> list[tuple[int, str]]:
    if table.columns.count(name) > 1:
        raise InputError(f"{path} has two columns headed {name!r}")
    at, names, seen = table.columns.index(name), [], dict[str, list[str]]()
    others = [place for place, heading in enumerate(table.columns) if heading in _HEADINGS]
    for line, cells in table.records():
        if any(cells[len(table.columns) :]):
            raise InputError(
                f"{path}, line {line}, has more cells than headings: quote a name that has {table.separator!r} in it"
            )
        identity = [cells[place] for place in others]
        if seen.setdefault(cells[at], identity) != identity and not chosen:
            raise InputError(
                f"{path}, line {line}: different licensees have {cells[at]!r} in the column {name!r}, "
                "and would share one copy: name the column to use"
            )
        names.append((line, cells[at]))
    return names
