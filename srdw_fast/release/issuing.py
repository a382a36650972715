"""One marked copy of a checkpoint for each licensee."""

import hashlib
import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, locate
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.protection.copies import Copier
from srdw_fast.protection.receipt import Contents, Receipt
from srdw_fast.release import manifest, outputs
from srdw_fast.release.ledger import Ledger, Row, key_label, receipt_path
from srdw_fast.release.licensees import licensees_from
from srdw_fast.release.marking import naming, notes_on, receipts_for
from srdw_fast.staging import publish, staging, sync_all


@dataclass(frozen=True)
class Issued:
    """What this process did. Under torchrun, each rank reports its own share."""

    ledger: Path
    written: tuple[Row, ...]
    skipped: tuple[Row, ...]  # already there
    notes: tuple[str, ...]


def issue(
    model: PathLike,
    key: Key,
    licensees: PathLike | Iterable[str],
    output: PathLike,
    *,
    column: str | None = None,
    receipt: Receipt | PathLike | None = None,
    device: str | None = None,
) -> Issued:
    """Writes OUTPUT/copies/, to be shipped, and OUTPUT/ledger.csv and OUTPUT/receipts/, to be kept.

    A rerun gives the same bytes and skips finished copies. A model that already bears this key's mark is restored
    first, with `receipt` if it needs one, and keeps its core subnetwork. `device` is where to mark, such as "cuda".
    Under torchrun, the ranks share the list, each on its own GPU.
    """
    names, root, output = licensees_from(licensees, column), locate(model), Path(output)
    known = {} if receipt is None else Receipt.of(receipt).open_parts(key)
    rank, ranks = _rank()
    outputs.check_apart(output, [root])
    source, ledger = Checkpoint(root), Ledger(output / "ledger.csv", checked(key))
    source.refuse_twins()
    existed = output.exists()
    output.mkdir(exist_ok=True)
    try:
        with staging(output) as stage:
            press = _Press(source, key, known, stage, device)
            with ledger.locked():
                if other := next((row for row in ledger.rows.values() if row.model.lower() != press.model), None):
                    raise InputError(
                        f"{ledger.path} records another model ({other.model[:24]}): issue into a new folder"
                    )
            return press.run(names[rank::ranks], ledger)
    except BaseException:
        if not existed and ranks == 1 and not any(output.iterdir()):
            output.rmdir()
        raise


class _Press:
    """Keeps one working copy, which is marked, saved and unmarked again for each licensee."""

    def __init__(
        self, source: Checkpoint, key: Key, known: dict[str, Contents], stage: Path, device: str | None
    ) -> None:
        self._key, self._stage, self._notes = key, stage, notes_on(source)
        self._suffix = "" if source.root.is_dir() else source.root.suffix
        self._copy, self._copiers, self._digests = source.working_copy(stage / "model"), {}, dict[str, bytes]()
        receipts = receipts_for(self._copy.parts, known)
        for name, part in self._copy.parts.items():
            with naming(self._copy.parts, name):
                self._copiers[name] = Copier.of_scratch(part, key, receipts[name], _own_device(device))
        self.model = (
            f"model:{hashlib.sha256(b''.join(copier.identity for copier in self._copiers.values())).hexdigest()}"
        )

    def run(self, names: list[str], ledger: Ledger) -> Issued:
        written, skipped = list[Row](), list[Row]()
        with progress.steps("issue", len(names), "copy") as step:
            for name in names:
                step(name)
                copy = ledger.path.parent / "copies" / (file_name(self._key, name) + self._suffix)
                with ledger.locked():
                    finished = name in ledger.rows and all(path.exists() for path in _files(copy, ledger).values())
                done = not finished and self._write(name, copy, ledger)
                (written if done else skipped).append(ledger.rows[name])
        return Issued(ledger.path, tuple(written), tuple(skipped), self._notes)

    def _write(self, name: str, copy: Path, ledger: Ledger) -> bool:
        """False if another run finished this copy meanwhile."""
        staged = self._stage / "next"
        staged.mkdir()
        with ExitStack() as marked:
            receipts = {part: marked.enter_context(copier.marked(name)) for part, copier in self._copiers.items()}
            self._copy.save(staged / "copy")
            signature = manifest.sign(self._copy, staged / "copy", self._key, self._digests)
        (staged / "signature").write_bytes(signature)
        (staged / "receipt").write_bytes(Receipt.of_parts(self._key, receipts).data)
        sync_all(staged)
        issued = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        digest = f"sha256:{hashlib.sha256(signature).hexdigest()}"
        row, files = (
            Row(name, f"copies/{copy.name}", self.model, digest, key_label(self._key), issued),
            _files(copy, ledger),
        )
        with ledger.locked():
            earlier = ledger.rows.get(name)
            if earlier and earlier.digest.lower() != digest:
                raise InputError(
                    f"{name!r} was issued a different copy before: the model's other files have changed since"
                )
            if not earlier and os.path.lexists(copy):
                raise InputError(f"{copy} exists, but the ledger has no row for it: move it away")
            fresh = not (earlier and all(path.exists() for path in files.values()))
            for kind, path in files.items():  # the copy last: it never exists without its receipt and its row
                if kind == "signature" and not earlier:
                    ledger.append(row)
                if not earlier or not path.exists():
                    path.parent.mkdir(exist_ok=True)
                    publish(staged / kind, path)
        shutil.rmtree(staged)
        return fresh


def file_name(key: Key, licensee: str) -> str:
    """Safe on every file system, and distinct for distinct names."""
    letters = unicodedata.normalize("NFKD", licensee).encode("ascii", "ignore").decode().lower()
    words = "-".join(re.findall(r"[a-z0-9]+", letters))[:40].rstrip("-")
    return f"{words or 'licensee'}-{key.derive('file name', licensee.encode()).hex()[:16]}"


def _files(copy: Path, ledger: Ledger) -> dict[str, Path]:
    return {"receipt": receipt_path(ledger.path, copy.name), "signature": manifest.signature_path(copy), "copy": copy}


def _rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _own_device(device: str | None) -> str | None:
    return f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" and "LOCAL_RANK" in os.environ else device
