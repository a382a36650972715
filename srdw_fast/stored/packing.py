"""How stored structures become bytes: MessagePack with integer arrays, then zlib."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgpack
import numpy as np

from srdw_fast.errors import InputError

MAX_BYTES = 1 << 28
_ARRAY = 1
# An empty map compresses to almost nothing and takes 64 bytes of memory, so values are limited as well as bytes.
_FREE_VALUES, _VALUES_PER_BYTE = 1 << 20, 64
_earlier: ContextVar[dict[bytes, bytes] | None] = ContextVar("earlier", default=None)


def plain(value: Any) -> bytes:
    data = msgpack.packb(value, default=_from_array)
    if len(data) > MAX_BYTES:
        raise InputError(f"a record or receipt may hold {MAX_BYTES:,} bytes, and this one needs {len(data):,}")
    return data


def pack(value: Any) -> bytes:
    data, earlier = plain(value), _earlier.get()
    return (earlier and earlier.get(data)) or zlib.compress(data, 6)


@contextmanager
def reusing(packed: Iterable[bytes]) -> Iterator[None]:
    """In the block, a value that one of these holds is packed to the same bytes, whichever build of zlib made them."""
    token = _earlier.set({inflate(data, MAX_BYTES): data for data in packed})
    try:
        yield
    finally:
        _earlier.reset(token)


def unpack(data: bytes, compressed: bool = True) -> Any:
    room = _FREE_VALUES + (_VALUES_PER_BYTE if compressed else 1) * len(data)

    def counted(container: Any) -> Any:
        nonlocal room
        if (room := room - 1 - len(container)) < 0:
            raise ValueError("it holds far more values than its size allows")
        return container

    try:
        return msgpack.unpackb(
            inflate(data, MAX_BYTES) if compressed else data,
            ext_hook=_to_array,
            list_hook=counted,
            object_hook=counted,
            max_array_len=room,
            max_map_len=room,
            strict_map_key=False,
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"stored data is malformed: {str(error) or 'it is not MessagePack'}") from None


def inflate(data: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        result = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise InputError(f"compressed data is damaged: {error}") from None
    if len(result) > limit or not inflater.eof:
        raise InputError(f"compressed data is cut off, or inflates past {limit:,} bytes")
    return result


def _from_array(array: np.ndarray) -> msgpack.ExtType:
    """Stores the fewest bytes that hold every value, all first bytes first: they compress far better so."""
    values = np.ascontiguousarray(array, np.uint64)
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 8))
    return msgpack.ExtType(_ARRAY, bytes([width]) + values.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())


def _to_array(code: int, data: bytes) -> np.ndarray:
    if code != _ARRAY or not data or not 1 <= data[0] <= 8:
        raise ValueError("unknown kind of array")
    planes = np.frombuffer(data, np.uint8, offset=1).reshape(data[0], -1)
    values = np.zeros((planes.shape[1], 8), np.uint8)
    values[:, : len(planes)] = planes.T
    return values.view(np.uint64).reshape(-1)
