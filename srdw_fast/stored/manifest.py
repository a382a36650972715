"""The signed manifest: a header, a map of hashes, and the Ed25519 signature of both. A bundle carries it."""

import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from srdw_fast.errors import InputError
from srdw_fast.keys import Key, PublicKey
from srdw_fast.stored import bundle, packing
from srdw_fast.stored.directory import Listing
from srdw_fast.stored.magic import MANIFEST_MAGIC
from srdw_fast.stored.schema import COUNT, Fields, fits, insist

BARE_VERSION, VERSION = 1, 2  # the second states its terms, and is not compressed, so any zlib gives the same bytes
BLOCK_BYTES = 65536
_HEAD = struct.Struct("<8sB32s")  # magic, version, the signer's public key
_SIGNATURE_BYTES = 64
DIGEST = np.dtype("V32")
_FIELDS = Fields(
    {"parts": {str: (list, bytes)}, "rest": (list, bytes), "files": {str: bytes}},
    {"containers": {str: bytes}, "settings": {str: bytes}, "bytes": {str: (COUNT, bytes)}}
    | dict.fromkeys(("licensee", "product", "date"), str | None),
)


@dataclass(frozen=True)
class Terms:
    """Whose copy a signature is for, of what, and from which day (YYYY-MM-DD, in UTC). A bare manifest has none."""

    licensee: str | None = None
    product: str | None = None
    date: str | None = None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Terms":
        return cls(fields.get("licensee"), fields.get("product"), fields.get("date"))


def to_bytes(key: Key, fields: dict[str, Any], terms: Terms, subject: bundle.Subject) -> bytes:
    manifest = _signed(key, VERSION, packing.plain(fields | asdict(terms)))
    return bundle.to_bytes(key, subject, manifest, asdict(terms))


def to_bare_bytes(key: Key, fields: dict[str, Any]) -> bytes:
    """The signature file that version 0.2.0 wrote."""
    return _signed(key, BARE_VERSION, packing.pack(fields))


def from_bytes(data: bytes, source: str, publics: Sequence[PublicKey]) -> Any:
    """A signature file's fields, or None if none of these keys signed it. They are not parsed before that is known."""
    vouched, wrapped = False, not data.startswith(MANIFEST_MAGIC)
    if wrapped:
        data, vouched = bundle.manifest_in(data, source, (k for k in publics if isinstance(k, EllipticCurvePublicKey)))
    if not data.startswith(MANIFEST_MAGIC) or len(data) < _HEAD.size + _SIGNATURE_BYTES:
        raise InputError(f"{source} is not a signature, or is cut off")
    _, version, signer = _HEAD.unpack_from(data)
    if not vouched:
        public = next((k for k in publics if isinstance(k, Ed25519PublicKey) and k.public_bytes_raw() == signer), None)
        if public is None:
            return None
        if wrapped and any(isinstance(k, EllipticCurvePublicKey) for k in publics):  # its holder signs both or neither
            raise InputError(f"{source} is damaged or forged: the bundle round its manifest is not signed by this key")
        try:
            public.verify(data[-_SIGNATURE_BYTES:], data[:-_SIGNATURE_BYTES])
        except InvalidSignature:
            raise InputError(f"{source} is damaged or forged: its signature is not valid") from None
    if version not in (BARE_VERSION, VERSION):
        raise InputError(f"{source} has a manifest of format version {version}: upgrade srdw_fast to read it")
    fields = packing.unpack(data[_HEAD.size : -_SIGNATURE_BYTES], compressed=version == BARE_VERSION)
    insist(fits(fields, _FIELDS), source)
    return fields


def packed_pieces(signature: bytes) -> list[bytes]:
    """What zlib compressed in a signature file."""
    return [signature[_HEAD.size : -_SIGNATURE_BYTES]] if signature.startswith(MANIFEST_MAGIC) else []


def hashes_of(listings: Sequence[Listing], digests: bytes) -> list[np.ndarray]:
    """The hashes of each listed tensor's blocks."""
    blocks = [listing.layout.blocks for listing in listings]
    insist(sum(blocks) * DIGEST.itemsize == len(digests), "the manifest's list of hashes")
    return np.split(np.frombuffer(digests, DIGEST), np.cumsum(blocks, dtype=np.int64))


def _signed(key: Key, version: int, fields: bytes) -> bytes:
    signer = key.signing_key
    body = _HEAD.pack(MANIFEST_MAGIC, version, signer.public_key().public_bytes_raw()) + fields
    return body + signer.sign(body)
