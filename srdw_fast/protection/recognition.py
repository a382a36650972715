"""Reads the fingerprint in every way that what is known of the marked model allows, and keeps the best reading."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import chance, codes, fingerprint
from srdw_fast.marks.directory import Directory
from srdw_fast.marks.fingerprint import Reading, Slot
from srdw_fast.marks.hosts import find_hosts, is_large
from srdw_fast.matching import alignment, placement
from srdw_fast.matching.sketches import Sketch
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.transfers import to_matrix
from srdw_fast.protection.report import Evidence, Match


@dataclass(frozen=True)
class Known:
    """One of the original's matrices that hold the fingerprint."""

    name: str
    slot: Slot
    sketch: Sketch

    @property
    def share(self) -> int:
        return self.slot.weight**2 * self.sketch.shape[0] * self.sketch.shape[1]

    def to_row(self) -> tuple[Any, ...]:
        return self.name, self.slot.rank, self.slot.weight, self.sketch.shape, self.sketch.signs

    @classmethod
    def from_row(cls, row: list[Any]) -> "Known":
        name, rank, weight, (rows, columns), signs = row
        return cls(name, Slot(rank, weight), Sketch((rows, columns), signs))


@dataclass(frozen=True)
class Reference:
    """What a receipt or the original tells of the marked model, apart from the key."""

    matrices: dict[int, Known] = field(default_factory=dict)
    original: Sequence[Entry] | None = None  # in natural order; it numbers the matrices

    @property
    def whole(self) -> int:
        return sum(known.share for known in self.matrices.values())

    def coverage_of(self, entries: Sequence[Entry]) -> float:
        found = sum(share * self.matrices[number].share for number, _, _, share, _ in _located(entries, self))
        return found / (self.whole or 1)

    @classmethod
    def of_original(cls, entries: Sequence[Entry]) -> "Reference":
        hosts = find_hosts(entries)
        return cls(sketched(entries, {n: s for n, s in fingerprint.slots(entries).items() if n in hosts}), entries)


@dataclass(frozen=True)
class Recognition:
    evidence: Evidence
    sums: np.ndarray  # of the best reading
    blind: Reading
    matches: tuple[Match, ...]
    coverage: float | None


def sketched(entries: Sequence[Entry], slots: Mapping[int, Slot]) -> dict[int, Known]:
    return {number: Known(entries[number].name, slot, Sketch.of(entries[number])) for number, slot in slots.items()}


def recognise(entries: Sequence[Entry], key: Key, directory: Directory | None, reference: Reference) -> Recognition:
    blind = fingerprint.read(entries, key, fingerprint.slots(entries))
    readings = {f"over {len(blind.slots):,} matrices": blind.sums}
    if directory and (named := fingerprint.slots_by_name(entries, blind.slots, directory)) != blind.slots:
        readings[f"over {len(named):,} matrices, found by name"] = fingerprint.read(entries, key, named).sums
    matches, coverage = list[Match](), None
    if reference.matrices:
        sums, own, shares = np.zeros(BINS, np.int64), np.zeros(BINS, np.int64), {}
        for number, found, same_part, share, how in _located(entries, reference):
            known = reference.matrices[number]
            sums += _read(found, key, known.slot)
            own += 0 if same_part is None else _read(same_part, key, known.slot)
            shares[number] = share * known.share
            matches += [Match(tensor, known.name, way) for tensor, way in how]
        coverage = sum(shares.values()) / reference.whole
        detail = f"over {len(shares):,} matrices, found by content"
        readings[detail] = sums
        if reference.original:
            # A full fingerprint cancels the whole original's reading, and each matrix bears its share of that.
            whole = fingerprint.read(reference.original, key, fingerprint.slots(reference.original)).sums
            readings[f"{detail}, less the original's"] = sums - own
            readings[f"{detail}, against the original"] = sums - own + np.rint(coverage * whole).astype(np.int64)
    pilot = codes.pilot(key, "fingerprint")
    scores = {detail: chance.correlation(sums[fingerprint.PILOT], pilot) for detail, sums in readings.items()}
    best = min(scores, key=lambda detail: scores[detail][1])
    evidence = Evidence("fingerprint", chance.among(scores[best][1], len(scores)), f"z = {scores[best][0]:.1f} {best}")
    return Recognition(evidence, readings[best], blind, tuple(matches), coverage)


_Matrix = Entry | np.ndarray


def _located(
    entries: Sequence[Entry], reference: Reference
) -> Iterator[tuple[int, _Matrix, _Matrix | None, float, list[tuple[str, str]]]]:
    """For each matrix found: its number, its values as the original lay, the same part of the original if that is at
    hand, how much of it was found, and where and how."""
    original = reference.original
    aligned = alignment.align(entries, original) if original else {}
    rest = {number: known.sketch for number, known in reference.matrices.items() if number not in aligned}
    placed = placement.place([entry for entry in entries if is_large(entry) and min(entry.matrix) > 1], rest)
    for number, known in reference.matrices.items():
        shape = known.sketch.shape
        if original and (found := aligned.get(number)):
            restored = found.restored(to_matrix(original[number]))
            yield number, restored, original[number], 1.0, [(found.source.name, found.how())]
        elif pieces := placed.get(number):
            how = [(piece.source.name, piece.how(shape)) for piece in pieces]
            untouched = how[0][1] == "whole"
            same_part = None
            if original:
                own = [placement.Piece(original[number], False, p.rows, p.columns, (0, 0)) for p in pieces]
                same_part = placement.assemble(shape, own)
            share = min(1.0, sum(piece.count for piece in pieces) / (shape[0] * shape[1]))
            yield number, pieces[0].source if untouched else placement.assemble(shape, pieces), same_part, share, how


def _read(matrix: _Matrix, key: Key, slot: Slot) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        matrix = Entry.of_array("found", "float32", matrix.shape, 4, np.ascontiguousarray(matrix, np.float32))
    return fingerprint.read([matrix], key, {0: slot}).sums
