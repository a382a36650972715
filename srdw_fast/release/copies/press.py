"""Makes each licensee's copy, for the first time or again, and enters it in the ledger."""

import hashlib
import os
import re
import shutil
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from srdw_fast import progress
from srdw_fast.errors import InputError, SrdwError
from srdw_fast.files import read_limited, sync
from srdw_fast.keys import Key
from srdw_fast.ops import collector
from srdw_fast.protection.receipt import Contents, parts_in
from srdw_fast.release import checking, manifest, signing
from srdw_fast.release.copies.destinations import Destination, Publish
from srdw_fast.release.copies.editions import Copy, Edition
from srdw_fast.release.copies.ledger import Ledger, receipt_path
from srdw_fast.release.marking import notes_on_marks
from srdw_fast.staging import publish
from srdw_fast.stored import bundle, packing
from srdw_fast.stored.ledger import Row, key_label
from srdw_fast.stored.manifest import Terms, packed_pieces


@dataclass(frozen=True)
class _Way:
    """How to make a copy, so that it has the bytes that it had before."""

    covering: bool = True  # without the inventory, it is as version 0.2.0 made it
    packed: Sequence[bytes] = ()  # the pieces that zlib compressed then
    digest: str | None = None  # of a signature that was kept, and that a new one would not repeat


@dataclass
class Press:
    edition: Edition
    key: Key
    ledger: Ledger
    destination: Destination
    stage: Path
    model: str  # as the ledger knows it
    product: str
    suffix: str  # of each copy's name
    notes: tuple[str, ...] | None = None

    def run(self, names: list[str]) -> dict[str, Row]:
        """Gives the rows of the copies that it wrote. While one is published on a second thread, the next is made."""
        with self.ledger.locked():  # new licensees come first, since an earlier copy may prove impossible to make again
            todo = sorted((name for name in names if not self._finished(name)), key=self.ledger.rows.__contains__)
        fresh: dict[str, Future[bool]] = {}
        with progress.steps("issue", len(todo), "copy") as step, ThreadPoolExecutor(1) as publisher:
            for number, name in enumerate(todo):
                step(name)
                with ExitStack() as undo:
                    (staged := self.stage / str(number)).mkdir()
                    undo.callback(shutil.rmtree, staged)
                    row, show = self._make(name, staged, undo)
                    if number:
                        fresh[todo[number - 1]].result()
                    fresh[name] = publisher.submit(self._publish, row, staged, show, undo.pop_all())
        return {name: self.ledger.rows[name] for name, future in fresh.items() if future.result()}

    def _place(self, name: str) -> Path:
        return self.ledger.path.parent / "copies" / (file_name(self.key, name) + self.suffix)

    def _kept(self, name: str) -> dict[str, Path]:
        """In the order in which they are published, before the copy."""
        place = self._place(name)
        return {"receipt": receipt_path(self.ledger.path, place.name), "sig": manifest.signature_path(place)}

    def _finished(self, name: str) -> bool:
        kept = name in self.ledger.rows and all(path.exists() for path in self._kept(name).values())
        return kept and self.destination.holds(self._place(name))

    @contextmanager
    def _copy(self, name: str, way: _Way) -> Iterator[Copy]:
        with collector.paused(), packing.reusing(way.packed), self.edition.copy(name, way.covering) as copy:
            yield copy

    def _make(self, name: str, staged: Path, undo: ExitStack) -> tuple[Row, Publish]:
        place = self._place(name)
        if (sent := self.destination.sent(place)) is not None:
            with self.ledger.locked():  # another run may have recorded it just now
                if name not in self.ledger.rows or (sent and self.ledger.rows[name].digest.lower() != _digest(sent)):
                    raise InputError(
                        f"the URL holds a {place.name} that {self.ledger.path} does not record: "
                        "move it away, or give each release a URL of its own"
                    )
        earlier = self.ledger.rows.get(name)
        issued = _issued_at(earlier)
        terms = Terms(name, self.product, issued[:10])
        way = self._way_as_before(earlier, terms, staged) if earlier else _Way()
        with self._copy(name, way) as copy:
            show = self.destination.draft(copy, self.edition.files, place, staged, undo)
            (staged / "sig").write_bytes(signature := copy.signature(place.name, terms))
            (staged / "receipt").write_bytes(copy.receipt.data)
            if self.notes is None:
                self.notes = notes_on_marks(self.edition.originals, copy.receipt.open_parts(self.key))
        digest = way.digest or _digest(signature)
        return Row(name, f"copies/{place.name}", self.model, digest, key_label(self.key), issued), show

    def _way_as_before(self, row: Row, terms: Terms, staged: Path) -> _Way:
        """For a copy that was issued before, judged by what is left of it."""
        kept, digest = self._kept(row.licensee), row.digest.lower()
        earlier = _marks_in(kept["receipt"], self.key)
        packed = [piece for contents in earlier for piece in contents.packed]
        signed = vouched = False
        with suppress(FileNotFoundError):
            signature = read_limited(kept["sig"], bundle.MAX_BYTES, "a signature")
            if signed := _digest(signature) == digest:
                packed += packed_pieces(signature)
        for covering in (True, False):
            with self._copy(row.licensee, way := _Way(covering, packed)) as copy:
                if _digest(copy.signature(self._place(row.licensee).name, terms)) == digest:
                    return way
                # The receipt describes every block and file, so it can vouch for a copy whose signature is gone.
                made = list(copy.receipt.open_parts(self.key).values())
                vouched |= covering and not kept["sig"].exists() and _described(made) == _described(earlier)
                if signed:  # it may have the same contents under other terms, or as 0.2.0 saved them
                    copy.save(trial := staged / f"trial {covering}")
                    if checking.verify_signature(trial, self.key.public_pem(), signature).intact:
                        return _Way(covering, packed, digest)
        if not vouched:
            raise _changed(row.licensee)
        return _Way(True, packed)

    def _publish(self, row: Row, staged: Path, show: Publish, undo: ExitStack) -> bool:
        """False if another run finished this copy meanwhile."""
        name, kept, mended = row.licensee, self._kept(row.licensee), False
        with undo:
            for kind in kept:
                sync(staged / kind)
            with self.ledger.locked():
                earlier = self.ledger.rows.get(name)
                differs = not earlier or earlier.digest.lower() != row.digest
                if earlier and differs and kept["sig"].exists():
                    if earlier.issued[:10] == row.issued[:10]:
                        raise _changed(name)
                    differs = False  # another run signed it on another day
                if not earlier and os.path.lexists(place := self._place(name)):
                    raise InputError(f"{place} exists, but the ledger has no row for it: move it away")
                for kind, path in kept.items():
                    if kind == "sig" and differs:
                        self.ledger.append(row)
                    if not earlier or not path.exists():
                        path.parent.mkdir(exist_ok=True)
                        publish(staged / kind, path, overwrite=True)
                        mended = bool(earlier)
            return show() or mended


