"""A marked safetensors file, made from the original a few megabytes at a time, and any file's bytes as a stream."""

import hashlib
import io
import math
import operator
import os
import re
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.marks.pieces import LOT_BYTES, Piece
from srdw_fast.ops.hashing import hash_tiles
from srdw_fast.ops.tensors import pages
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span
from srdw_fast.stored.manifest import BLOCK_BYTES

_NEWLINE = re.compile(b"\n")


class Stream(io.RawIOBase):
    """A readable, seekable file. A read gives as many bytes as it asks for, unless the file ends first.

    As with a buffered file, threads take turns.
    """

    def __init__(self, size: int, bytes_from: Callable[[int], memoryview]) -> None:
        """`bytes_from` gives one or more bytes from an offset inside the file."""
        super().__init__()
        self._size, self._bytes_from, self._offset, self._held = size, bytes_from, 0, memoryview(b"")
        self._has_ended, self._lock = not size, threading.Lock()

    @property
    def size(self) -> int:
        """The file's length in bytes."""
        return self._size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check_open()
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        with self._lock:
            offset = operator.index(offset) + (0, self._offset, self._size)[whence]
            if offset < 0:
                raise ValueError(f"cannot seek to {offset}, which is before the start")
            self._held = self._held[offset - self._offset :] if offset >= self._offset else memoryview(b"")
            self._offset = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        with self._lock:
            return b"".join(self._take(size))

    def readline(self, size: int | None = -1) -> bytes:
        """Some web frameworks send a file by iterating over it, and the inherited method reads byte by byte."""
        with self._lock:
            return b"".join(self._take(size, line=True))

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        target, filled = memoryview(buffer).cast("B"), 0
        with self._lock:
            for piece in self._take(len(target)):
                target[filled : filled + len(piece)] = piece
                filled += len(piece)
        return filled

    def close(self) -> None:
        self._held = memoryview(b"")
        super().close()

    def _take(self, size: int | None, line: bool = False) -> Iterator[memoryview]:
        self._check_open()
        count = self._size if size is None or size < 0 else size
        while count and self._offset < self._size:
            held = self._held or self._bytes_from(self._offset)
            if line and (end := _NEWLINE.search(held, 0, count)):
                count = end.end()
            piece, self._held = held[:count], held[count:]
            self._offset, count = self._offset + len(piece), count - len(piece)
            self._has_ended |= self._offset == self._size
            yield piece

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("the stream is closed")


class Watched:
    """A file that must stay as it is, since what was worked out from it would no longer fit."""

    def __init__(self, path: Path) -> None:
        self.path, self._state = path.absolute(), _state(path)
        self.size = self._state[0]

    def check(self) -> None:
        if _state(self.path) != self._state:
            raise InputError(f"{self.path} has changed while copies were being made of it: start again")

    def bytes_from(self, offset: int, count: int = LOT_BYTES) -> memoryview:
        with self.path.open("rb") as file:
            file.seek(offset)
            data = file.read(count)
        self.check()
        return memoryview(data)


def _state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


class Bearer(NamedTuple):
    """A tensor in a file, which the marks change."""

    number: int
    block: int  # elements


@dataclass
class _Slab:
    start: int
    stop: int
    parts: list[tuple[Entry, int, int, int]] = field(default_factory=list)  # a tensor, first element, count, offset


class Slabs:
    """A safetensors file's bytes in runs, which end only where both the seal's blocks and the manifest's do."""

    def __init__(self, file: Watched, header: int, entries: list[Entry], bearers: Mapping[int, Bearer]) -> None:
        """The tensors follow `header` bytes without a gap. `bearers` knows those that change, by address."""
        self.file, self.bearers, self.all = file, bearers, [_Slab(0, header)]
        for entry in sorted((entry for entry in entries if entry.count), key=lambda entry: entry.address):
            bearer = bearers.get(entry.address)
            unit = math.lcm(BLOCK_BYTES // entry.itemsize, bearer.block if bearer else 1)
            step = max(1, LOT_BYTES // (unit * entry.itemsize)) * unit
            for first in range(0, entry.count, step):
                count, last = min(step, entry.count - first), self.all[-1]
                if len(self.all) == 1 or last.stop - last.start + count * entry.itemsize > LOT_BYTES:
                    self.all.append(last := _Slab(last.stop, last.stop))
                last.parts.append((entry, first, count, last.stop - last.start))
                last.stop += count * entry.itemsize
        self.starts = [slab.start for slab in self.all]


class MarkedFile:
    """One copy of such a file. It is digested as far as it has been made in order."""

    def __init__(self, slabs: Slabs, fill: Callable[[list[Piece]], None]) -> None:
        self._slabs, self._fill, self._digested = slabs, fill, 0
        self._sha, self._hashes = hashlib.sha256(), defaultdict[int, list[np.ndarray]](list)
        self._hasher = ThreadPoolExecutor(1)  # it hashes one slab while the next is made
        self._hashing: Future[None] = Future()
        self._hashing.set_result(None)
        self._lock = threading.Lock()  # one thread may ask for the digests while another reads

    def bytes_from(self, offset: int) -> memoryview:
        index = bisect_right(self._slabs.starts, offset) - 1
        with self._lock:
            return self._made(index)[offset - self._slabs.starts[index] :]

    def digests(self) -> tuple[bytes, dict[int, np.ndarray]]:
        """The file's SHA-256, and by each tensor's address its blocks' hashes. Whatever was not read is made for it."""
        with self._lock:
            while self._digested < len(self._slabs.all):
                self._made(self._digested)
        self._hashing.result()
        return self._sha.digest(), {address: np.concatenate(own) for address, own in self._hashes.items()}

    def _made(self, index: int) -> memoryview:
        slab, file, pieces, made = self._slabs.all[index], self._slabs.file, [], []
        file.check()  # a mapped file that has shrunk must not be touched
        data = np.empty(slab.stop - slab.start, np.uint8) if index else np.asarray(file.bytes_from(0, slab.stop))
        for entry, first, count, offset in slab.parts:
            own = data[offset : offset + count * entry.itemsize]
            made.append(Entry.of_array(entry.name, entry.dtype, (count,), entry.itemsize, own))
            if bearer := self._slabs.bearers.get(entry.address):
                pieces.append(Piece(bearer.number, first, made[-1]))
            else:
                own[:] = source = entry.memory[first * entry.itemsize :][: len(own)]
                pages.was_read(source)
        if pieces:
            self._fill(pieces)
        file.check()
        if index == self._digested:
            self._hashing.result()
            self._hashing, self._digested = self._hasher.submit(self._digest, slab, data, made), index + 1
            if self._digested == len(self._slabs.all):
                self._hasher.shutdown()
        return data.data.toreadonly()

    def _digest(self, slab: _Slab, data: np.ndarray, made: list[Entry]) -> None:
        self._sha.update(data.data)
        hashes, start = hash_tiles([Span(entry, tile_bytes=BLOCK_BYTES) for entry in made], None), 0
        for (entry, *_), own in zip(slab.parts, made, strict=True):
            stop = start + -(-own.nbytes // BLOCK_BYTES)
            self._hashes[entry.address].append(hashes[start:stop])
            start = stop
