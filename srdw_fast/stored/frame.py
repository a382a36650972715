"""A frame: one encrypted piece of the seal's directory, behind its masked length. It has the directory's version."""

import struct
from collections import defaultdict
from collections.abc import Iterable

from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key

PROBE_BYTES = 8  # the length of the rest, masked; its high half is zero, which tells a frame from noise
_HEADER = struct.Struct("<QII")  # copy id, length of the directory, offset of this piece
OVERHEAD = PROBE_BYTES + ENCRYPTION_OVERHEAD + _HEADER.size


def to_bytes(key: Key, elements: int, copy_id: int, directory: bytes, piece: range) -> bytes:
    """For a bearer of that many elements."""
    plain = _HEADER.pack(copy_id, len(directory), piece.start) + directory[piece.start : piece.stop]
    sealed = key.encrypt("frame", plain)
    return (len(sealed) ^ _mask(key, elements)).to_bytes(PROBE_BYTES, "little") + sealed


def length_of(key: Key, elements: int, probe: bytes) -> int | None:
    """The whole length of the frame that starts so, or None if no frame in such a bearer does."""
    length = PROBE_BYTES + (int.from_bytes(probe, "little") ^ _mask(key, elements))
    return length if OVERHEAD < length <= elements // 16 else None


def piece_in(key: Key, frame: bytes) -> range | None:
    """Which bytes of its directory a frame holds, if it is authentic."""
    if not (plain := key.decrypt("frame", frame[PROBE_BYTES:])) or len(plain) < _HEADER.size:
        return None
    start = _HEADER.unpack_from(plain)[2]
    return range(start, start + len(plain) - _HEADER.size)


def directories_in(key: Key, frames: Iterable[bytes]) -> list[bytes]:
    """Each directory that can be put together from those that are authentic."""
    copies = defaultdict(list)
    for frame in frames:
        if (plain := key.decrypt("frame", frame[PROBE_BYTES:])) and len(plain) >= _HEADER.size:
            copy_id, length, start = _HEADER.unpack_from(plain)
            copies[copy_id, length].append((start, plain[_HEADER.size :]))
    directories = []
    for (_, length), pieces in copies.items():
        joined = bytearray()
        for start, piece in sorted(pieces):
            if start <= len(joined):
                joined += piece[len(joined) - start :]
        if len(joined) == length:
            directories.append(bytes(joined))
    return directories


def _mask(key: Key, elements: int) -> int:
    return key.seed("frame mask", b"%d" % elements)
