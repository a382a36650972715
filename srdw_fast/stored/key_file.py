"""The key file, in JSON: the owner's secret, plain or under a passphrase, and its id by which damage shows."""

import base64
import json
import secrets
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from srdw_fast.errors import InputError
from srdw_fast.stored.magic import KEY_FORMAT

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

VERSION, ENCRYPTED_VERSION = 1, 2
MAX_BYTES = 4096
COST = 17  # scrypt's N is 2 to this power, and it takes N KiB of memory
_COSTS = range(10, 21)


def to_bytes(secret: bytes, key_id: bytes, passphrase: str | None = None) -> bytes:
    fields = {"format": KEY_FORMAT, "version": VERSION, "id": key_id.hex(), "secret": secret.hex()}
    if passphrase is not None:
        salt = secrets.token_bytes(16)
        token = base64.urlsafe_b64decode(_cipher(passphrase, salt, COST).encrypt_at_time(secret, 0))
        fields |= {"version": ENCRYPTED_VERSION, "secret": token.hex(), "salt": salt.hex(), "cost": COST}
    return f"{json.dumps(fields, indent=2)}\n".encode()


def secret_in(data: bytes, source: str, id_of: Callable[[bytes], bytes], passphrase: Callable[[], str]) -> bytes:
    """`source` names the file in errors, `id_of` gives a secret's id, and `passphrase` is called only if need be."""
    try:
        fields = json.loads(data)
        known, version = fields["format"] == KEY_FORMAT, fields["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        known = False
    if not known or type(version) is not int:
        raise not_a_key(source)
    if version not in (VERSION, ENCRYPTED_VERSION):
        raise InputError(f"{source} is a key of format version {version}: upgrade srdw_fast to read it")
    secret = _hex(fields, "secret") if version == VERSION else _decrypted(fields, source, passphrase)
    if len(secret) != 32 or id_of(secret) != _hex(fields, "id"):
        raise InputError(f"{source} is a damaged key file: its secret does not match its id")
    return secret


def not_a_key(source: str) -> InputError:
    return InputError(f"{source} is not a key file, or is damaged")


def _decrypted(fields: dict[str, Any], source: str, passphrase: Callable[[], str]) -> bytes:
    from cryptography.fernet import InvalidToken

    token, salt, cost = _hex(fields, "secret"), _hex(fields, "salt"), fields.get("cost")
    if not (token and salt and type(cost) is int and cost in _COSTS):
        raise not_a_key(source)
    with suppress(InvalidToken):
        return _cipher(passphrase(), salt, cost).decrypt(base64.urlsafe_b64encode(token))
    raise InputError(f"the passphrase of {source} is wrong, or the file is damaged")


def _cipher(passphrase: str, salt: bytes, cost: int) -> "Fernet":
    from cryptography.fernet import Fernet
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    if not isinstance(passphrase, str) or not passphrase:
        raise InputError("a passphrase must be text, and not empty")
    text = unicodedata.normalize("NFC", passphrase).encode(errors="surrogatepass")
    return Fernet(base64.urlsafe_b64encode(Scrypt(salt, 32, 1 << cost, 8, 1).derive(text)))


def _hex(fields: dict[str, Any], name: str) -> bytes:
    with suppress(ValueError, TypeError, KeyError):
        return bytes.fromhex(fields[name])
    return b""
