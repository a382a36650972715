"""The list of licensees. Each name becomes the message of its copy."""

import io
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited
from srdw_fast.protection.messages import encoded
from srdw_fast.release import tables

MAX_LICENSEES = 1_000_000
# In order of preference.
_NOUNS = ("licensee", "name", "customer", "company", "client", "organisation", "organization")
_HEADINGS = [heading for noun in _NOUNS for heading in (noun, f"{noun}s", f"{noun} name")]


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
    text = tables.decoded(read_limited(path, tables.MAX_BYTES, "a list of licensees"), path)
    lines = io.StringIO(text, newline=None).readlines()
    wanted = (tables.heading(column),) if column else _HEADINGS
    if path.suffix.lower() not in (".csv", ".tsv") and not column and not any("\t" in line.strip() for line in lines):
        named = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        return named[1:] if named and tables.heading(named[0][1]) in wanted else named
    if table := tables.find_table(text, path, wanted):
        if table.crowded:
            raise InputError(
                f"{path}, line {table.line}, may be a heading under a title, or a name: remove the title, "
                "or give a .txt file with one whole name on each line"
            )
        return _column(table, next(name for name in wanted if name in table.columns), path, bool(column))
    if column:
        raise InputError(f"{path} has no column {column!r}")
    # Without a heading, only a single column is unambiguous.
    separator = next(
        (mark for mark in "\t;" if mark in text and all(mark in line for line in lines if line.strip())), ","
    )
    rows = tables.split_rows(lines, separator, path)
    for line, cells in rows:
        if any(cell.strip() for cell in cells[1:]):
            raise InputError(
                f"{path}, line {line}, has several columns, but none is headed 'licensee' or 'name': "
                "name the column to use, or give a .txt file with one whole name on each line"
            )
    return [(line, cells[0]) for line, cells in rows]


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
