"""Where `issue` puts the copies: beside the ledger, in another folder, or at a URL.

A copy is first written where no customer can see it. It is published once its receipt, row and signature are kept.
"""

import os
import posixpath
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from srdw_fast.errors import InputError, SrdwError, first_line
from srdw_fast.files import PathLike
from srdw_fast.release.copies.editions import Copy
from srdw_fast.release.copies.ledger import Ledger
from srdw_fast.release.manifest import signature_path
from srdw_fast.staging import publish, staging, sync_all

Publish = Callable[[], bool]  # says whether it was this run that did so
_PIECE_BYTES = 1 << 22
_SECRETS = re.compile(r"://([^@]*:.*)@|\?(.*)")  # a user with a password, and a query, which may hold a token


class Destination(Protocol):
    """Each copy is known by its place beside the ledger, where its signature is always kept."""

    def holds(self, place: Path) -> bool:
        """Whether the copy is there."""

    def sent(self, place: Path) -> bytes | None:
        """The signature that was sent away under this name, perhaps by another release; b"" if only a copy was."""

    def draft(self, copy: Copy, files: Iterable[str], place: Path, staged: Path, undo: ExitStack) -> Publish:
        """Writes the copy out of sight. `staged` is a private folder, and closing `undo` removes the rest."""


@contextmanager
def destination(url: PathLike | None, ledger: Ledger, private: Iterable[Path]) -> Iterator[Destination]:
    """A folder for the copies may not overlap the `private` paths."""
    if url is None:
        yield _BesideLedger(ledger)
        return
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    if not (url := os.fspath(url)).strip():
        raise InputError("the URL for the copies is empty")
    with _explained(url):
        files, root = url_to_fs(url)
        if is_folder := isinstance(files, LocalFileSystem):
            if re.match(r"(?!file:|local:)\w+:(?!//)", url):
                raise ValueError("a URL has :// after its scheme; write ./ before a folder that has such a name")
            _check_apart(Path(root), private)
            Path(root).mkdir(parents=True, exist_ok=True)
    if not is_folder:
        yield _AtUrl(files, root, url)
        return
    with staging(Path(root)) as stage:
        yield _InFolder(Path(root), stage, ledger)


class _BesideLedger:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def holds(self, place: Path) -> bool:
        return place.exists()

    def sent(self, place: Path) -> bytes | None:
        return None

    def draft(self, copy: Copy, files: Iterable[str], place: Path, staged: Path, undo: ExitStack) -> Publish:
        copy.save(staged / "copy")

        def rename() -> bool:
            sync_all(staged / "copy")
            with self._ledger.locked():
                if absent := not place.exists():
                    publish(staged / "copy", place, overwrite=True)
            return absent

        return rename


class _Away(ABC):
    """A place that has the signatures too, and that another release may have used."""

    _is_ours = False  # once a signature there has proved to be the one that was kept

    @abstractmethod
    def sent(self, place: Path) -> bytes | None: ...

    @abstractmethod
    def _size_of(self, name: str) -> int | None: ...

    def holds(self, place: Path) -> bool:
        """Signatures are large, so only the first is read."""
        signature = signature_path(place)
        if self._size_of(place.name) is None or self._size_of(signature.name) != signature.stat().st_size:
            return False
        self._is_ours = self._is_ours or self.sent(place) == signature.read_bytes()
        return self._is_ours


class _InFolder(_Away):
    """fsspec would write each file to the system's temporary folder, and from there copy it in plain view."""

    def __init__(self, folder: Path, stage: Path, ledger: Ledger) -> None:
        self._folder, self._stage, self._ledger = folder, stage, ledger

    def sent(self, place: Path) -> bytes | None:
        with suppress(FileNotFoundError):
            return signature_path(self._folder / place.name).read_bytes()
        return b"" if os.path.lexists(self._folder / place.name) else None

    def _size_of(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self._folder / name).stat().st_size
        return None

    def draft(self, copy: Copy, files: Iterable[str], place: Path, staged: Path, undo: ExitStack) -> Publish:
        own = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=self._stage)))
        copy.save(own / "copy")
        return partial(self._publish, place, own)

    def _publish(self, place: Path, own: Path) -> bool:
        target, signature = self._folder / place.name, signature_path(place).read_bytes()
        (own / "sig").write_bytes(signature)
        sync_all(own)
        with self._ledger.locked():
            if target.exists() and self.sent(place) == signature:
                return False
            signature_path(target).unlink(missing_ok=True)  # it must not vouch for a copy that is being replaced
            with suppress(FileNotFoundError):
                target.rename(own / "unsigned")
            publish(own / "copy", target, overwrite=True)
            publish(own / "sig", signature_path(target), overwrite=True)
        return True


