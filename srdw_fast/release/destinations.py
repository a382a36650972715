"""Where `issue` puts the copies: beside the ledger, or at a URL.

A copy is first written where no customer can see it. It is published once its receipt, row and signature are kept.
"""

import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from srdw_fast.errors import InputError, SrdwError, first_line
from srdw_fast.release.editions import Copy
from srdw_fast.release.ledger import Ledger
from srdw_fast.release.manifest import signature_path
from srdw_fast.staging import publish, sync_all

Publish = Callable[[], bool]  # says whether it was this run that did so
_PIECE_BYTES = 1 << 22


class Destination(Protocol):
    """Each copy is known by its place beside the ledger, where its signature is always kept."""

    def holds(self, place: Path) -> bool:
        """Whether the copy is there."""

    def signature(self, place: Path) -> bytes | None:
        """The one that was sent away under this name, perhaps by another release."""

    def draft(self, copy: Copy, files: Iterable[str], place: Path, staged: Path, undo: ExitStack) -> Publish:
        """Writes the copy out of sight. `staged` is a private folder, and closing `undo` removes the rest."""


class BesideLedger:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def holds(self, place: Path) -> bool:
        return place.exists()

    def signature(self, place: Path) -> bytes | None:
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


class AtUrl:
    """Any file system of fsspec's. A folder's files appear one by one, so the signature comes last."""

    def __init__(self, url: str, model: Path, output: Path) -> None:
        from fsspec.core import url_to_fs

        if not url.strip():
            raise InputError("the URL for the copies is empty")
        self._label = "the URL for the copies"  # as given, it may hold a password
        with self._explained():
            self._files, self._root = url_to_fs(url)
            self._label = self._files.unstrip_protocol(self._root)
            if getattr(self._files, "local_file", False):
                _check_apart(Path(self._root), model, output)
            self._sizes: dict[str, int] = {}
            self._files.invalidate_cache()
            with suppress(FileNotFoundError):
                listed = self._files.ls(self._root, detail=True)
                self._sizes = {posixpath.basename(entry["name"].rstrip("/")): entry["size"] for entry in listed}

    def holds(self, place: Path) -> bool:
        """As it was when the run began, since one listing is far quicker than a request for each of many names."""
        signature = signature_path(place)
        return place.name in self._sizes and self._sizes.get(signature.name) == signature.stat().st_size

    def signature(self, place: Path) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._path(signature_path(place))))
        return None

    def draft(self, copy: Copy, files: Iterable[str], place: Path, staged: Path, undo: ExitStack) -> Publish:
        signature, waiting = signature_path(place), list[Any]()
        undo.callback(_discard, waiting)
        with self._explained():
            if signature.name in self._sizes:  # it must not vouch for a copy that is being replaced
                self._files.rm_file(self._path(signature))
            for name in files:
                with copy.open(name) as stream, self._unseen(self._path(place, name), waiting) as file:
                    shutil.copyfileobj(stream, file, _PIECE_BYTES)

        def commit() -> bool:
            with self._explained():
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
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SrdwError:
            raise
        except Exception as error:  # each file system's library raises what it likes
            raise InputError(f"cannot write to {self._label}: {first_line(error)}") from error


def _check_apart(folder: Path, model: Path, output: Path) -> None:
    for private in (model, output):
        if folder.resolve().is_relative_to(private.resolve()) or private.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"the copies cannot go to {folder}: it lies inside {private}, or holds it")


def _discard(waiting: list[Any]) -> None:
    for file in waiting:
        with suppress(Exception):  # the error that stopped the run matters more
            file.discard()
