"""Files that appear whole or not at all, and replace nothing unasked."""

import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from srdw_fast.errors import InputError

PathLike = str | os.PathLike[str]

# By these, the owner's own files are recognised before they can be overwritten or shipped.
KEY_FORMAT, RECEIPT_MAGIC = "srdw-fast key", b"SRDWRCPT"
_LEDGER_HEADING = re.compile(rb"licensee\W+copy\W+model\W+digest", re.IGNORECASE)
SECRET_KEY, PUBLIC_KEY = "a secret key", "a public key"


def check_new(path: PathLike, overwrite: bool = False, is_receipt: bool = False) -> None:
    """Refuses a path that `new_file` would refuse. Call it before long work."""
    path = Path(path)
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} already exists: choose another name")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device, and those are never replaced")
    if path.exists() and (found := owners_file(path)) and not (is_receipt and found == "a receipt"):
        raise InputError(f"cannot write {path}: it is {found}, which is never replaced")


def owners_file(path: Path) -> str | None:
    """Says what a file is, if it is one of those that the owner must keep."""
    start = head(path)
    if start.startswith(RECEIPT_MAGIC):
        return "a receipt"
    if f'"{KEY_FORMAT}"'.encode() in start:
        return SECRET_KEY
    if start.startswith(b"-----BEGIN PUBLIC KEY"):
        return PUBLIC_KEY
    return "a ledger" if _LEDGER_HEADING.search(start) else None


def head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


@contextmanager
def new_file(
    path: PathLike, overwrite: bool = False, private: bool = False, is_receipt: bool = False
) -> Iterator[Path]:
    """Gives an empty temporary file beside `path`, which takes that name if the block succeeds.

    A link at `path` is replaced, never written through. A private file is readable by its owner alone.
    """
    path = Path(path)
    check_new(path, overwrite, is_receipt)
    temporary = path.with_name(f".{secrets.token_hex(6)}.partial{path.suffix[:20]}")
    os.close(os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600 if private else 0o666))
    try:
        yield temporary
        sync(temporary)
        check_new(path, overwrite, is_receipt)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_new(
    path: PathLike, data: bytes, overwrite: bool = False, private: bool = False, is_receipt: bool = False
) -> None:
    with new_file(path, overwrite, private, is_receipt) as temporary:
        temporary.write_bytes(data)


def sync(path: Path) -> None:
    """Waits until a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_limited(path: PathLike, limit: int, what: str) -> bytes:
    """Reads a file or pipe, and refuses one above the limit without reading it all."""
    with Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else limit
        data = file.read(size + 1) if size <= limit else b""
    if max(size, len(data)) > limit:
        raise InputError(f"{path} is not {what}: it is larger than {limit:,} bytes")
    return data
