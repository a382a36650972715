"""One marked copy of a checkpoint for each licensee."""

import hashlib
import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from srdw_fast import progress
from srdw_fast.checkpoints import is_stored, on_disk, origin_notes
from srdw_fast.checkpoints.formats.safetensors_file import SafetensorsFile
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError, SrdwError
from srdw_fast.files import PathLike, read_limited
from srdw_fast.keys import Key, checked
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.protection.applying.copies import Copier
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import refuse_idle_base
from srdw_fast.protection.receipt import Contents, Receipt, parts_in
from srdw_fast.release import checking, manifest, outputs, signing, surroundings
from srdw_fast.release.ledger import Ledger, read_ledger, receipt_path
from srdw_fast.release.licensees import licensees_from
from srdw_fast.release.marking import model_identity, notes_on_marks
from srdw_fast.release.parts import as_marked, naming, receipts_for
from srdw_fast.release.shipping import Shipment, shipment
from srdw_fast.results import plain
from srdw_fast.staging import publish, staging, sync_all
from srdw_fast.stored import bundle, origin, packing
from srdw_fast.stored.ledger import Row, key_label
from srdw_fast.stored.manifest import Terms, packed_pieces


@dataclass(frozen=True)
class Issued:
    """What this process did. Under torchrun, each rank reports its own share."""

    ledger: Path
    written: tuple[Row, ...]
    skipped: tuple[Row, ...]  # already there
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


def issue(
    model: Any,
    key: Key,
    licensees: PathLike | Iterable[str],
    output: PathLike,
    *,
    max_change: float | None = None,
    min_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    base: Any = None,
    column: str | None = None,
    receipt: Receipt | PathLike | None = None,
    device: str | None = None,
    include: Iterable[PathLike] = (),
    inputs: Iterable[PathLike] = (),
    product: str | None = None,
) -> Issued:
    """Writes OUTPUT/copies/, to be shipped, and OUTPUT/ledger.csv and OUTPUT/receipts/, to be kept.

    A rerun gives the same bytes and skips finished copies. A model that already bears this key's mark is restored
    first, with `receipt` if it needs one, and keeps its core subnetwork and the options that are not given here.
    `device` is where to mark, such as "cuda". Under torchrun, the ranks share the list, each on its own GPU. The other
    options are those of `protect_checkpoint`.
    """
    device = str(choose_device(device)) if device else None
    names, output, known = licensees_from(licensees, column), Path(output), parts_in(receipt, key)
    asked, (rank, ranks) = Options().updated(max_change, payload, seal, exclude, base, min_change), _rank()
    own_files = [Path(path) for path in (*inputs, licensees, receipt) if isinstance(path, str | os.PathLike)]

    def chosen(earlier: Options, first: bool) -> Options:
        own = earlier.updated(max_change, payload if first else None, seal, asked.exclude, min_change=min_change)
        return replace(own, base=asked.base)

    with on_disk(model, output) as root:
        outputs.check_apart(output, [root, *outputs.paths_among(base)])
        earlier = _first_receipt(output, checked(key))
        on_base: tuple[str, ...] = ()
        if not earlier or any(one.record.pushes for one in earlier.values()):  # a release goes on as it was begun
            asked, on_base = asked.with_named_base(root)
        everyone, product = list(names), signing.product_of(model, _product(output, key, product))
        with suppress(SrdwError, OSError):  # there is no ledger yet, or `Ledger` will say what is wrong with it
            everyone += [row.licensee for row in read_ledger(output / "ledger.csv", key)]
        shipped = shipment(as_marked(root, key, [*known, *earlier]), include, own_files, key, everyone)
        asked.check_names({name: part.entries for name, part in shipped.source.parts.items()})
        ledger = Ledger(output / "ledger.csv", checked(key))
        with _folder(output, alone=ranks == 1), staging(output) as stage:
            press = _Press(shipped, key, known, chosen, stage, device, product)
            refuse_idle_base(base, *press.originals.values())
            with ledger.locked():
                if ledger.rows and press.continues(earlier):
                    press.model = next(iter(ledger.rows.values())).model.lower()
                if other := next((row for row in ledger.rows.values() if row.model.lower() != press.model), None):
                    raise InputError(
                        f"{ledger.path} records another model ({other.model[:24]}), or other options: "
                        "issue into a new folder"
                    )
                if is_stored(model):
                    origin.write(ledger.path, root, stage)
            done = press.run(names[rank::ranks], ledger)
    return replace(done, notes=(*origin_notes(model, root), *on_base, *done.notes, *shipped.notes))


def _first_receipt(output: Path, key: Key) -> dict[str, Contents]:
    with suppress(SrdwError, OSError):
        return parts_in(next(output.glob("receipts/*.receipt"), None), key)
    return {}