def file_name(key: Key, licensee: str) -> str:
    """Safe on every file system, and distinct for distinct names."""
    letters = unicodedata.normalize("NFKD", licensee).encode("ascii", "ignore").decode().lower()
    words = "-".join(re.findall(r"[a-z0-9]+", letters))[:40].rstrip("-")
    return f"{words or 'licensee'}-{key.derive('file name', licensee.encode()).hex()[:16]}"


def _changed(name: str) -> InputError:
    return InputError(
        f"{name!r} was issued a different copy before: the model's files have changed since, or an earlier release "
        "of srdw_fast marked such a model otherwise, and only that release can make the copy again"
    )


def _digest(signature: bytes) -> str:
    return f"sha256:{hashlib.sha256(signature).hexdigest()}"


def _issued_at(row: Row | None) -> str:
    """A copy that is made again keeps its date, unless a spreadsheet has rewritten that."""
    return row.issued if row and re.match(r"\d{4}-\d\d-\d\d", row.issued) else signing.now()


def _marks_in(receipt: Path, key: Key) -> list[Contents]:
    with suppress(SrdwError, FileNotFoundError):
        return list(parts_in(receipt, key).values())
    return []


def _described(parts: list[Contents]) -> list[tuple[bytes, bytes]]:
    return [(contents.fields["directory"], contents.fields["record"]) for contents in parts]
