"""The signature file: an OpenSSF Model Signing 1.0 bundle, with the manifest among its subject's annotations."""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256

from srdw_fast.errors import InputError
from srdw_fast.keys import Key, pem_of
from srdw_fast.stored import packing
from srdw_fast.stored.magic import BUNDLE_KEY_ID, MANIFEST_MAGIC

# A signature file is a bundle round a manifest or, from version 0.2.0, a bare manifest.
SIGNATURE_STARTS = (b'{"dsseEnvelope":{"signatures":[{"keyid":"%s"' % BUNDLE_KEY_ID.encode(), MANIFEST_MAGIC)
MAX_BYTES = 2 * packing.MAX_BYTES  # the manifest is in base64 twice over
_MAX_BRACKETS = 1 << 20  # ten for each file that a folder may hold; an empty list takes 20 times its bytes in memory
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_ANNOTATION = "srdw-fast"


@dataclass(frozen=True)
class Subject:
    """The files that a bundle signs."""

    name: str
    digests: Mapping[str, bytes]  # each file's SHA-256; a single file has the empty name
    ignored: Sequence[str]
    has_links: bool = False


def to_bytes(key: Key, subject: Subject, manifest: bytes, stated: Mapping[str, str | None]) -> bytes:
    """The same input gives the same bytes. `stated` repeats the manifest's terms for other programs to read."""
    digests = sorted(subject.digests.items())
    root = hashlib.sha256(b"".join(digest for _, digest in digests)).hexdigest()
    ours = {**stated, "manifest": b64encode(manifest).decode()}
    # The specification names a single file by its base name, but model-signing 1.1.1 accepts only ".".
    resources = [{"name": name or ".", "algorithm": "sha256", "digest": digest.hex()} for name, digest in digests]
    method = {"method": "files", "hash_type": "sha256", "allow_symlinks": subject.has_links}
    payload = _compact(
        {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": subject.name, "digest": {"sha256": root}, "annotations": {_ANNOTATION: ours}}],
            "predicateType": "https://model_signing/signature/v1.0",
            "predicate": {"serialization": method | {"ignore_paths": sorted(subject.ignored)}, "resources": resources},
        }
    )
    signer = key.bundle_key
    signature = signer.sign(_framed(payload), ec.ECDSA(SHA256(), deterministic_signing=True))
    return _compact(
        {
            "dsseEnvelope": {  # first, and in this order: our bundles are recognised by how they start
                "signatures": [{"keyid": BUNDLE_KEY_ID, "sig": b64encode(signature).decode()}],
                "payloadType": _PAYLOAD_TYPE,
                "payload": b64encode(payload).decode(),
            },
            "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
            "verificationMaterial": {"publicKey": {"hint": _hint(signer.public_key())}, "tlogEntries": []},
        }
    )


def manifest_in(data: bytes, source: str, publics: Iterable[ec.EllipticCurvePublicKey]) -> tuple[bytes, bool]:
    """The manifest, and whether one of these keys signed the bundle round it."""
    try:
        bundle = _parsed(data)
        envelope, hint = bundle["dsseEnvelope"], bundle["verificationMaterial"].get("publicKey", {}).get("hint")
        payload, signature = b64decode(envelope["payload"]), b64decode(envelope["signatures"][0]["sig"])
        if signer := next((public for public in publics if _hint(public) == hint), None):
            signer.verify(signature, _framed(payload), ec.ECDSA(SHA256()))
        if ours := _parsed(payload)["subject"][0].get("annotations", {}).get(_ANNOTATION):
            return b64decode(ours["manifest"]), signer is not None
    except InvalidSignature:
        raise InputError(f"{source} is damaged or forged: its signature is not valid") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InputError(f"{source} is not a signature, or is damaged or forged") from None
    raise InputError(f"{source} holds no manifest of srdw_fast: check it with model_signing")


def _parsed(text: bytes) -> Any:
    if text.count(b"[") + text.count(b"{") > _MAX_BRACKETS:
        raise ValueError("too many values")
    return json.loads(text)


def _framed(payload: bytes) -> bytes:
    """What DSSE signs."""
    return b"DSSEv1 %d %s %d %s" % (len(_PAYLOAD_TYPE), _PAYLOAD_TYPE.encode(), len(payload), payload)


def _hint(public: ec.EllipticCurvePublicKey) -> str:
    return hashlib.sha256(pem_of(public)).hexdigest()


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
