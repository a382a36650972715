"""Files that appear whole or not at all, and replace nothing unasked."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from srdw_fast.errors import InputError
from srdw_fast.owners import PUBLIC_KEY as PUBLIC_KEY
from srdw_fast.owners import RECEIPT
from srdw_fast.owners import SECRET_KEY as SECRET_KEY
from srdw_fast.owners import owners_file as owners_file

PathLike = str | os.PathLike[str]


def check_new(path: PathLike, overwrite: bool = False, is_receipt: bool = False) -> None:
    """Refuses a path that `new_file` would refuse. Call it before long work."""
    path = Path(path)
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} already exists: choose another name")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device, and those are never replaced")
    if path.exists() and (found := owners_file(path)) and not (is_receipt and found == RECEIPT):
        raise InputError(f"cannot write {path}: it is {found}, which is never replaced")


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
        publish(temporary, path, overwrite)
    finally:
        temporary.unlink(missing_ok=True)


def publish(staged: Path, path: Path, overwrite: bool) -> None:
    """Gives a synced file or folder its name, in one step. A link at `path` is replaced, never written through.

    Without `overwrite`, no file is replaced, however late it appeared. A folder replaces only an empty folder, and
    nothing replaces one of the owner's files, but for a receipt another.
    """
    try:
        if staged.is_dir():
            staged.replace(path)
        elif overwrite:
            if path.is_file():
                check_new(path, True, is_receipt=owners_file(staged) == RECEIPT)
            staged.replace(path)
        else:
            _rename_to_new(staged, path)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR):
            raise InputError(f"{path} already exists: choose another name") from None
        raise
    sync(path.parent)


def _rename_to_new(staged: Path, path: Path) -> None:
    try:
        os.link(staged, path)
    except FileExistsError:
        raise
    except OSError:  # This file system has no hard links, so an empty file claims the name for an instant.
        path.touch(0o600, exist_ok=False)
        try:
            staged.replace(path)
        except OSError:
            path.unlink()
            raise
    else:
        staged.unlink()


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
