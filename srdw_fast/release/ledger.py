"""The ledger: an append-only CSV file with a row for each issued copy."""

import codecs
import csv
import fcntl
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import BinaryIO

from srdw_fast.errors import InputError
from srdw_fast.files import read_limited
from srdw_fast.keys import Key
from srdw_fast.release import tables

FORMAT = "srdw-fast ledger 1"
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
    return _parse(_complete(read_limited(path, tables.MAX_BYTES, "a ledger")), path, key)[1]


class Ledger:
    """Several runs may share one: each reads what the others have added whenever it takes the lock."""

    def __init__(self, path: Path, key: Key) -> None:
        self.path, self._key = path, key
        self.rows: dict[str, Row] = {}
        self._separator, self._columns, self._heading, self._read = ",", COLUMNS, b"", 0
        self._file: BinaryIO

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.path.open("a+b", buffering=0) as self._file:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._catch_up()
            yield

    def append(self, row: Row) -> None:
        """Call it while `locked`."""
        cells = asdict(row) | {"licensee": _guarded(row.licensee)}
        self._write(self._line([cells.get(column, "") for column in self._columns]))
        self.rows[row.licensee] = row

    def _catch_up(self) -> None:
        if os.fstat(self._file.fileno()).st_size > tables.MAX_BYTES:
            raise InputError(f"{self.path} is not a ledger: it is larger than {tables.MAX_BYTES:,} bytes")
        self._file.seek(self._read)
        data = self._file.read()
        if not self._read and (codecs.BOM_UTF8 + self._line(COLUMNS)).startswith(data):
            self._file.truncate(0)  # a new ledger, or one whose heading was cut short
            data = codecs.BOM_UTF8 + self._line(COLUMNS)  # the mark tells spreadsheets that this is UTF-8
            self._write(data)
            self._read = 0
        if not data:
            return
        whole = _complete(data)
        table, rows = _parse(self._heading + whole, self.path, self._key)
        self._separator, self._columns = table.separator, table.columns
        self._heading = self._line(table.columns)
        self.rows.update((row.licensee, row) for row in rows)
        self._read += len(whole)
        self._file.truncate(self._read)  # drops a row that a crash cut short; its copy was never published
        if whole and not whole.endswith((b"\n", b"\r")):
            self._write(b"\r\n")

    def _write(self, data: bytes) -> None:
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


def _complete(data: bytes) -> bytes:
    """Without a last line that has no line end and is not a whole row either."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    last = data[end:]
    cut_short = last.startswith(b'"') and not (FORMAT.encode() in last and last.count(b'"') % 2 == 0)
    return data[:end] if cut_short and not last.lower().startswith(b'"licensee"') else data


def _parse(data: bytes, path: Path, key: Key) -> tuple[tables.Table, list[Row]]:
    table = tables.find_table(tables.decoded(data, path), path, ["licensee"])
    if table is None or not set(COLUMNS) <= set(table.columns):
        raise InputError(f"{path} is not a ledger: it needs the columns {', '.join(COLUMNS)}")
    places, label, rows = [table.columns.index(column) for column in COLUMNS], key_label(key), []
    for line, cells in table.rows:
        if len(cells) <= max(places):
            raise InputError(f"{path}, line {line}, has too few cells")
        name, *rest = (cells[place].strip() for place in places)
        row = Row(name.removeprefix("'"), *rest)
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
