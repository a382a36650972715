"""The key file: the owner's secret, and its id by which damage shows, in JSON."""

import json
from collections.abc import Callable
from contextlib import suppress

from srdw_fast.errors import InputError
from srdw_fast.stored.magic import KEY_FORMAT

VERSION = 1
MAX_BYTES = 4096


def to_bytes(secret: bytes, key_id: bytes) -> bytes:
    fields = {"format": KEY_FORMAT, "version": VERSION, "id": key_id.hex(), "secret": secret.hex()}
    return f"{json.dumps(fields, indent=2)}\n".encode()


def secret_in(data: bytes, source: str, id_of: Callable[[bytes], bytes]) -> bytes:
    """`source` names the file in errors, and `id_of` gives the id that a secret has."""
    try:
        fields = json.loads(data)
        known, version = fields["format"] == KEY_FORMAT, fields["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        known = False
    if not known:
        raise not_a_key(source)
    if version != VERSION:
        raise InputError(f"{source} is a key of format version {version!r}: upgrade srdw_fast to read it")
    with suppress(ValueError, TypeError, KeyError):
        if id_of(secret := bytes.fromhex(fields["secret"])) == bytes.fromhex(fields["id"]):
            return secret
    raise InputError(f"{source} is a damaged key file: its secret does not match its id")


def not_a_key(source: str) -> InputError:
    return InputError(f"{source} is not a key file, or is damaged")
