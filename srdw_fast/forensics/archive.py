"""What the folder that `issue` wrote can tell of a suspect: its ledger, its receipts, and the way to the original."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from srdw_fast import progress
from srdw_fast.errors import SrdwError
from srdw_fast.forensics.examining import parts_of
from srdw_fast.keys import Key
from srdw_fast.marks import names
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.receipt import Contents, Receipt, parts_in
from srdw_fast.protection.record import model_digest, tensor_digests
from srdw_fast.release.copies.issuing import issue
from srdw_fast.release.copies.ledger import read_ledger, receipt_path
from srdw_fast.release.marking import restore_checkpoint
from srdw_fast.staging import staging
from srdw_fast.stored import origin
from srdw_fast.stored.ledger import Row

_TRIED_COPIES = 3


class Archive:
    """Anything but the ledger may have been moved or deleted since."""

    def __init__(self, ledger: Path, key: Key) -> None:
        self._ledger, self._key = ledger, key
        self.rows = {row.licensee: row for row in read_ledger(ledger, key)}

    def receipt_of(self, row: Row) -> dict[str, Contents]:
        with suppress(SrdwError, FileNotFoundError, NotADirectoryError):
            return Receipt.load(receipt_path(self._ledger, row.copy)).open_parts(self._key)
        return {}

    def any_receipt(self) -> dict[str, Contents]:
        """If all are gone, one is made again: from the model that was issued, or from a copy."""
        if found := next(filter(None, map(self.receipt_of, self.rows.values())), None):
            return found
        if not self.rows:
            return {}
        source, row = origin.read(self._ledger), next(iter(self.rows.values()))
        models = [*filter(None, [source]), *islice((copy for copy, _ in self._marked(None)), _TRIED_COPIES)]
        for model in models:
            with self._staging() as stage, suppress(SrdwError), warnings.catch_warnings(action="ignore"):
                done = issue(model, self._key, [row.licensee], stage / "release")
                if done.written[0].model == row.model.lower():
                    return parts_in(receipt_path(done.ledger, done.written[0].copy), self._key)
        return {}

    def source(self, known: dict[str, Contents]) -> Path | None:
        """The model that the receipts describe, if it still lies where it was issued."""
        path = origin.read(self._ledger)
        return path if path and self._holds(path, known) else None

    def copy_ids(self) -> dict[int, str]:
        """The licensee of each seal."""
        found: dict[int, str] = {}
        with progress.steps("read receipts", len(self.rows), "receipt") as step:
            for name, row in self.rows.items():
                step(name)
                found |= {contents.copy_id: name for contents in self.receipt_of(row).values()}
        return found

    @contextmanager
    def restored(self, known: dict[str, Contents]) -> Iterator[Path | None]:
        """The model that the receipts describe, from one of its copies."""
        with self._staging() as stage:
            copies = self._marked(origin.read(self._ledger))
            restored = (self._restored(*copy, stage / str(at)) for at, copy in enumerate(copies))
            yield next((path for path in restored if path and self._holds(path, known)), None)

    def _staging(self) -> AbstractContextManager[Path]:
        folder = self._ledger.parent
        return staging(folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir()))

    def _marked(self, source: Path | None) -> Iterator[tuple[Path, Path | None]]:
        """Each copy that is still there, with its receipt. The model that was issued may have been one too."""
        copies = ((self._ledger.parent / row.copy, receipt_path(self._ledger, row.copy)) for row in self.rows.values())
        for copy, receipt in chain(copies, [(source, Path(f"{source}.receipt"))] if source else []):
            if copy.exists():
                yield copy, receipt if receipt.exists() else None

    def _restored(self, copy: Path, receipt: Path | None, output: Path) -> Path | None:
        with suppress(SrdwError):
            restore_checkpoint(copy, self._key, output, receipt)
            return output
        return None

    def _holds(self, path: Path, known: dict[str, Contents]) -> bool:
        with suppress(SrdwError, OSError):
            parts = parts_of(path).values()
            return all(any(is_original(part, self._key, contents) for part in parts) for contents in known.values())
        return False


def is_original(weights: Weights, key: Key, contents: Contents) -> bool:
    """Whether these are, bit for bit, the weights from which the receipt's copy was made."""
    named = {name: entry for entry in names.in_order(weights.read())[0] for name in entry.names}
    found = [next((named[n] for n in item.names if n in named), None) for item in contents.directory.listings]
    entries = [entry for entry in found if entry]
    return len(entries) == len(found) and model_digest(tensor_digests(entries, key)) == contents.record.digest
