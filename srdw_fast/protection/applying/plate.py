"""Works out each copy's marks before any is written: edits, digits, fingerprint, other patterns, record and seal."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from srdw_fast.errors import InputError, NoRoomError
from srdw_fast.keys import Key
from srdw_fast.marks import codes, digits, hiding, patches
from srdw_fast.marks.fingerprint import pattern, payloads, planning
from srdw_fast.marks.fingerprint.shifting import Shifter
from srdw_fast.marks.low_rank import pattern as low_rank
from srdw_fast.marks.pieces import Piece, Proof, sheet_of, were_read
from srdw_fast.marks.scales import pattern as scales
from srdw_fast.marks.seal import sealing
from srdw_fast.ops import collector
from srdw_fast.ops.pressing import Sheet, Tagging, press
from srdw_fast.ops.shifts import Shift, Sparse
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.entry import Entry, is_unstacked
from srdw_fast.ops.tensors.transfers import fill
from srdw_fast.progress import Step
from srdw_fast.protection import record as records
from srdw_fast.protection.applying.original import Original, renumbering
from srdw_fast.protection.receipt import Receipt
from srdw_fast.stored import packing
from srdw_fast.stored.directory import (
    LOW_RANK_VERSION,
    PAYLOAD_VERSION,
    SCALES_VERSION,
    STACKS_VERSION,
    VERSION,
    Directory,
)
from srdw_fast.stored.inventory import Inventory
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.receipt import fields_of, with_projections
from srdw_fast.stored.record import Patch, Patches, Record

Extras = tuple[dict[str, bytes], dict[str, bytes]]  # the record's notes, and the receipt's attachments


@dataclass(frozen=True)
class Draft:
    """One copy: its receipt, and all that the press needs to make any piece of it."""

    receipt: Receipt
    record: Record
    directory: Directory
    shift: Shift
    moves: Sparse
    frames: Sparse
    tagging: Tagging


class Plate:
    """Keeps what all copies of one original share. `sources` may hold its tensors' values elsewhere."""

    def __init__(self, original: Original, key: Key, sources: Sequence[Entry] | None = None) -> None:
        self.original, self._key, self._sources = original, key, sources or original.entries
        self._tensors = dict(enumerate(self._sources))
        self._shifter, self._version = Shifter(self._sources, original.bearers, key), _version(original)

    @collector.paused()
    def draft(
        self,
        message: bytes,
        undo: ExitStack,
        extras: Extras = ({}, {}),
        inventory: Inventory | None = None,
        step: Step = lambda _: None,
    ) -> Draft:
        """It only reads, unless the original `is_written`: closing `undo` then takes back what it wrote there."""
        original, key, options = self.original, self._key, self.original.options
        if original.is_written:
            undo.callback(self._fill_copies)
        step("fingerprint")
        shift, fixed, record = self._patterns(message, undo)

        step("record")
        chunks = sorted(options.seal.chunks.items())
        identity = [original.digest, message, list(original.edits.items()), extras[0], options.seal.block_bytes, chunks]
        identity += [original.names, *original.choices]
        copy_id = key.seed("copy id", packing.plain(identity))
        if original.is_written:  # what was written decides the tags that the directory lists
            vars(self).pop("_bed", None)
            vars(self).pop("_whole", None)
        seal = self._bed.plan(shift, copy_id, message, inventory, original.holders)
        if self._version > seal.directory.version:
            seal = replace(seal, directory=replace(seal.directory, version=self._version))
        record = replace(record, displaced=seal.displaced, notes=extras[0])
        packed = record.to_bytes()
        location, moves = hiding.plan(self._sources, original.bearers, shift, fixed, key, packed)

        step("seal")
        directory, frames, tagging = self._bed.complete(
            seal, Proof(self._sources, original.bearers, shift, moves), location, undo
        )
        known = original.quantised and original.quantised.known
        sketches = known or (original.sketches if record.fingerprint else (), original.reading.sums)
        fields = with_projections(fields_of(directory, packed, extras[1], *sketches), original.projections)
        receipt = Receipt.seal(key, fields, required=location is None)
        return Draft(receipt, record, directory, shift, moves, frames, tagging)

    def print(self, draft: Draft, pieces: Sequence[Piece]) -> None:
        """Fills pieces of bearers. Each starts and ends at a block's edge."""
        self._press(draft, *self._sheet(pieces))
        were_read(pieces, self._sources)

    def print_whole(self, draft: Draft, undo: ExitStack) -> None:
        """Writes the copy into the original's own memory. Unless there are other sources, `undo` takes it off."""
        in_place = self._sources is self.original.entries
        if in_place and not self.original.is_written:
            undo.callback(self._fill_copies)
        for numbers, sheet in self._whole:
            self._press(draft, numbers, sheet)
            if in_place:
                undo.callback(self._lift, draft, numbers)
        self._fill_copies()

    def put_back(self) -> None:
        """Gives the original's memory the other sources' values again."""
        for number in self.original.bearers:
            fill(self.original.entries[number], self._sources[number])
        self._fill_copies()

    @collector.paused()
    def read_back(self, draft: Draft, printed: bool) -> None:
        """Checks that the copy reads as a verifier would read it: in memory, if it is `printed` there."""
        with traffic.together():
            sealed = self._bed.probe_later(self.original.entries, draft.directory.copy_id) if printed else lambda: True
            with traffic.at_once():
                self._read_patterns(draft, printed)
        if not sealed():
            raise InputError("the seal did not read back: is something else writing to the model?")

    def _read_patterns(self, draft: Draft, printed: bool) -> None:
        original, key, plan = self.original, self._key, draft.record.fingerprint
        summary = codes.summary(key, draft.directory.message)
        if plan and plan.has_message:
            layers = range(len(plan.layers))
            sums = [one.sums for one in self._read(layers)] if printed else self._sums(draft.shift, draft.moves)
            if codes.decode(key, sums[0][pattern.MESSAGE]) != summary:
                raise NoRoomError(
                    "the fingerprint did not read back: too few of the large matrices' weights can be moved"
                )
            if original.options.payload and payloads.decode(key, sums[1:]) != original.options.payload:
                raise NoRoomError("the payload did not read back: raise max_change, or shorten the payload")
        if original.scales and codes.decode(key, original.scales.read(key)[pattern.MESSAGE]) != summary:
            raise NoRoomError(
                "the scale pattern did not read back: too few of the groups can be moved; raise max_change"
            )

    @cached_property
    def readings(self) -> list[pattern.Reading]:
        """Each pattern's reading before the marks. It must first be asked for once the edits are made."""
        payload, known = self.original.options.payload, [] if self.original.edits else [self.original.reading]
        return known + self._read(range(len(known), 1 + (payloads.layers(len(payload)) if payload else 0)))

    def _patterns(self, message: bytes, undo: ExitStack) -> tuple[Shift, Patches, Record]:
        """How the patterns move the sources, the values that edits and digits fix, and the record so far."""
        original, key, options, tensors = self.original, self._key, self.original.options, self._tensors
        old_edits, new_digits = self._overwrite(original.edits, undo), Patches()
        limits = options.payload, options.max_change, original.has_fingerprint, options.min_change
        # The scale pattern takes the fingerprint's place, unless that has a payload to carry.
        replaced = original.scales and not options.payload
        aim = None if replaced else planning.aim(self.readings, original.bearers, key, message, *limits)
        if original.earlier or not (replaced or (aim and aim.strength == 1)):  # earlier digits must not outlast these
            new_digits = _without(digits.plan(self._sources, original.bearers, key, message), original.edits)
        old_digits = patches.read(tensors, patches.places_of(new_digits))
        fixed = patches.joined(original.edits, new_digits)
        shifted = partial(self._shifter.shift, fixed=fixed, old=patches.joined(original.edits, old_digits))
        plan, shift = shifted(aim.plan(lambda plan: self._sums(shifted(plan)[1])) if aim else None)
        record = Record(original.digest, old_edits, old_digits, plan, sealing.UNSEALED, {}, options.max_change)
        record = replace(record, payload=options.payload, excluded=original.excluded, min_change=options.min_change)
        if not (original.pushes or original.scales):
            return shift, fixed, record
        # These two patterns are worked out on the host, a tensor at a time, so they and all before them are written.
        places = patches.places_of(fixed)
        self._overwrite(new_digits, undo)
        if plan:
            pattern.shift(tensors, key, plan, places)
            undo.callback(pattern.shift, tensors, key, plan, places, undo=True)
        unpushed = low_rank.apply(tensors, key, original.pushes, message, places, undo)
        record = replace(record, pushes=original.pushes, unpushed=unpushed)
        if original.scales:
            moved = scales.apply(tensors, key, original.scales.shift(tensors, key, message, options.max_change))
            undo.callback(scales.undo, tensors, key, moved)
            record = replace(record, scales=moved)
        return self._shifter.shift(None, {}, {})[1], patches.read(tensors, places), record

    def _overwrite(self, new: Patches, undo: ExitStack) -> Patches:
        old = patches.read(self._tensors, patches.places_of(new))
        if old:
            undo.callback(patches.write, self._tensors, old)
            patches.write(self._tensors, new)
        return old

    @cached_property
    def _slots(self) -> tuple[dict[int, Slot], dict[int, Slot]]:
        """Where a verifier finds the fingerprint and a payload among all the tensors. No mark changes that."""
        everything, options = self.original.everything, self.original.options
        placed = pattern.slots(everything) if self.original.edits else self.original.placed
        return placed, payloads.slots(everything) if options.payload else {}

    def _read(self, layers: range) -> list[pattern.Reading]:
        """Those patterns in the original's memory, as it is now."""
        everything = self.original.everything
        found = [pattern.read(everything, self._key, self._slots[layer > 0], layer) for layer in layers]
        numbers = renumbering(everything, self.original.entries) if found else {}
        return [reading.renumbered(numbers) for reading in found]

    def _sums(self, shift: Shift, moves: Sparse | None = None) -> list[np.ndarray]:
        """Each pattern's bins in a copy that is not in memory."""
        proof, numbers = Proof(self._sources, self.original.bearers, shift, moves), self.original.numbers
        layers = [self._slots[layer > 0] for layer in range(len(shift.steps))]
        return proof.sums(self._key, [[(numbers[at], slot) for at, slot in own.items()] for own in layers])

    @cached_property
    def _bed(self) -> sealing.Bed:
        original = self.original
        return sealing.Bed(self._sources, original.copies, original.bearers, self._key, original.options.seal)

    def _sheet(self, pieces: Sequence[Piece]) -> tuple[list[int], Sheet]:
        return [piece.number for piece in pieces], sheet_of(pieces, self._sources, self._bed.cuts)

    @cached_property
    def _whole(self) -> list[tuple[list[int], Sheet]]:
        """A sheet for each device, so that a failure on one leaves no tensor half marked."""
        entries, numbers = self.original.entries, sorted(self.original.bearers)
        devices = dict.fromkeys(entries[number].device for number in numbers)
        return [self._sheet([Piece(n, 0, entries[n]) for n in numbers if entries[n].device == own]) for own in devices]

    def _press(self, draft: Draft, numbers: list[int], sheet: Sheet) -> None:
        press(sheet, draft.shift.of(numbers), draft.moves, draft.frames, draft.tagging)

    def _lift(self, draft: Draft, numbers: list[int]) -> None:
        """Takes off what the press wrote."""
        record = replace(draft.record, pushes={}, scales=None)
        if self.original.pushes or self.original.scales:
            record = replace(record, fingerprint=None, digits={})
        tensors, exponents = {n: self._tensors[n] for n in numbers}, hiding.undoing(self._tensors, draft.moves)
        records.undo(replace(record, edits=self.original.edits), tensors, self._key, draft.directory, exponents)

    def _fill_copies(self) -> None:
        for number, copies in self.original.copies.items():
            for copy in copies:
                fill(copy, self.original.entries[number])


def _version(original: Original) -> int:
    """The earliest format that can describe its marks."""
    needs = {
        PAYLOAD_VERSION: original.options.payload,
        LOW_RANK_VERSION: original.pushes,
        SCALES_VERSION: original.scales,
        STACKS_VERSION: any(is_unstacked(original.entries[number].shape) for number in original.bearers),
    }
    return max((version for version, needed in needs.items() if needed), default=VERSION)


def _without(found: Patches, taken: Patches) -> Patches:
    free = {n: ~np.isin(patch.indices, taken[n].indices if n in taken else ()) for n, patch in found.items()}
    return {n: Patch(patch.indices[free[n]], patch.patterns[free[n]]) for n, patch in found.items() if free[n].any()}
