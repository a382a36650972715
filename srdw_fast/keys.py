"""The owner's secret, from which each purpose derives a key of its own.

key = sf.Key.generate()
key.save("owner.key")
key = sf.Key.load("owner.key")
"""

import hashlib
import hmac
import secrets
from typing import TYPE_CHECKING

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited, write_new
from srdw_fast.owners import PUBLIC_KEY, SECRET_KEY, recognise
from srdw_fast.stored import key_file

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

ENCRYPTION_OVERHEAD = 16


class Key:
    """The owner's 32-byte secret. One serves any number of models and copies."""

    def __init__(self, secret: bytes) -> None:
        if not isinstance(secret, bytes) or len(secret) != 32:
            raise InputError("a key's secret is 32 bytes: use Key.generate() or Key.load(path)")
        self._secret, self._mac = secret, HMAC(secret, SHA256())  # a copy of it is three times as quick as a new one
        self._mac.update(b"srdw-fast 1 ")

    @classmethod
    def generate(cls) -> "Key":
        """A new key from the system's randomness."""
        return cls(secrets.token_bytes(32))

    @classmethod
    def load(cls, path: PathLike) -> "Key":
        """Reads a file that `save` or `srdw-fast keygen` wrote."""
        data = read_limited(path, key_file.MAX_BYTES, "a key file")
        if (found := recognise(data)) == PUBLIC_KEY:
            raise InputError(f"{path} is a public key: this needs the owner's secret key")
        if found != SECRET_KEY:
            raise key_file.not_a_key(str(path))
        return cls(key_file.secret_in(data, str(path), lambda secret: cls(secret).id))

    def save(self, path: PathLike) -> None:
        """Writes a file that only its owner can read. It never replaces an existing file."""
        write_new(path, key_file.to_bytes(self._secret, self.id), private=True)

    @property
    def id(self) -> bytes:
        """Eight bytes that tell keys apart and reveal nothing."""
        return self.derive("id")[:8]

    @property
    def signing_key(self) -> "Ed25519PrivateKey":
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        return Ed25519PrivateKey.from_private_bytes(self.derive("signing"))

    def public_pem(self) -> bytes:
        """The public half of the signing key, safe to publish."""
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        return self.signing_key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)

    def derive(self, purpose: str, context: bytes = b"") -> bytes:
        """32 pseudo-random bytes: HMAC-SHA-256 of the purpose and the context."""
        mac = self._mac.copy()
        mac.update(purpose.encode() + b"\0" + context)
        return mac.finalize()

    def stream(self, purpose: str, length: int, context: bytes = b"") -> bytes:
        return hashlib.shake_256(self.derive(purpose, context)).digest(length)

    def seed(self, purpose: str, context: bytes = b"") -> int:
        return int.from_bytes(self.derive(purpose, context)[:8], "little")

    def encrypt(self, purpose: str, plain: bytes) -> bytes:
        """AES-256-SIV: authenticated, and the same for the same input."""
        return AESSIV(self.stream(purpose, 64)).encrypt(plain, None)

    def decrypt(self, purpose: str, sealed: bytes) -> bytes | None:
        """None unless `sealed` came from `encrypt` with this key and purpose."""
        try:
            return AESSIV(self.stream(purpose, 64)).decrypt(sealed, None)
        except InvalidTag:
            return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and hmac.compare_digest(self._secret, other._secret)

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return Key, (self._secret,)

    def __repr__(self) -> str:
        return f"Key(id={self.id.hex()})"


def checked(key: object) -> Key:
    if not isinstance(key, Key):
        raise InputError(f"key must be a Key, not {type(key).__name__}: use Key.generate() or Key.load(path)")
    return key
