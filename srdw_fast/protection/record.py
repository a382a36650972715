"""The record: everything that the marks displaced, and how to put it back."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import hiding, patches
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.fingerprint.pattern import Slot
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.marks.patches import Patch, Patches, Tensors
from srdw_fast.marks.seal import sealing
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.hashing import hash_tiles
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import TILE_BYTES, Span
from srdw_fast.stored import packing
from srdw_fast.stored.directory import Directory
from srdw_fast.stored.schema import insist
from srdw_fast.stored.validation import check_record

# An allowance other than the default lies in the map `notes`, under this name. A user's note of that name lies apart.
_ALLOWANCE = "srdw-fast max_change"


@dataclass(frozen=True)
class Record:
    digest: bytes  # of the original
    edits: Patches  # old values
    digits: Patches  # old values
    fingerprint: pattern.Plan | None
    displaced: sealing.Displaced
    notes: dict[str, bytes]
    max_change: float = MAX_CHANGE
    payload: bytes | None = None
    excluded: tuple[int, ...] = ()  # the tensors that the user excluded

    def undo(self, tensors: Tensors, key: Key, directory: Directory, exponents: hiding.Moves) -> None:
        """Takes the marks off some or all of an intact model's tensors, last mark first."""
        sealing.undo(tensors, key, directory, self.displaced)
        hiding.move(tensors, exponents)
        if self.fingerprint:
            kept = patches.union(patches.places_of(self.edits), patches.places_of(self.digits))
            pattern.shift(tensors, key, self.fingerprint, kept, undo=True)
        patches.write(tensors, self.digits)
        patches.write(tensors, self.edits)

    def to_bytes(self) -> bytes:
        allowance = {} if self.max_change == MAX_CHANGE else {_ALLOWANCE: repr(self.max_change).encode()}
        notes = {name: note for name, note in self.notes.items() if name != _ALLOWANCE}
        fields = {
            "digest": self.digest,
            "edits": _pack_patches(self.edits),
            "digits": _pack_patches(self.digits),
            "tags": self.displaced.tags,
            "frames": self.displaced.frames,
            "notes": dict(sorted((notes | allowance).items())),
        }
        if _ALLOWANCE in self.notes:
            fields["namesake"] = self.notes[_ALLOWANCE]
        if self.excluded:
            fields["excluded"] = sorted(set(self.excluded))
        if plan := self.fingerprint:
            least = int(plan.steps.min())
            slots = _pack_slots(plan.slots, plan.grids)
            spared = {number: _gaps(indices) for number, indices in plan.spared.items()}
            fields["fingerprint"] = (least, plan.steps - least, slots, spared, plan.has_message, plan.change)
            if plan.payload:
                steps = np.concatenate([layer.steps for layer in plan.payload])
                least, unit = int(steps.min()), int(np.gcd.reduce(steps)) or 1
                slots = _pack_slots(plan.payload[0].slots, plan.grids)
                fields["payload"] = (self.payload, least, unit, (steps - least) // unit, slots)
        return packing.pack(fields)

    @classmethod
    def from_bytes(cls, data: bytes, directory: Directory) -> "Record":
        """Reads bytes that have passed authentication."""
        fields, plan, payload = packing.unpack(data), None, None
        check_record(fields, directory)
        if "fingerprint" in fields:
            least, steps, slots, spared, has_message, change = fields["fingerprint"]
            plan = pattern.Plan(
                steps.astype(np.int64) + least,
                *_unpack_slots(slots),
                {number: gaps.cumsum(dtype=np.int64) for number, gaps in spared.items()},
                has_message,
                change,
            )
            if "payload" in fields:
                payload, least, unit, steps, slots = fields["payload"]
                slots, grids = _unpack_slots(slots)
                rows = (steps.astype(np.int64) * unit + least).reshape(-1, BINS)
                layers = tuple(pattern.Layer(row, slots) for row in rows)
                plan = replace(plan, grids=plan.grids | grids, payload=layers)
        edits, digits = _unpack_patches(fields["edits"]), _unpack_patches(fields["digits"])
        displaced, notes = sealing.Displaced(fields["tags"], fields["frames"]), fields["notes"]
        try:
            max_change = float(notes.pop(_ALLOWANCE, MAX_CHANGE))
        except ValueError:
            max_change = math.nan
        insist(max_change >= 0, "the record's max_change")
        if "namesake" in fields:
            notes = dict(sorted((notes | {_ALLOWANCE: fields["namesake"]}).items()))
        excluded = tuple(fields.get("excluded", ()))
        return cls(fields["digest"], edits, digits, plan, displaced, notes, max_change, payload, excluded)


def tensor_digests(entries: Sequence[Entry], key: Key) -> list[bytes]:
    """A keyed digest of each tensor's bytes."""
    blocks, start, digests = hash_tiles([Span(entry) for entry in entries], key.derive("original")).tobytes(), 0, []
    for entry in entries:
        stop = start + 32 * -(-entry.nbytes // TILE_BYTES)
        digests.append(hashlib.sha256(blocks[start:stop]).digest())
        start = stop
    return digests


def model_digest(digests: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()


def _gaps(indices: np.ndarray) -> np.ndarray:
    return np.diff(indices, prepend=0)


def _pack_slots(slots: dict[int, Slot], grids: dict[int, str]) -> dict[int, Any]:
    return {number: (slot.rank, slot.weight, grids[number]) for number, slot in slots.items()}


def _unpack_slots(fields: dict[int, Any]) -> tuple[dict[int, Slot], dict[int, str]]:
    slots = {number: Slot(rank, weight) for number, (rank, weight, _) in fields.items()}
    return slots, {number: grid for number, (_, _, grid) in fields.items()}


def _pack_patches(found: Patches) -> dict[int, Any]:
    return {number: (_gaps(patch.indices), patch.patterns) for number, patch in found.items()}


def _unpack_patches(fields: dict[int, Any]) -> Patches:
    return {number: Patch(gaps.cumsum(dtype=np.int64), patterns) for number, (gaps, patterns) in fields.items()}
