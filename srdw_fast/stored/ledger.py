"""The ledger's rows, in a CSV file that a spreadsheet may have saved since."""

import csv
import io
import os
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from srdw_fast import owners, tables
from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.ops import collector
from srdw_fast.stored.magic import LEDGER_FORMAT

MAX_BYTES = 1 << 32  # a million rows of the longest names take 2.4 GB
_NOT_TEXT = re.compile(r"true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d\s,./-]+", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One issued copy, as the ledger records it."""

    licensee: str  # the name, which is also the copy's message
    copy: str  # the copy's path, relative to the ledger's folder
    model: str  # a keyed digest of the original weights
    digest: str  # the SHA-256 of the copy's signature
    key: str  # the id of the key that marked it
    issued: str  # when it was made, in UTC
    format: str = LEDGER_FORMAT  # the layout's version; last, so that a row cut short shows it


COLUMNS = [field.name for field in fields(Row)]


def key_label(key: Key) -> str:
    return f"key:{key.id.hex()}"


def line_of(cells: Sequence[str], separator: str) -> bytes:
    line = io.StringIO()  # every cell is quoted, so no spreadsheet splits one, whatever separator it expects
    csv.writer(line, delimiter=separator, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue().encode()


def cells_of(row: Row, columns: Sequence[str]) -> list[str]:
    cells = asdict(row) | {"licensee": _guarded(row.licensee)}
    return [cells.get(column, "") for column in columns]


def check_room(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is full, at {MAX_BYTES:,} bytes: issue further copies into a new folder")


class Lines:
    """A ledger's lines, one at a time, without a last one that has no line end and is not a whole row either."""

    def __init__(self, file: BinaryIO, path: Path, start: int = 0) -> None:
        self._size, self._path = os.fstat(file.fileno()).st_size, path
        self._text = io.TextIOWrapper(file, "latin-1", newline="")  # splits at any line end, and keeps the bytes
        self.end, self.unended = start, False

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(owners.START_BYTES).encode("latin-1"):
            if max(self._size, self.end + len(line)) > MAX_BYTES:
                raise InputError(f"{self._path} is not a ledger: it is larger than {MAX_BYTES:,} bytes")
            if len(line) == owners.START_BYTES:
                raise InputError(f"{self._path} is not a ledger: it has a line of {len(line):,} bytes or more")
            unended = not line.endswith((b"\n", b"\r"))
            if unended and self.end and _cut_short(line):
                return
            self.end, self.unended = self.end + len(line), unended
            yield tables.decoded(line, self._path)


def _cut_short(line: bytes) -> bool:
    whole = LEDGER_FORMAT.encode() in line and line.count(b'"') % 2 == 0
    return line.startswith(b'"') and not whole and not line.lower().startswith(b'"licensee"')


@collector.paused()
def parse(lines: Iterator[str], path: Path, key: Key) -> tuple[tables.Table, list[Row]]:
    first = list(islice(lines, tables.TITLE_ROWS))
    known = owners.recognise("".join(first).encode()) == owners.LEDGER
    table = tables.find_table(chain(first, lines), path, COLUMNS) if known else None
    if table is None:
        raise InputError(f"{path} is not a ledger: it needs the columns {', '.join(COLUMNS)}")
    places, label, rows = [table.columns.index(column) for column in COLUMNS], key_label(key), []
    for line, cells in table.rows:
        if len(cells) <= max(places):
            raise InputError(f"{path}, line {line}, has too few cells")
        name, copy, model, digest, used, issued, form = [cells[place].strip() for place in places]
        name = unicodedata.normalize("NFC", name.removeprefix("'"))  # as it was issued
        row = Row(name, copy, sys.intern(model), digest, sys.intern(used), issued, sys.intern(form))
        if row.format.lower() == "format":
            continue
        if row.format.lower() != LEDGER_FORMAT:
            raise InputError(
                f"{path}, line {line}, has the format {row.format[:40]!r}; this release reads {LEDGER_FORMAT!r}"
            )
        if row.key.lower() != label:
            raise InputError(f"{path}, line {line}, was issued with {row.key[:40]}, not with this {label}")
        rows.append(row)
    return table, rows


def _guarded(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or turning it into a number or a date."""
    return name if name[0].isalpha() and not _NOT_TEXT.fullmatch(name) else f"'{name}"
