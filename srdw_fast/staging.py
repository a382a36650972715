"""A private folder in which large outputs are made before they take their names."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from srdw_fast.files import sync

PREFIX = ".srdw-fast-"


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
