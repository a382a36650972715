"""A private folder in which large outputs are made, and the lock under which they take their names.

No lock here is an flock, which cluster file systems refuse, or honour only within one machine. Each is a file that
names its holder's host, container and process, and goes when it is released.
"""

import errno
import fcntl
import hashlib
import itertools
import mmap
import os
import shutil
import tempfile
import time
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from srdw_fast.errors import InputError
from srdw_fast.files import publish as publish
from srdw_fast.files import sync

PREFIX = ".srdw-fast-"
LEASE_SECONDS = 30.0  # a holder renews its lock three times as often
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_DIRECT_BYTES, _LOT_BYTES = 1 << 20, 1 << 22


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A folder inside `parent`, removed afterwards. What runs killed on this machine left there is removed first."""
    from filelock import SoftFileLock  # on first use, so that commands which only read start sooner

    # Host names repeat, so the lock is named after the running kernel too.
    name = f"{_BOOT_ID.read_text().strip() if _BOOT_ID.exists() else 'run'}.lock"
    for lock in parent.glob(f"{PREFIX}*/{name}"):
        if _clear_if_dead(lock):
            shutil.rmtree(lock.parent, ignore_errors=True)
    for lock in parent.glob(f"{PREFIX}*.lock"):
        _clear_if_dead(lock)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    try:
        with SoftFileLock(folder / name):
            try:
                (folder / "work").mkdir()
                yield folder / "work"
            finally:
                shutil.rmtree(folder / "work", ignore_errors=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _clear_if_dead(lock: Path) -> bool:
    """Removes a lock if its holder is known to be dead, which only its own host and container can know."""
    from filelock import SoftFileLock

    for _ in range(2):  # the first try may only remove it
        with suppress(OSError), SoftFileLock(lock, blocking=False):
            return True
    return False


@contextmanager
def exclusive(output: Path) -> Iterator[Callable[[], None]]:
    """Waits until no other run or thread may check and publish this output and its neighbours. It does not nest.

    A killed run's lock is taken at once on its own machine, and after LEASE_SECONDS elsewhere. A suspended run loses
    its lock in the same way; the function that this gives then raises.
    """
    from filelock import SoftFileLease, Timeout

    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: the folder {output.parent} does not exist")
    name = os.fsencode(unicodedata.normalize("NFC", output.name).casefold())  # as some file systems compare names
    path = output.parent / f"{PREFIX}{hashlib.sha256(name).hexdigest()[:16]}.lock"
    lease, unsigned = SoftFileLease(path, lease_duration=LEASE_SECONDS), (0, 0, 0.0)
    while not lease.is_locked:
        with suppress(Timeout):
            lease.acquire(timeout=LEASE_SECONDS / 10, poll_interval=0.01)
            break
        # filelock waits for ever for a holder that was killed before it could write its name.
        with suppress(FileNotFoundError):
            status = path.stat()
            if status.st_size or unsigned[:2] != (status.st_ino, status.st_mtime_ns):
                unsigned = status.st_ino, status.st_mtime_ns, time.monotonic()
            elif time.monotonic() - unsigned[2] > LEASE_SECONDS:
                path.unlink()

    def check_held() -> None:
        if (owner := lease.owner) is None or owner.token != lease.token:
            raise InputError(f"another run took over {output} while this one was suspended: run it again")

    try:
        yield check_held
    finally:
        lease.release()


def copy_to_disk(source: Path, target: Path) -> None:
    """Copies a file that nobody will read soon."""
    if source.stat().st_size < _DIRECT_BYTES or not hasattr(os, "O_DIRECT"):
        shutil.copyfile(source, target)
        return
    with source.open("rb") as file, target.open("wb") as out:
        _write_uncached(out, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def stream_to_disk(read_into: Callable[[memoryview], int], target: Path) -> None:
    """The same for bytes that are still being made: a second thread writes each lot while the next is read."""
    buffers, writing = [memoryview(mmap.mmap(-1, _LOT_BYTES)) for _ in range(2)], None
    with target.open("wb") as out, ThreadPoolExecutor(1) as writer:
        for buffer in itertools.cycle(buffers):
            count = read_into(buffer)
            if writing:
                writing.result()
            if not count:
                return
            writing = writer.submit(_write_uncached, out, buffer[:count])


def _write_uncached(out: BinaryIO, data: memoryview) -> None:
    """Bypassing the page cache takes a tenth of the processor time. The data must start on a page."""
    aligned, written = len(data) // mmap.PAGESIZE * mmap.PAGESIZE, 0
    if aligned >= _DIRECT_BYTES and hasattr(os, "O_DIRECT"):
        flags = fcntl.fcntl(out, fcntl.F_GETFL)
        try:
            fcntl.fcntl(out, fcntl.F_SETFL, flags | os.O_DIRECT)
            while written < aligned:
                written += os.write(out.fileno(), data[written:aligned])
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that this file system does not bypass its cache
                raise
        fcntl.fcntl(out, fcntl.F_SETFL, flags)
    out.write(data[written:])
    out.flush()


def sync_all(path: Path) -> None:
    """Waits until a file, or a folder with all in it, is on the disk."""
    for folder, _, names in os.walk(path):
        for name in names:
            sync(Path(folder, name))
        sync(Path(folder))
    if path.is_file():
        sync(path)
