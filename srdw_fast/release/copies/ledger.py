"""Keeps the ledger, an append-only file with a row for each issued copy."""

import codecs
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.staging import exclusive
from srdw_fast.stored.ledger import COLUMNS, Lines, Row, cells_of, check_room, line_of, parse


def receipt_path(ledger: Path, copy: str) -> Path:
    return ledger.parent / "receipts" / f"{Path(copy).name}.receipt"


def read_ledger(path: Path, key: Key) -> list[Row]:
    """A spreadsheet may have saved the file since: with other separators, headings in capitals, or empty rows."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: give the ledger itself, which `issue` calls {path / 'ledger.csv'}")
    with path.open("rb") as file:
        return parse(iter(Lines(file, path)), path, key)[1]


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
        self._write(line_of(cells_of(row, self._columns), self._separator))
        self.rows[row.licensee] = row

    def _catch_up(self) -> None:
        size = os.fstat(self._file.fileno()).st_size
        if self._last_bytes() != self._tail:  # a spreadsheet has saved it anew
            self._read, self._heading = 0, ""
        new = codecs.BOM_UTF8 + line_of(COLUMNS, self._separator)  # the mark tells spreadsheets that this is UTF-8
        if not self._read and new.startswith(os.pread(self._file.fileno(), len(new) + 1, 0)):
            self._write(new[size:])  # a new ledger, or one whose heading was cut short
            self._read = 0
        elif size == self._read:
            return
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(self._read)
            lines = Lines(file, self.path, self._read)
            table, rows = parse(chain([self._heading] if self._heading else [], lines), self.path, self._key)
        self._separator, self._columns = table.separator, table.columns
        self._heading = line_of(table.columns, table.separator).decode()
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
        check_room(self.path, self._read + len(data))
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
