"""A payload's packet: its length, and then a version and the payload, encrypted."""

import struct
from collections.abc import Iterator

from srdw_fast.errors import InputError
from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key

VERSION = 1
MAX_PAYLOAD_BYTES = 4096
_HEADER = struct.Struct("<H")  # the payload's length
OVERHEAD = _HEADER.size + ENCRYPTION_OVERHEAD + 1  # and the version


def to_bytes(key: Key, payload: bytes) -> bytes:
    return _HEADER.pack(len(payload)) + key.encrypt("payload", bytes([VERSION]) + payload)


def from_blocks(key: Key, blocks: Iterator[bytes | None]) -> bytes | None:
    """The payload, or None unless it passes authentication. Only as many blocks are taken as the packet fills."""
    packet, length = b"", 0
    while len(packet) < length + OVERHEAD:
        if (block := next(blocks, None)) is None:
            return None
        packet += block
        if (length := _HEADER.unpack_from(packet)[0]) > MAX_PAYLOAD_BYTES:
            return None
    plain = key.decrypt("payload", packet[_HEADER.size : length + OVERHEAD])
    if plain and plain[0] != VERSION:
        raise InputError(f"this model's payload is of format version {plain[0]}: upgrade srdw_fast to read it")
    return plain and plain[1:]
