"""The owner's secret, from which each purpose derives a key of its own.

key = sf.Key.generate()
key.save("owner.key")
key = sf.Key.load("owner.key")
"""

import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited, write_new
from srdw_fast.owners import PUBLIC_KEY, SECRET_KEY, recognise
from srdw_fast.stored import key_file

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey, EllipticCurvePublicKey
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

PublicKey: TypeAlias = "EllipticCurvePublicKey | Ed25519PublicKey"
Passphrase = str | Callable[[], str] | None

ENCRYPTION_OVERHEAD = 16
PASSPHRASE_VARIABLE = "SRDW_FAST_PASSPHRASE"
_MOST_SEEDS, _SHORT_CONTEXT = 1 << 15, 64  # so many seeds are remembered, for contexts of up to so many bytes
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_PEM = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")


class Key:
    """The owner's 32-byte secret. One serves any number of models and copies."""

    def __init__(self, secret: bytes) -> None:
        if not isinstance(secret, bytes) or len(secret) != 32:
            raise InputError("a key's secret is 32 bytes: use Key.generate() or Key.load(path)")
        self._secret, self._mac = secret, HMAC(secret, SHA256())  # a copy of it is three times as quick as a new one
        self._mac.update(b"srdw-fast 1 ")
        self._seeds: dict[tuple[str, bytes], int] = {}  # tensors of one size or shape ask for the same ones

    @classmethod
    def generate(cls) -> "Key":
        """A new key from the system's randomness."""
        return cls(secrets.token_bytes(32))

    @classmethod
    def load(cls, path: PathLike, passphrase: Passphrase = None) -> "Key":
        """Reads a file that `save` or `srdw-fast keygen` wrote.

        An encrypted one needs `passphrase`, or a function that gives it; the default is $SRDW_FAST_PASSPHRASE.
        """
        return cls.from_text(read_key_file(path, "a key file"), passphrase, source=str(path))

    @classmethod
    def from_text(cls, text: str | bytes, passphrase: Passphrase = None, *, source: str = "the key's text") -> "Key":
        """Like `load`, for a key file's contents, as a secret manager gives them. `source` names them in errors."""

        def asked() -> str:
            if passphrase is None and not os.environ.get(PASSPHRASE_VARIABLE):
                raise InputError(f"{source} is encrypted: put its passphrase in {PASSPHRASE_VARIABLE}")
            given = os.environ[PASSPHRASE_VARIABLE] if passphrase is None else passphrase
            return given() if callable(given) else given

        data = text.encode(errors="replace") if isinstance(text, str) else text
        if (found := recognise(data)) == PUBLIC_KEY:
            raise InputError(
                f"{source} is a public key: this needs the owner's secret key (a customer's check takes --public-key)"
            )
        if found != SECRET_KEY or len(data) > key_file.MAX_BYTES:
            raise key_file.not_a_key(source)
        return cls(key_file.secret_in(data, source, lambda secret: cls(secret).id, asked))

    def save(self, path: PathLike, passphrase: str | None = None) -> None:
        """Writes a file that only its owner can read, encrypted if there is a passphrase. It never replaces a file."""
        write_new(path, key_file.to_bytes(self._secret, self.id, passphrase), private=True)

    @property
    def id(self) -> bytes:
        """Eight bytes that tell keys apart and reveal nothing."""
        return self.derive("id")[:8]

    @property
    def signing_key(self) -> "Ed25519PrivateKey":
        """The Ed25519 key that signs manifests and commitments."""
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        return Ed25519PrivateKey.from_private_bytes(self.derive("signing"))

    @property
    def bundle_key(self) -> "EllipticCurvePrivateKey":
        """The P-256 key that signs the bundles which OpenSSF's `model_signing` reads."""
        from cryptography.hazmat.primitives.asymmetric.ec import SECP256R1, derive_private_key

        return derive_private_key(int.from_bytes(self.stream("bundle", 48)) % (_P256_ORDER - 1) + 1, SECP256R1())

    def public_pem(self) -> bytes:
        """The public key, safe to publish. It checks every signature that this key has made, in any release."""
        return pem_of(self.bundle_key.public_key()) + pem_of(self.signing_key.public_key())  # others read the first

    def derive(self, purpose: str, context: bytes = b"") -> bytes:
        """32 pseudo-random bytes: HMAC-SHA-256 of the purpose and the context."""
        mac = self._mac.copy()
        mac.update(purpose.encode() + b"\0" + context)
        return mac.finalize()

    def stream(self, purpose: str, length: int, context: bytes = b"") -> bytes:
        """So many pseudo-random bytes for that purpose and context."""
        return hashlib.shake_256(self.derive(purpose, context)).digest(length)

    def seed(self, purpose: str, context: bytes = b"") -> int:
        """A pseudo-random 64-bit number for that purpose and context."""
        if (seed := self._seeds.get((purpose, context))) is None:
            seed = int.from_bytes(self.derive(purpose, context)[:8], "little")
            if len(self._seeds) >= _MOST_SEEDS:
                self._seeds.clear()
            if len(context) <= _SHORT_CONTEXT:
                self._seeds[purpose, context] = seed
        return seed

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


def pem_of(public: PublicKey) -> bytes:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def public_keys(given: PathLike | bytes) -> list[PublicKey]:
    """Those in a file, or in its contents: a P-256 key for bundles, an Ed25519 key for manifests, or both."""
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    if isinstance(given, str) and "-----BEGIN PUBLIC KEY" in given:
        given = given.encode(errors="replace")
    if isinstance(given, bytes):
        data, source = given, "what was given as the public key"
    else:
        data, source = read_key_file(given, "a public key"), str(given)
    found: list[Any] = []
    for block in _PEM.findall(data):
        with suppress(ValueError, UnsupportedAlgorithm):
            found.append(load_pem_public_key(block))
    if usable := [public for public in found if isinstance(public, EllipticCurvePublicKey | Ed25519PublicKey)]:
        return usable
    secret = recognise(data) == SECRET_KEY
    what = "the secret key, which must not be shared" if secret else "not a P-256 or Ed25519 public key"
    raise InputError(f"{source} is {what}: give the .pub file that keygen wrote")


def read_key_file(path: PathLike, what: str) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of {what}, not {type(path).__name__}")
    refuse_secret(str(path))
    return read_limited(path, key_file.MAX_BYTES, what)


def refuse_secret(name: str) -> None:
    """Errors repeat names, so a key that was given in the place of one must be stopped before it causes any."""
    looks_secret = recognise(name.encode(errors="replace")) == SECRET_KEY or re.search(r"[0-9A-Za-z+]{64}", name)
    if looks_secret and not os.path.lexists(name):
        raise InputError(
            "a key's own text seems to stand where its name belongs: give a path, env:VARIABLE or - to a command, "
            "or call Key.from_text"
        )
