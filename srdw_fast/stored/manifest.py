"""The signed manifest: a header, a packed map of hashes, and the Ed25519 signature of both."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.stored import packing
from srdw_fast.stored.directory import Listing
from srdw_fast.stored.magic import SIGNATURE_MAGIC
from srdw_fast.stored.schema import Fields, fits, insist

VERSION = 1
BLOCK_BYTES = 65536
_HEAD = struct.Struct("<8sB32s")  # magic, version, the signer's public key
_SIGNATURE_BYTES = 64
DIGEST = np.dtype("V32")
_FIELDS = Fields(
    {"parts": {str: (list, bytes)}, "rest": (list, bytes), "files": {str: bytes}},
    {"containers": {str: bytes}, "settings": {str: bytes}},
)


def to_bytes(key: Key, fields: dict[str, Any]) -> bytes:
    signer = key.signing_key
    body = _HEAD.pack(SIGNATURE_MAGIC, VERSION, signer.public_key().public_bytes_raw()) + packing.pack(fields)
    return body + signer.sign(body)


def from_bytes(data: bytes, path: Path, public: Ed25519PublicKey) -> Any:
    """The manifest's fields, or None if another key signed it. Nothing is parsed before the signature is checked."""
    if not data.startswith(SIGNATURE_MAGIC) or len(data) < _HEAD.size + _SIGNATURE_BYTES:
        raise InputError(f"{path} is not a manifest, or is cut off")
    _, version, signer = _HEAD.unpack_from(data)
    if signer != public.public_bytes_raw():
        return None
    try:
        public.verify(data[-_SIGNATURE_BYTES:], data[:-_SIGNATURE_BYTES])
    except InvalidSignature:
        raise InputError(f"{path} is damaged or forged: its signature is not valid") from None
    if version != VERSION:
        raise InputError(f"{path} is a manifest of format version {version}: upgrade srdw_fast to read it")
    fields = packing.unpack(packed_fields(data))
    insist(fits(fields, _FIELDS), str(path))
    return fields


def packed_fields(signature: bytes) -> bytes:
    return signature[_HEAD.size : -_SIGNATURE_BYTES]


def hashes_of(listings: Sequence[Listing], digests: bytes) -> list[np.ndarray]:
    """The hashes of each listed tensor's blocks."""
    blocks = [listing.layout.blocks for listing in listings]
    insist(sum(blocks) * DIGEST.itemsize == len(digests), "the manifest's list of hashes")
    return np.split(np.frombuffer(digests, DIGEST), np.cumsum(blocks, dtype=np.int64))
