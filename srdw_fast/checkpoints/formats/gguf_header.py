"""Parses a GGUF file's header, in bounded time and memory. Arrays, such as the vocabulary, are stepped over."""

import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any

MAX_HEADER_BYTES, MAX_ITEMS, MAX_STRINGS = 256 << 20, 65_536, 8_000_000
_MAX_DIMENSIONS, _MAX_NAME_BYTES, _MAX_TEXT_BYTES = 4, 65_535, 1 << 20
_STRING, _ARRAY = 8, 9
_NUMBERS = {number: struct.Struct(f"<{code}") for number, code in enumerate("BbHhIif?--Qqd") if code != "-"}
_U32, _U64 = _NUMBERS[4], _NUMBERS[10]
CUT_OFF = "it is cut off: download or copy it again"


@dataclass(frozen=True)
class Described:
    """A tensor."""

    name: str
    shape: tuple[int, ...]  # as torch orders it
    type: int
    start: int  # from the start of the data

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class Header:
    """Raises ValueError for whatever is wrong."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data, self._at, self._strings = data, 4, 0
        self.values: dict[str, Any] = {}  # numbers and texts, and None for arrays
        self.places: dict[str, slice] = {}  # the bytes of each value and its type
        try:
            self._parse()
        except (struct.error, OverflowError):
            raise ValueError(CUT_OFF) from None

    def _parse(self) -> None:
        if (version := self._number(_U32)) not in (2, 3):
            raise NotImplementedError("big-endian GGUF" if version >= 1 << 24 else f"GGUF of version {version}")
        tensors, values = self._number(_U64), self._number(_U64)
        if max(tensors, values) > MAX_ITEMS:
            raise ValueError(f"it claims {tensors:,} tensors and {values:,} settings; the limit is {MAX_ITEMS:,}")
        for _ in range(values):
            name, start = self._name(), self._at
            self.values[name], self.places[name] = self._value(self._number(_U32)), slice(start, self._at)
        self.tensors = [self._tensor() for _ in range(tensors)]
        if len(self.values) < values or len({tensor.name for tensor in self.tensors}) < tensors:
            raise ValueError("its header has a name twice")
        alignment = self.values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise ValueError("its alignment is no power of two")
        self.end, self.data_start = self._at, self._at + -self._at % alignment

    def _tensor(self) -> Described:
        name, dimensions = self._name(), self._number(_U32)
        if dimensions > _MAX_DIMENSIONS:
            raise ValueError(f"tensor {name[:100]!r} has {dimensions} dimensions; the limit is {_MAX_DIMENSIONS}")
        shape = [self._number(_U64) for _ in range(dimensions)]
        if max(shape, default=0) >> 40:
            raise ValueError(f"tensor {name[:100]!r} has a side of {max(shape):,}")
        return Described(name, tuple(shape[::-1]) or (1,), self._number(_U32), self._number(_U64))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            start = self._skip(self._number(_U64))
            return self._data[start : min(self._at, start + _MAX_TEXT_BYTES)].decode(errors="replace")
        if kind != _ARRAY:
            return self._number(self._layout(kind))
        kind, count = self._number(_U32), self._number(_U64)
        if kind != _STRING:
            self._skip(count * self._layout(kind).size)
            return None
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise ValueError(f"its header has more than {MAX_STRINGS:,} strings")
        at, data, length = self._at, self._data, _U64.unpack_from
        for _ in range(count):
            at += 8 + length(data, at)[0]
        self._skip(at - self._at)
        return None

    def _layout(self, kind: int) -> struct.Struct:
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}, or an array of arrays")
        return _NUMBERS[kind]

    def _name(self) -> str:
        start = self._skip(self._number(_U64))
        if self._at - start > _MAX_NAME_BYTES or not (name := self._data[start : self._at].decode()).isprintable():
            raise ValueError("its header has a name that is too long, or not printable")
        return name

    def _number(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self._data, self._skip(layout.size))[0]

    def _skip(self, length: int) -> int:
        start, self._at = self._at, self._at + length
        if self._at > len(self._data):
            raise ValueError(CUT_OFF)
        if self._at > MAX_HEADER_BYTES:
            raise ValueError(f"its header takes more than {MAX_HEADER_BYTES:,} bytes")
        return start
