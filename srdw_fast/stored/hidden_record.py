"""The record as the weights hide it: encrypted, behind the old depths of the weights that it takes.

The directory says where it lies, and the directory's version is its version too.
"""

import struct
import zlib

import numpy as np

from srdw_fast.errors import RestoreError
from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key
from srdw_fast.stored import packing

_HEADER = struct.Struct("<I")  # the length of the packed depths
OVERHEAD = ENCRYPTION_OVERHEAD + _HEADER.size


def packed_depths(depths: np.ndarray) -> bytes:
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return coder.compress(depths.tobytes()) + coder.flush()


def to_bytes(key: Key, depths: bytes, record: bytes) -> bytes:
    """`depths` come from `packed_depths`."""
    return key.encrypt("record", _HEADER.pack(len(depths)) + depths + record)


def from_bytes(key: Key, data: bytes, most_depths: int) -> tuple[bytes, np.ndarray]:
    """The record and the old depths."""
    plain = key.decrypt("record", data)
    if plain is None or len(plain) < _HEADER.size:
        raise RestoreError("the record hidden in this model is damaged")
    end = _HEADER.size + _HEADER.unpack_from(plain)[0]
    return plain[end:], np.frombuffer(packing.inflate(plain[_HEADER.size : end], most_depths), np.uint8)
