"""The ledger: an append-only CSV file with a row for each issued copy."""

import codecs
import csv
import io
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from srdw_fast import owners, tables
from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.ops import collector
from srdw_fast.staging import exclusive

FORMAT = owners.LEDGER_FORMAT
MAX_BYTES = 1 << 32  # a million rows of the longest names take 2.4 GB
_NOT_TEXT = re.compile(r"true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d\s,./-]+", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One issued copy, as the ledger records it."""

    licensee: str
    copy: str  # relative to the ledger's folder
    model: str  # a keyed digest of the original weights
    digest: str  # of the copy's manifest
    key: str
    issued: str
    format: str = FORMAT  # last, so that a row cut short shows it


COLUMNS = [field.name for field in fields(Row)]


def key_label(key: Key) -> str:
    return f"key:{key.id.hex()}"


def receipt_path(ledger: Path, copy: str) -> Path:
    return ledger.parent / "receipts" / f"{Path(copy).name}.receipt"


def read_ledger(path: Path, key: Key) -> list[Row]:
    """A spreadsheet may have saved the file since: with other separators, headings in capitals, or empty rows."""
    with path.open("rb") as file:
        return _parse(iter(_Lines(file, path)), path, key)[1]


class Ledger:
    """Several runs may share one: each reads what the others have added whenever it takes the lock."""

    def __init__(self, path: Path, key: Key) -> None:
        self.path, self._key = path, key
        self.rows: dict[str, Row] = {}
        self._separator, self._columns, self._heading, self._read = ",", COLUMNS, "", 0
        self._tail = b""
        self._file: BinaryIO
        self._check_held: Callable[[], None]

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive(self.path.resolve()) as self._check_held, self.path.open("a+b", buffering=0) as self._file:
            self._catch_up()
            try:
                yield
            finally:
                self._tail = self._last_bytes()

    def append(self, row: Row) -> None:
        """Call it while `locked`."""
        cells = asdict(row) | {"licensee": _guarded(row.licensee)}
        self._write(self._line([cells.get(column, "") for column in self._columns]))
        self.rows[row.licensee] = row

    def _catch_up(self) -> None:
        size = os.fstat(self._file.fileno()).st_size
        if self._last_bytes() != self._tail:  # a spreadsheet has saved it anew
            self._read, self._heading = 0, ""
        new = codecs.BOM_UTF8 + self._line(COLUMNS)  # the mark tells spreadsheets that this is UTF-8
        if not self._read and new.startswith(os.pread(self._file.fileno(), len(new) + 1, 0)):
            self._write(new[size:])  # a new ledger, or one whose heading was cut short
            self._read = 0
        elif size == self._read:
            return
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(self._read)
            lines = _Lines(file, self.path, self._read)
            table, rows = _parse(chain([self._heading] if self._heading else [], lines), self.path, self._key)
        self._separator, self._columns = table.separator, table.columns
        self._heading = self._line(table.columns).decode()
        self.rows.update((row.licensee, row) for row in rows)
        self._read = lines.end
        self._check_held()
        self._file.truncate(self._read)  # drops a row that a crash cut short; its copy was never published
        if lines.unended:
            self._write(b"\r\n")

    def _last_bytes(self) -> bytes:
        """The end of what has been read, by which it is known to be still in place."""
        count = min(self._read, 1024)
        return os.pread(self._file.fileno(), count, self._read - count)

    def _write(self, data: bytes) -> None:
        if self._read + len(data) > MAX_BYTES:
            raise InputError(f"{self.path} is full, at {MAX_BYTES:,} bytes: issue further copies into a new folder")
        self._check_held()
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
            os.fsync(self._file.fileno())
        except OSError:
            self._file.truncate(self._read)
            raise
        self._read += len(data)

    def _line(self, cells: list[str]) -> bytes:
        line = io.StringIO()  # every cell is quoted, so no spreadsheet splits one, whatever separator it expects
        csv.writer(line, delimiter=self._separator, quoting=csv.QUOTE_ALL).writerow(cells)
        return line.getvalue().encode()


class _Lines:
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
    whole = FORMAT.encode() in line and line.count(b'"') % 2 == 0
    return line.startswith(b'"') and not whole and not line.lower().startswith(b'"licensee"')


@collector.paused()
def _parse(lines: Iterator[str], path: Path, key: Key) -> tuple[tables.Table, list[Row]]:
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
        if row.format.lower() != FORMAT:
            raise InputError(f"{path}, line {line}, has the format {row.format[:40]!r}; this release reads {FORMAT!r}")
        if row.key.lower() != label:
            raise InputError(f"{path}, line {line}, was issued with {row.key[:40]}, not with this {label}")
        rows.append(row)
    return table, rows


def _guarded(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or turning it into a number or a date."""
    return name if name[0].isalpha() and not _NOT_TEXT.fullmatch(name) else f"'{name}"
