"""Gives the original back, bit for bit."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from srdw_fast.errors import RestoreError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks import hiding, names, patches
from srdw_fast.marks.seal import sealing
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.applying import interrupts
from srdw_fast.protection.readers.seal import check_seal
from srdw_fast.protection.receipt import Contents, Receipt
from srdw_fast.protection.record import model_digest, tensor_digests, undo
from srdw_fast.protection.verifying import examine
from srdw_fast.stored.directory import Directory
from srdw_fast.stored.record import Patch, Record

_TRIAL_BYTES = 1 << 24  # copied at a time; a larger tensor is copied alone


@collector.paused()
def restore(model: Any, key: Key, receipt: Receipt | PathLike | None = None) -> None:
    """`sf.restore` for a model in memory."""
    weights, contents = Weights.of(model), None if receipt is None else Receipt.of(receipt).open(key)
    with weights.writing() as entries:
        restoration = Restoration(entries, checked(key), contents)
        restoration.rehearse()
        with interrupts.deferred():
            restoration.apply()


class Restoration:
    """Refuses, when it is made, a model that cannot be restored."""

    def __init__(self, source: Sequence[Entry], key: Key, receipt: Contents | None) -> None:
        entries = names.in_order(source)[0]
        sealed = check_seal(entries, key, receipt.directory if receipt else None, None)
        if not (sealed.directory and sealed.restorable):
            raise _refusal(entries, key, receipt.directory if receipt else None)
        self._key, self._directory = key, sealed.directory
        # Equal copies of a tensor answer to one number, so each further copy goes in a further layer.
        self._layers: list[dict[int, Entry]] = [{}]
        for number, index in sorted(sealed.inspection.matches):
            if number in self._layers[-1]:
                self._layers.append({})
            next(layer for layer in self._layers if number not in layer)[number] = entries[index]
        self.entries = list(self._layers[0].values())
        self._exponents: hiding.Moves = {}
        if location := self._directory.record:
            data, self._exponents = hiding.recover(self.entries, self._directory.grids, key, location)
            self.record = Record.from_bytes(data, self._directory)
        elif receipt:
            self.record = receipt.record
        else:
            raise RestoreError(
                "this model had no room to hide its record, so restoring it needs its receipt: give --receipt, which "
                "is OUTPUT.receipt after protect, or in receipts/ after issue"
            )

    def rehearse(self) -> None:
        digests = []
        for batch in self._batches():
            copies = {number: entry.copy() if number in self._changed else entry for number, entry in batch.items()}
            self._undo(copies)
            digests += tensor_digests(list(copies.values()), self._key)
        self._check(digests)

    def apply(self) -> None:
        for layer in self._layers:
            self._undo(layer)

    def apply_and_check(self) -> None:
        """For a temporary file, which is its own rehearsal."""
        self.apply()
        self._check(tensor_digests(self.entries, self._key))

    def edited_values(self) -> dict[str, Patch]:
        """The values that `protect` was asked to write, by plain name, without what the seal then did to them."""
        found = {}
        for number, old in self.record.edits.items():
            copy = {number: self.entries[number].copy()}
            sealing.undo(copy, self._key, self._directory, self.record.displaced)
            found[self.entries[number].name] = patches.read(copy, {number: old.indices})[number]
        return found

    def _undo(self, tensors: dict[int, Entry]) -> None:
        undo(self.record, tensors, self._key, self._directory, self._exponents)

    @cached_property
    def _changed(self) -> set[int]:
        record = self.record
        windows = [*record.displaced.lodged, *(move.window for move in (record.scales.moves if record.scales else ()))]
        return {*self._directory.grids, *record.edits, *record.pushes, *(window.number for window in windows)}

    def _check(self, digests: list[bytes]) -> None:
        if model_digest(digests) != self.record.digest:
            raise RestoreError("taking the marks off did not give the original's digest")

    def _batches(self) -> Iterator[dict[int, Entry]]:
        batch: dict[int, Entry] = {}
        size = 0
        for number, entry in enumerate(self.entries):
            if batch and size + entry.nbytes > _TRIAL_BYTES:
                yield batch
                batch, size = {}, 0
            batch[number], size = entry, size + entry.nbytes
        yield batch


def _refusal(entries: Sequence[Entry], key: Key, receipt: Directory | None) -> RestoreError:
    report = examine(entries, key, receipt).report
    if not report.owned:
        return RestoreError("cannot restore: this model bears no mark under this key")
    real = [change for change in report.changes if change.kind != "renamed"]
    where = f" ({real[0].tensor!r} is {real[0].kind}; {len(real):,} in all)" if real else ""
    return RestoreError(
        f"cannot restore: the model has changed since it was protected{where}; protect takes it as it is, and replaces "
        "the old mark"
    )
