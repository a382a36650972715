"""A private folder in which large outputs are made before they take their names."""

import errno
import fcntl
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from srdw_fast.files import sync

PREFIX = ".srdw-fast-"
_DIRECT_BYTES = 1 << 20


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A folder inside `parent`, removed afterwards. Those that killed runs left there are removed first."""
    for lock in parent.glob(f"{PREFIX}*/lock"):
        with suppress(OSError), lock.open("r+b") as stale:
            fcntl.flock(stale, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    try:
        with (folder / "new-lock").open("wb") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            (folder / "new-lock").rename(folder / "lock")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def copy_to_disk(source: Path, target: Path) -> None:
    """Copies a file that nobody will read soon. Bypassing the page cache takes a tenth of the processor time."""
    aligned = source.stat().st_size // mmap.PAGESIZE * mmap.PAGESIZE
    if aligned < _DIRECT_BYTES or not hasattr(os, "O_DIRECT"):
        shutil.copyfile(source, target)
        return
    with source.open("rb") as file, target.open("wb") as out:
        data, flags = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), fcntl.fcntl(out, fcntl.F_GETFL)
        written = 0
        try:
            fcntl.fcntl(out, fcntl.F_SETFL, flags | os.O_DIRECT)
            while written < aligned:
                written += os.write(out.fileno(), data[written:aligned])
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that this file system does not bypass its cache
                raise
        fcntl.fcntl(out, fcntl.F_SETFL, flags)
        out.write(data[written:])


def sync_all(path: Path) -> None:
    """Waits until a file, or a folder with all in it, is on the disk."""
    for folder, _, names in os.walk(path):
        for name in names:
            sync(Path(folder, name))
        sync(Path(folder))
    if path.is_file():
        sync(path)


def publish(staged: Path, path: Path) -> None:
    """Gives a synced file or folder its name, in one step. A link at `path` is replaced, never written through."""
    staged.replace(path)
    sync(path.parent)
