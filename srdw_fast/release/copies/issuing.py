"""One marked copy of a checkpoint for each licensee."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from srdw_fast.checkpoints import is_stored, on_disk, origin_notes
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError, SrdwError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import Original, refuse_idle_base
from srdw_fast.protection.receipt import Contents, Receipt, parts_in
from srdw_fast.release import outputs, signing
from srdw_fast.release.copies.destinations import destination
from srdw_fast.release.copies.editions import Edition
from srdw_fast.release.copies.ledger import Ledger, read_ledger
from srdw_fast.release.copies.licensees import licensees_from
from srdw_fast.release.copies.press import Press
from srdw_fast.release.parts import as_marked
from srdw_fast.release.shipping import shipment
from srdw_fast.results import plain
from srdw_fast.staging import staging
from srdw_fast.stored import origin
from srdw_fast.stored.ledger import Row


@dataclass(frozen=True)
class Issued:
    """What this process did. Under torchrun, each rank reports its own share."""

    ledger: Path  # OUTPUT/ledger.csv
    written: tuple[Row, ...]  # the ledger's rows for the copies that this run made
    skipped: tuple[Row, ...]  # those for the copies that were there already
    notes: tuple[str, ...]  # what you should know, such as which files were held back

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
    copies_to: PathLike | None = None,
) -> Issued:
    """Writes OUTPUT/copies/, to be shipped, and OUTPUT/ledger.csv and OUTPUT/receipts/, to be kept.

    A rerun gives the same bytes and skips finished copies. A model that already bears this key's mark is restored
    first, with `receipt` if it needs one, and keeps its core subnetwork and the options that are not given here.
    `device` is where to mark, such as "cuda". Under torchrun, the ranks share the list, each on its own GPU. With
    `copies_to`, a URL that fsspec can write to, each copy is streamed there with its signature, and all else stays in
    OUTPUT. The other options are those of `protect_checkpoint`.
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
        with (
            _folder(output, alone=ranks == 1),
            destination(copies_to, ledger, [root, output, *outputs.paths_among(base)]) as target,
            staging(output) as stage,
        ):
            edition = Edition(shipped, key, stage, chosen, known=known, device=device)
            refuse_idle_base(base, *edition.originals.values())
            identity = f"model:{edition.identity.hex()}"
            with ledger.locked():
                if ledger.rows and _continues(edition.originals.values(), earlier):
                    identity = next(iter(ledger.rows.values())).model.lower()
                if other := next((row for row in ledger.rows.values() if row.model.lower() != identity), None):
                    raise InputError(
                        f"{ledger.path} records another model ({other.model[:24]}), or other options: "
                        "issue into a new folder"
                    )
                if is_stored(model):
                    origin.write(ledger.path, root, stage)
            suffix, share = "" if root.is_dir() else root.suffix, names[rank::ranks]
            press = Press(edition, key, ledger, target, stage, identity, product, suffix)
            written = press.run(share)
    skipped = tuple(ledger.rows[name] for name in share if name not in written)
    notes = (*origin_notes(model, root), *on_base, *(press.notes or ()), *shipped.notes)
    return Issued(ledger.path, tuple(written.values()), skipped, notes)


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
    """Makes it, and takes it away again if the run fails before it has issued anything."""
    existed = output.exists()
    output.mkdir(exist_ok=True)
    try:
        yield
    except BaseException:
        if not existed and alone and {path.name for path in output.iterdir()} <= {"ledger.csv", "origin.json"}:
            shutil.rmtree(output)
        raise


def _continues(originals: Iterable[Original], earlier: dict[str, Contents]) -> bool:
    """Whether version 0.2.0 issued this model. It also marked data and repeats, so its digest may be another."""
    if any(one.directory.inventory or one.record.edits or one.record.pushes for one in earlier.values()):
        return False
    records = {(one.record.digest, one.record.max_change, one.record.payload) for one in earlier.values()}
    return all(
        (one.digest, one.options.max_change, one.options.payload) in records
        and not (one.edits or one.excluded or one.pushes or one.options.min_change)
        for one in originals
    )


def _rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
