"""Maps a safetensors file into memory, without torch, so that a model larger than memory can be read and edited."""

import hashlib
import json
import math
import mmap
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from srdw_fast.checkpoints.formats import Groups, WeightFile, stated_hashes
from srdw_fast.errors import InputError
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.entry import HOST, Entry
from srdw_fast.staging import copy_to_disk

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 64

_DTYPES = {
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F4": ("float4_e2m1fn_x2", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


class SafetensorsFile(WeightFile):
    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        with collector.paused():
            self._map, self._start, self._header = _mapped(path, writable)
            self._data = np.frombuffer(self._map, np.uint8)[self._start :]
            self._metadata: dict[str, str] = self._header.get("__metadata__") or {}
            tensors = {name: fields for name, fields in self._header.items() if name != "__metadata__"}
            self.groups = {"": {entry.name: entry for entry in _entries(path, tensors, self._data)}}
        # The hashes must be recognised before the tensors change.
        self._places = {name: self._find(self._metadata[name]) for name in self._hashes} if writable else {}

    @property
    def header_bytes(self) -> int:
        return self._start

    @property
    def states_hashes(self) -> bool:
        """Whether its header holds hashes of its tensors, which `save` renews."""
        return bool(self._hashes)

    def text(self) -> bytes:
        return "\n".join(f'"{name}": "{value}"' for name, value in self._metadata.items()).encode()

    def settings(self) -> dict[str, bytes]:
        tensors, found = self.groups[""], {}
        for name, value in self._metadata.items():
            alias = value in tensors and name not in tensors  # of a tied tensor, which is stored once
            is_hash = stated_hashes.HASH.fullmatch(value) and (
                name in stated_hashes.KNOWN_NAMES or name in self._hashes
            )
            if not (name == "format" or alias or is_hash):
                found[name if name.isprintable() else ascii(name)] = hashlib.sha256(value.encode()).digest()
        return found

    def save(self, path: Path) -> None:
        digests = {recipe: recipe.digest(self._data) for recipe in {self._hashes[name] for name in self._places}}
        for name, places in self._places.items():
            value = stated_hashes.restated(self._metadata[name], digests[self._hashes[name]]).encode()
            for at in places:
                self._map[at : at + len(value)] = value
        if not (path.exists() and path.samefile(self.path)):
            copy_to_disk(self.path, path)

    def rewrite(self, groups: Groups, path: Path) -> None:
        codes = {dtype: code for code, (dtype, _) in _DTYPES.items()}
        entries = sorted((self.groups[""] | dict(groups.get("", {}))).items(), key=lambda e: (-e[1].itemsize, e[0]))
        header, end = dict[str, Any]({"__metadata__": self._metadata} if self._metadata else {}), 0
        for name, entry in entries:
            if entry.dtype not in codes:
                raise InputError(f"safetensors cannot hold tensor {name!r}, which is {entry.dtype}")
            shape = [*entry.shape[:-1], 2 * entry.shape[-1]] if codes[entry.dtype] == "F4" else entry.shape
            header[name] = {"dtype": codes[entry.dtype], "shape": shape, "data_offsets": [end, end + entry.nbytes]}
            end += entry.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.writelines([len(text).to_bytes(8, "little"), text, *(entry.memory for _, entry in entries)])

    @cached_property
    def _hashes(self) -> dict[str, stated_hashes.Recipe]:
        return stated_hashes.true_hashes(self._header, self._start, self._data)

    def _find(self, value: str) -> list[int]:
        """Where the header has this value."""
        return [found.start(1) for found in re.finditer(rb':\s*"(%s)"' % value.encode(), self._map[: self._start])]


def _mapped(path: Path, writable: bool) -> tuple[mmap.mmap, int, dict[str, Any]]:
    """The file, where its tensors start, and its header."""
    with path.open("r+b" if writable else "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
    start = 8 + int.from_bytes(mapped[:8], "little")
    if start - 8 > MAX_HEADER_BYTES:
        raise InputError(f"{path} claims a header of {start - 8:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    if start > len(mapped):
        raise InputError(f"{path} is cut off inside its header: download or copy it again")
    try:
        with safe_open(path, "numpy"):  # checks that shapes, dtypes and offsets agree, and tile the file exactly
            header = json.loads(mapped[8:start], object_pairs_hook=_unique)
    except (SafetensorError, ValueError, RecursionError) as error:
        if "not fully covered" in str(error):
            raise InputError(
                f"{path} is cut off, or has bytes past its last tensor: download or copy it again"
            ) from None
        raise InputError(f"{path} is not a valid safetensors file: {str(error)[:200]}") from None
    return mapped, start, header


def _entries(path: Path, header: dict[str, Any], data: np.ndarray) -> list[Entry]:
    base, entries = data.ctypes.data, []
    for name, fields in header.items():
        if not isinstance(fields, dict) or fields["dtype"] not in _DTYPES or len(fields["shape"]) > MAX_DIMENSIONS:
            raise InputError(f"{path}: tensor {name!r} has an unsupported dtype, or over {MAX_DIMENSIONS} dimensions")
        (dtype, itemsize), shape, (begin, end) = _DTYPES[fields["dtype"]], fields["shape"], fields["data_offsets"]
        if fields["dtype"] == "F4":  # torch counts pairs
            shape = [*shape[:-1], shape[-1] // 2]
        count = math.prod(shape)
        entries.append(Entry([name], dtype, tuple(shape), count, itemsize, HOST, base + begin, data[begin:end]))
        if count * itemsize != end - begin:
            raise InputError(f"{path}: tensor {name!r} does not fill whole bytes")
    return entries


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Loaders could disagree on which of two tensors of one name counts."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("its header has a name twice")
    return fields