class _AtUrl(_Away):
    """Any other file system of fsspec's. A folder's files appear one by one, so the signature comes last."""

    def __init__(self, files: Any, root: str, url: str) -> None:
        self._files, self._root, self._url, self._sizes = files, root, url, dict[str, int]()
        with _explained(url), suppress(FileNotFoundError):
            files.invalidate_cache()
            listed = files.ls(root, detail=True)
            self._sizes = {posixpath.basename(entry["name"].rstrip("/")): entry["size"] or 0 for entry in listed}

    def _size_of(self, name: str) -> int | None:
        """As it was when the run began, since one listing is far quicker than a request for each of many names."""
        return self._sizes.get(name)

    def sent(self, place: Path) -> bytes | None:
        with _explained(self._url):
            with suppress(FileNotFoundError):
                return bytes(self._files.cat_file(self._path(signature_path(place))))
            return b"" if place.name in self._sizes and self._files.find(self._path(place)) else None

    def draft(self, copy: Copy, files: Iterable[str], place: Path, staged: Path, undo: ExitStack) -> Publish:
        signature, waiting = signature_path(place), list[Any]()
        undo.callback(_discard, waiting)
        with _explained(self._url):
            if signature.name in self._sizes:  # it must not vouch for a copy that is being replaced
                with suppress(FileNotFoundError):
                    self._files.rm_file(self._path(signature))
            for name in files:
                with copy.open(name) as stream, self._unseen(self._path(place, name), waiting) as file:
                    shutil.copyfileobj(stream, file, _PIECE_BYTES)

        def commit() -> bool:
            with _explained(self._url):
                with self._unseen(self._path(signature), waiting) as file:
                    file.write(signature.read_bytes())
                while waiting:
                    waiting[0].commit()
                    del waiting[0]
            return True

        return commit

    def _path(self, place: Path, within: str = "") -> str:
        return posixpath.join(self._root, place.name, within).rstrip("/")

    def _unseen(self, path: str, waiting: list[Any]) -> Any:
        """A file that appears only when it is committed. Otherwise fsspec would keep one that an error cut short."""
        if path.startswith("/"):  # an object store has no folders, and would make a mistyped bucket
            self._files.makedirs(posixpath.dirname(path), exist_ok=True)
        waiting.append(self._files.open(path, "wb", autocommit=False))
        return waiting[-1]


@contextmanager
def _explained(url: str) -> Iterator[None]:
    """Neither the message nor its cause shows a secret, of which a library's error may quote any piece."""
    try:
        yield
    except SrdwError:
        raise
    except Exception as error:  # each file system's library raises what it likes
        secrets = [one for match in _SECRETS.finditer(url) for one in match.groups() if one]
        pieces = [piece for one in secrets for piece in re.split("[:/&=]", one) if len(piece) > 3]
        message = f"cannot write to {url}: {first_line(error, limit=None)}"
        for secret in sorted(secrets + pieces, key=len, reverse=True):
            message = message.replace(secret, "***")
        raise InputError(message) from (None if secrets else error)


def _check_apart(folder: Path, private: Iterable[Path]) -> None:
    for path in private:
        if folder.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"the copies cannot go to {folder}: it lies inside {path}, or holds it")


def _discard(waiting: list[Any]) -> None:
    for file in waiting:
        with suppress(Exception):  # the error that stopped the run matters more
            file.discard()
