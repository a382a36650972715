"""The record: everything that the marks displaced. It is checked before any of it reaches a kernel.

Its version is the directory's. A field that earlier readers may pass over is optional, and needs no new version.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.stored import packing
from srdw_fast.stored.directory import LOW_RANK_VERSION, SCALES_VERSION, Directory, Layout
from srdw_fast.stored.low_rank import PUSH, Push
from srdw_fast.stored.plan import Layer, Places, Plan, Slot
from srdw_fast.stored.scales import LODGED, SHIFT, Lodged, Shift, lodged_from_rows, lodged_to_rows
from srdw_fast.stored.schema import COUNT, Fields, fits, insist

# An allowance other than the implied one is stored in the map `notes`, under this name.
# So a user's note of the same name is stored apart, in the field `namesake`.
_ALLOWANCE = "srdw-fast max_change"
_IMPLIED_ALLOWANCE = 0.04
WEIGHT, _STEP = range(1025), range(-(1 << 31), 1 << 31)
_SLOTS = {COUNT: (COUNT, WEIGHT, str)}
_PATCHES = {COUNT: (np.ndarray, np.ndarray)}
_RECORD = Fields(
    {
        "digest": bytes,
        "edits": _PATCHES,
        "digits": _PATCHES,
        "tags": {COUNT: bytes},
        "frames": {COUNT: bytes},
        "notes": {str: bytes},
    },
    {
        "fingerprint": (_STEP, np.ndarray, _SLOTS, {COUNT: np.ndarray}, bool, float),
        "payload": (bytes, _STEP, _STEP, np.ndarray, _SLOTS),
        "excluded": [COUNT],
        "namesake": bytes,
        "min_change": float,
        "scales": SHIFT,
        "lodged": LODGED,
        "low rank": ({COUNT: PUSH}, {COUNT: np.ndarray}),
    },
)


class Patch(NamedTuple):
    indices: np.ndarray  # increasing, flat
    patterns: np.ndarray  # uint64


Patches = dict[int, Patch]


@dataclass(frozen=True)
class Displaced:
    """The low bits that the seal overwrites, by tensor."""

    tags: dict[int, bytes]
    frames: dict[int, bytes]
    lodged: Lodged = field(default_factory=dict)  # by frames in scales


@dataclass(frozen=True)
class Record:
    digest: bytes  # of the original
    edits: Patches  # old values
    digits: Patches  # old values
    fingerprint: Plan | None
    displaced: Displaced
    notes: dict[str, bytes]
    max_change: float = _IMPLIED_ALLOWANCE
    payload: bytes | None = None
    excluded: tuple[int, ...] = ()  # the tensors that the user excluded
    pushes: dict[int, Push] = field(default_factory=dict)  # of the low-rank pattern
    unpushed: Places = field(default_factory=dict)  # the weights that it spared
    scales: Shift | None = None
    min_change: float = 0.0

    def to_bytes(self) -> bytes:
        allowance = {} if self.max_change == _IMPLIED_ALLOWANCE else {_ALLOWANCE: repr(self.max_change).encode()}
        notes = {name: note for name, note in self.notes.items() if name != _ALLOWANCE}
        fields: dict[str, Any] = {
            "digest": self.digest,
            "edits": _pack_patches(self.edits),
            "digits": _pack_patches(self.digits),
            "tags": self.displaced.tags,
            "frames": self.displaced.frames,
            "notes": dict(sorted((notes | allowance).items())),
        }
        if _ALLOWANCE in self.notes:
            fields["namesake"] = self.notes[_ALLOWANCE]
        if self.min_change:
            fields["min_change"] = self.min_change
        if self.excluded:
            fields["excluded"] = sorted(set(self.excluded))
        if self.pushes:
            rows = {number: push.to_row() for number, push in self.pushes.items()}
            fields["low rank"] = (rows, {number: _gaps(indices) for number, indices in self.unpushed.items()})
        if self.scales:
            fields["scales"] = self.scales.to_row()
        if self.displaced.lodged:
            fields["lodged"] = lodged_to_rows(self.displaced.lodged)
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
        _check(fields, directory)
        if "fingerprint" in fields:
            least, steps, slots, spared, has_message, change = fields["fingerprint"]
            plan = Plan(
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
                layers = tuple(Layer(row, slots) for row in rows)
                plan = replace(plan, grids=plan.grids | grids, payload=layers)
        edits, digits = _unpack_patches(fields["edits"]), _unpack_patches(fields["digits"])
        lodged = lodged_from_rows(fields.get("lodged", []), directory)
        displaced, notes = Displaced(fields["tags"], fields["frames"], lodged), fields["notes"]
        try:
            max_change = float(notes.pop(_ALLOWANCE, _IMPLIED_ALLOWANCE))
        except ValueError:
            max_change = math.nan
        min_change = fields.get("min_change", 0.0)
        insist(0 <= min_change <= max_change, "the record's max_change")
        if "namesake" in fields:
            notes = dict(sorted((notes | {_ALLOWANCE: fields["namesake"]}).items()))
        excluded = tuple(fields.get("excluded", ()))
        pushed = _unpack_pushes(directory, *fields["low rank"]) if "low rank" in fields else ({}, {})
        scales = Shift.from_row(fields["scales"], directory) if "scales" in fields else None
        options = max_change, payload, excluded
        return cls(fields["digest"], edits, digits, plan, displaced, notes, *options, *pushed, scales, min_change)


def _check(fields: Any, directory: Directory) -> None:
    insist(fits(fields, _RECORD), "the record")
    insist(directory.version >= SCALES_VERSION or not fields.keys() & {"scales", "lodged"}, "the record")
    floats = {number: item.layout for number, item in enumerate(directory.listings) if item.layout.dtype in FORMATS}
    bearers = {number: floats[number] for number in directory.grids}
    for number, (gaps, patterns) in (*fields["edits"].items(), *fields["digits"].items()):
        insist(_inside(gaps, floats.get(number)) and len(gaps) == len(patterns), "the record of old values")
    tags = all(n in bearers and len(old) == 8 * bearers[n].blocks for n, old in fields["tags"].items())
    frames = all(n in bearers and 16 * len(old) <= bearers[n].count for n, old in fields["frames"].items())
    insist(tags and frames, "the record of the seal")
    excluded = [*fields.get("excluded", ()), len(directory.listings)]
    insist(all(left < right for left, right in pairwise(excluded)), "the record of excluded tensors")
    if "fingerprint" in fields:
        _, steps, slots, spared, *_ = fields["fingerprint"]
        inside = all(_inside(gaps, bearers.get(number)) for number, gaps in spared.items())
        insist(len(steps) == BINS and inside and _on_bearers(slots, bearers), "the record of the fingerprint")
    if "payload" in fields:
        *_, steps, slots = fields["payload"]
        insist(
            len(steps) % BINS == 0 and len(steps) <= 64 * BINS and _on_bearers(slots, bearers),
            "the record of the payload",
        )


def _inside(gaps: np.ndarray, layout: Layout | None) -> bool:
    """Whether the gaps lead to increasing indices of that tensor. Their sum in integers could wrap."""
    return layout is not None and bool(gaps[1:].all()) and float(gaps.sum(dtype=np.float64)) < layout.count


def _on_bearers(slots: dict[int, list[Any]], bearers: dict[int, Layout]) -> bool:
    return all(number in bearers and grid == bearers[number].grid for number, (_, _, grid) in slots.items())


def _unpack_pushes(directory: Directory, rows: dict[int, Any], gaps: dict[int, Any]) -> tuple[dict[int, Push], Places]:
    layouts = {number: item.layout for number, item in enumerate(directory.listings) if number in rows}
    inside = len(layouts) == len(rows) and all(_inside(own, layouts.get(number)) for number, own in gaps.items())
    insist(inside and directory.version >= LOW_RANK_VERSION, "the record of the low-rank pattern")
    pushes = {number: Push.from_row(row, layouts[number]) for number, row in rows.items()}
    return pushes, {number: own.cumsum(dtype=np.int64) for number, own in gaps.items()}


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