def _product(output: Path, key: Key, given: str | None) -> str | None:
    """Unless one is given, a release keeps the product that its latest signature states."""
    latest = max(output.glob("copies/*.sig"), key=lambda path: path.lstat().st_mtime_ns, default=None)
    return signing.terms_in(latest, key).product if latest and given is None else given


@contextmanager
def _folder(output: Path, alone: bool) -> Iterator[None]:
    """Makes it, and takes it away again if the run fails before it has written anything."""
    existed = output.exists()
    output.mkdir(exist_ok=True)
    try:
        yield
    except BaseException:
        if not existed and alone and not any(output.iterdir()):
            output.rmdir()
        raise


class _Press:
    """Keeps one working copy, which is marked, saved and unmarked again for each licensee."""

    def __init__(
        self,
        shipped: Shipment,
        key: Key,
        known: dict[str, Contents],
        chosen: Callable[..., Options],
        stage: Path,
        device: str | None,
        product: str,
    ) -> None:
        self._key, self._stage, self._product = key, stage, product
        self._issued: dict[str, str] = {}  # when, for each copy that this run has made
        self._suffix = "" if shipped.source.root.is_dir() else shipped.source.root.suffix
        self._notes: tuple[str, ...] | None = None
        self._copy, self._copiers = shipped.working_copy(stage / "model"), dict[str, Copier]()
        receipts = receipts_for(self._copy.parts, known)
        for name, part in self._copy.parts.items():
            with naming(self._copy.parts, name):
                own = partial(chosen, first=not self._copiers)
                self._copiers[name] = Copier.of_scratch(part, key, receipts[name], own, device, name)
        self.originals = {name: copier.original for name, copier in self._copiers.items()}
        identity = model_identity(self.originals.values())
        self.model = f"model:{identity.hex()}"
        self._digests = surroundings.file_digests(self._copy.root, self._copy.other_files)
        self._inventories = surroundings.inventories(self._copy, key, identity, self._digests)

    def continues(self, earlier: dict[str, Contents]) -> bool:
        """Whether version 0.2.0 issued this model. It also marked data and repeats, so its digest may be another."""
        if any(one.directory.inventory or one.record.edits or one.record.pushes for one in earlier.values()):
            return False
        records = {(one.record.digest, one.record.max_change, one.record.payload) for one in earlier.values()}
        return all(
            (one.digest, one.options.max_change, one.options.payload) in records
            and not (one.edits or one.excluded or one.pushes or one.options.min_change)
            for one in self.originals.values()
        )

    def run(self, names: list[str], ledger: Ledger) -> Issued:
        """While one copy goes to the disk on a second thread, the next is marked."""
        with ledger.locked():  # new licensees come first, since an earlier copy may prove impossible to make again
            todo = sorted((name for name in names if not self._finished(name, ledger)), key=ledger.rows.__contains__)
        fresh: dict[str, Future[bool]] = {}
        with progress.steps("issue", len(todo), "copy") as step, ThreadPoolExecutor(1) as publisher:
            for number, name in enumerate(todo):
                step(name)
                staged = self._stage / str(number)
                make = partial(self._remake, ledger=ledger) if name in ledger.rows else self._make
                self._issued[name] = _issued_at(ledger.rows.get(name))
                digest = make(name, staged)
                if number:
                    fresh[todo[number - 1]].result()
                fresh[name] = publisher.submit(self._publish, name, staged, digest, ledger)
        written = {name: ledger.rows[name] for name, future in fresh.items() if future.result()}
        skipped = tuple(ledger.rows[name] for name in names if name not in written)
        return Issued(ledger.path, tuple(written.values()), skipped, self._notes or ())

    def _files(self, name: str, ledger: Ledger) -> dict[str, Path]:
        """In the order in which they are published: a copy never exists without its receipt and signature."""
        copy = ledger.path.parent / "copies" / (file_name(self._key, name) + self._suffix)
        return {"receipt": receipt_path(ledger.path, copy.name), "sig": manifest.signature_path(copy), "copy": copy}

    def _finished(self, name: str, ledger: Ledger) -> bool:
        return name in ledger.rows and all(path.exists() for path in self._files(name, ledger).values())

    @collector.paused()
    def _make(self, name: str, staged: Path, covering: bool = True) -> str:
        """Gives the copy's digest. Unless it is `covering`, the copy is as version 0.2.0 made it, with no inventory."""
        staged.mkdir(exist_ok=True)
        with ExitStack() as marked:
            receipts = {
                part: marked.enter_context(copier.marked(name, self._inventories[part] if covering else None))
                for part, copier in self._copiers.items()
            }
            signature = self._saved_and_signed(name, staged / "copy", covering)
        (staged / "sig").write_bytes(signature)
        (staged / "receipt").write_bytes((receipt := Receipt.of_parts(self._key, receipts)).data)
        if self._notes is None:
            self._notes = notes_on_marks(self.originals, receipt.open_parts(self._key))
        return f"sha256:{hashlib.sha256(signature).hexdigest()}"

    def _saved_and_signed(self, name: str, path: Path, covering: bool) -> bytes:
        """Hashing goes on while the disk works. Safetensors are saved by copying, so the working copy is hashed."""
        copy, terms = self._copy, Terms(name, self._product, self._issued[name][:10])
        if copied := all(isinstance(file, SafetensorsFile) for file in copy.opened.values()):
            copy.save(copy.root)
        with ThreadPoolExecutor(1) as writer:
            saving = writer.submit(copy.save, path)
            saved = (lambda: copy.root) if copied else partial(_saved, saving, path)
            if covering:
                draft = signing.Draft.of_copy(copy, self._digests, saved)
                signature = draft.signed(self._key, file_name(self._key, name) + self._suffix, terms)
            else:
                signature = signing.bare_signature(copy, self._key, self._digests, saved)
        saving.result()
        return signature

    def _remake(self, name: str, staged: Path, ledger: Ledger) -> str:
        """Makes a copy that was issued before. What is left of it supplies the pieces that zlib compressed then."""
        files, row = self._files(name, ledger), ledger.rows[name]
        earlier = _marks_in(files["receipt"], self._key)
        packed = [piece for contents in earlier for piece in contents.packed]
        signed = vouched = False
        with suppress(FileNotFoundError):
            signature = read_limited(files["sig"], bundle.MAX_BYTES, "a signature")
            if signed := f"sha256:{hashlib.sha256(signature).hexdigest()}" == row.digest.lower():
                packed += packed_pieces(signature)
        for covering in (True, False):
            with packing.reusing(packed):
                digest = self._make(name, staged, covering)
            # The receipt describes every block and file, so it can vouch for a copy whose signature is gone.
            made = _marks_in(staged / "receipt", self._key)
            vouched |= covering and not files["sig"].exists() and _described(made) == _described(earlier)
            if digest == row.digest.lower():
                return digest
            if signed and checking.verify_signature(staged / "copy", self._key.public_pem(), signature).intact:
                return row.digest.lower()  # the same contents, under other terms or as 0.2.0 saved them
            shutil.rmtree(staged)
        if vouched:
            with packing.reusing(packed):
                return self._make(name, staged)
        raise InputError(f"{name!r} was issued a different copy before: the model's files have changed since")

    def _publish(self, name: str, staged: Path, digest: str, ledger: Ledger) -> bool:
        """False if another run finished this copy meanwhile."""
        sync_all(staged)
        files = self._files(name, ledger)
        with ledger.locked():
            earlier, fresh = ledger.rows.get(name), not self._finished(name, ledger)
            issued = self._issued[name]
            if earlier and not fresh and earlier.issued[:10] != issued[:10]:  # that run signed it on another day
                digest = earlier.digest.lower()
            differs = not earlier or earlier.digest.lower() != digest
            if earlier and differs and files["sig"].exists():
                raise InputError(f"{name!r} was issued a different copy before: the model's files have changed since")
            if not earlier and os.path.lexists(files["copy"]):
                raise InputError(f"{files['copy']} exists, but the ledger has no row for it: move it away")
            for kind, path in files.items():
                if kind == "sig" and differs:
                    ledger.append(
                        Row(name, f"copies/{files['copy'].name}", self.model, digest, key_label(self._key), issued)
                    )
                if not earlier or not path.exists():
                    path.parent.mkdir(exist_ok=True)
                    publish(staged / kind, path, overwrite=True)
        shutil.rmtree(staged)
        return fresh


def _issued_at(row: Row | None) -> str:
    """A copy that is made again keeps its date, unless a spreadsheet has rewritten that."""
    return row.issued if row and re.match(r"\d{4}-\d\d-\d\d", row.issued) else signing.now()


def _marks_in(receipt: Path, key: Key) -> list[Contents]:
    with suppress(SrdwError, FileNotFoundError):
        return list(parts_in(receipt, key).values())
    return []


def _described(parts: list[Contents]) -> list[tuple[bytes, bytes]]:
    return [(contents.fields["directory"], contents.fields["record"]) for contents in parts]


def file_name(key: Key, licensee: str) -> str:
    """Safe on every file system, and distinct for distinct names."""
    letters = unicodedata.normalize("NFKD", licensee).encode("ascii", "ignore").decode().lower()
    words = "-".join(re.findall(r"[a-z0-9]+", letters))[:40].rstrip("-")
    return f"{words or 'licensee'}-{key.derive('file name', licensee.encode()).hex()[:16]}"


def _saved(saving: Future[None], path: Path) -> Path:
    saving.result()
    return path


def _rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
