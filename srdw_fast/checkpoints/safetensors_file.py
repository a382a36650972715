"""Maps a safetensors file into memory, without torch, so that a model larger than memory can be read and edited."""

import json
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from srdw_fast.checkpoints.formats import Groups, WeightFile
from srdw_fast.errors import InputError
from srdw_fast.ops import collector
from srdw_fast.ops.entry import HOST, Entry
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


@collector.paused()
def map_tensors(path: Path, writable: bool) -> list[Entry]:
    """Writes to the entries of a writable file go to the file."""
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
    header.pop("__metadata__", None)
    data, entries = np.frombuffer(mapped, np.uint8)[start:], []
    base = data.ctypes.data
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


class SafetensorsFile(WeightFile):
    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        self.groups = {"": {entry.name: entry for entry in map_tensors(path, writable)}}

    def save(self, path: Path) -> None:
        if path != self.path:
            copy_to_disk(self.path, path)

    def rewrite(self, groups: Groups, path: Path) -> None:
        raise InputError(f"{self.path} cannot be written with other tensors")
