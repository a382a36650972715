"""The record: everything that the marks displaced, and how to put it back."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import fingerprint, packing, patches, seal
from srdw_fast.marks import record as hiding
from srdw_fast.marks.directory import Directory
from srdw_fast.marks.patches import Patch, Patches, Tensors
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.hashing import hash_tiles
from srdw_fast.ops.table import TILE_BYTES, Span


@dataclass(frozen=True)
class Record:
    digest: bytes  # of the original
    edits: Patches  # old values
    digits: Patches  # old values
    fingerprint: fingerprint.Plan | None
    displaced: seal.Displaced
    notes: dict[str, bytes]

    def undo(self, tensors: Tensors, key: Key, directory: Directory, exponents: hiding.Moves) -> None:
        """Takes the marks off some or all of an intact model's tensors, last mark first."""
        seal.undo(tensors, key, directory, self.displaced)
        hiding.move(tensors, exponents)
        if self.fingerprint:
            kept = patches.union(patches.places_of(self.edits), patches.places_of(self.digits))
            fingerprint.shift(tensors, key, self.fingerprint, kept, undo=True)
        patches.write(tensors, self.digits)
        patches.write(tensors, self.edits)

    def to_bytes(self) -> bytes:
        fields = {
            "digest": self.digest,
            "edits": _pack_patches(self.edits),
            "digits": _pack_patches(self.digits),
            "tags": self.displaced.tags,
            "frames": self.displaced.frames,
            "notes": dict(sorted(self.notes.items())),
        }
        if plan := self.fingerprint:
            least = int(plan.steps.min())
            slots = {number: (slot.rank, slot.weight, plan.grids[number]) for number, slot in plan.slots.items()}
            spared = {number: _gaps(indices) for number, indices in plan.spared.items()}
            fields["fingerprint"] = (least, plan.steps - least, slots, spared, plan.has_message, plan.change)
        return packing.pack(fields)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Record":
        """Reads bytes that have passed authentication."""
        fields, plan = packing.unpack(data), None
        if "fingerprint" in fields:
            least, steps, slots, spared, has_message, change = fields["fingerprint"]
            plan = fingerprint.Plan(
                steps.astype(np.int64) + least,
                {number: fingerprint.Slot(rank, weight) for number, (rank, weight, _) in slots.items()},
                {number: grid for number, (_, _, grid) in slots.items()},
                {number: gaps.cumsum(dtype=np.int64) for number, gaps in spared.items()},
                has_message,
                change,
            )
        edits, digits = _unpack_patches(fields["edits"]), _unpack_patches(fields["digits"])
        return cls(
            fields["digest"], edits, digits, plan, seal.Displaced(fields["tags"], fields["frames"]), fields["notes"]
        )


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


def _pack_patches(found: Patches) -> dict[int, Any]:
    return {number: (_gaps(patch.indices), patch.patterns) for number, patch in found.items()}


def _unpack_patches(fields: dict[int, Any]) -> Patches:
    return {number: Patch(gaps.cumsum(dtype=np.int64), patterns) for number, (gaps, patterns) in fields.items()}
