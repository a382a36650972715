"""One product that was issued, and whether a suspect that bears a licensee's codes came from it."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from srdw_fast.files import PathLike
from srdw_fast.forensics import kinship
from srdw_fast.forensics.archive import Archive
from srdw_fast.forensics.decoding import Decoder, spellings
from srdw_fast.forensics.examining import parts_of
from srdw_fast.keys import Key
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.readers import low_rank
from srdw_fast.protection.receipt import Contents
from srdw_fast.protection.verifying import Findings


class Product(ExitStack):
    """What is worked out from a ledger serves every suspect. Closing it removes an original that had to be restored."""

    def __init__(self, ledger: PathLike | Iterable[str], key: Key) -> None:
        super().__init__()
        self.key, self.archive, self.issued = key, None, dict[str, Contents]()
        if isinstance(ledger, str | os.PathLike):
            self.archive = Archive(Path(ledger), key)
            self.issued, ledger = self.archive.any_receipt(), self.archive.rows
        self.decoder = Decoder(key, ledger)
        self.unconfirmed = False  # whether the last answer of `made` had to do without the original

    @cached_property
    def original(self) -> Path | None:
        if not (self.archive and self.issued):
            return None
        return self.archive.source(self.issued) or self.enter_context(self.archive.restored(self.issued))

    @cached_property
    def copy_ids(self) -> dict[int, str]:
        return self.archive.copy_ids() if self.archive else {}

    def made(self, weights: Weights, found: Findings, licensee: str, described: bool) -> bool:
        """Whether a part that bears a licensee's codes came from this product. `described` says that it was read by
        this product's receipt."""
        self.unconfirmed = bool(self.archive and not self.issued)
        if not self.archive:
            return True
        row, sealed = self.archive.rows[licensee], found.sealed
        directory = (
            sealed.directory if sealed.restorable or 2 * sealed.inspection.valid > sealed.inspection.tried else None
        )
        # Beside tensors that it does not list, a seal may be a decoy.
        decoy = any(change.kind == "added" for change in sealed.inspection.changes)
        stated = directory and not decoy and directory.message in spellings(licensee)
        if directory and stated and (own := self.archive.receipt_of(row)):
            return directory.copy_id in {contents.copy_id for contents in own.values()}
        if not self.issued:
            inventory = directory and directory.inventory
            return not inventory or row.model.lower().startswith(f"model:{inventory.model.hex()}")
        if low_rank.shows_in(found.report) and described:
            return True
        related = described and bool(found.recognition.coverage)
        related = related or any(kinship.descends(weights, contents) for contents in self.issued.values())
        return related and not self._of_a_sister(weights, licensee)

    def is_described_by(self, receipt: dict[str, Contents]) -> bool:
        digests = {contents.record.digest for contents in self.issued.values()}
        return all(contents.record.digest in digests for contents in receipt.values())

    def _of_a_sister(self, weights: Weights, licensee: str) -> bool:
        contents = self.issued[like := kinship.likest(weights, self.issued)]
        original = self._originals.get(like) or next(iter(self._originals.values()), None)
        self.unconfirmed = not original
        return bool(
            original and kinship.planned_elsewhere(weights, original, self.key, licensee.encode(), contents.record)
        )

    @cached_property
    def _originals(self) -> dict[str, Weights]:
        return parts_of(self.original) if self.original else {}
