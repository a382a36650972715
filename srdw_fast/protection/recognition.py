"""Reads the fingerprint in every way that what is known of the marked model allows, and keeps the best reading."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import chance, codes
from srdw_fast.marks.bearers.choosing import find_varied, is_large
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.fingerprint.pattern import Reading, Slot
from srdw_fast.matching import alignment, placement
from srdw_fast.matching.sketches import Sketch
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.readability import is_readable
from srdw_fast.protection.report import Evidence, Match
from srdw_fast.stored.directory import Directory

MIN_COVERAGE = 0.2  # with less of the fingerprint in view, even a marked model may not reach the threshold
_MOST = 0.5  # of the fingerprint and of its matrices must be in view, if the rest of the suspect cannot be read
_MIN_ECHO, _MIN_RESEMBLANCE = 0.25, 0.7  # cosines between readings; by chance they are about 0.03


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
    """What a receipt or the original tells of the marked model."""

    matrices: dict[int, Known]
    unmarked: np.ndarray  # the original's own reading, or its signs
    original: Sequence[Entry] | None = None  # in natural order; it numbers the matrices
    earlier: "Reference | None" = None  # the same original as release 0.2.0 placed it, if that differs

    @classmethod
    def of_original(cls, entries: Sequence[Entry], key: Key) -> "Reference":
        varied, ways = find_varied(entries), pattern.placements(entries)

        def placed(slots: dict[int, Slot]) -> Reference:
            matrices = sketched(entries, {number: slot for number, slot in slots.items() if number in varied})
            return cls(matrices, pattern.read(entries, key, slots).sums, entries)

        earlier = ways.get(pattern.BY_SHAPE)
        return replace(placed(ways[""]), earlier=placed(earlier) if earlier else None)


@dataclass(frozen=True)
class Comparison:
    """A reading of the reference's matrices as they lie in the suspect."""

    sums: np.ndarray
    own: np.ndarray  # of the same parts of the original, if that is at hand
    matches: tuple[Match, ...]
    coverage: float


@dataclass(frozen=True)
class Recognition:
    evidence: Evidence
    sums: np.ndarray  # of the best reading
    blind: Reading
    matches: tuple[Match, ...] = ()
    coverage: float | None = None
    reads_as_original: bool = False  # so the weights were read as the mark was written, and no mark means none


def sketched(entries: Sequence[Entry], slots: Mapping[int, Slot]) -> dict[int, Known]:
    return {n: Known(entries[n].name, slot.unmasked, Sketch.of(entries[n])) for n, slot in slots.items()}


def recognise(
    entries: Sequence[Entry], key: Key, directory: Directory | None, references: Sequence[Reference]
) -> Recognition:
    ways = pattern.placements(entries)
    blind = pattern.read(entries, key, ways[""])
    if directory:
        named = pattern.slots_by_name(entries, ways.get(pattern.BY_SHAPE, blind.slots), directory)
        ways |= {} if named in ways.values() else {", found by name": named}
    readings = [(f"over {len(blind.slots):,} matrices", blind.sums)]
    # Once the message reads, the other placements can add nothing. They count as tried all the same.
    unread = len(ways) - 1
    if unread and codes.decode(key, blind.sums[pattern.MESSAGE]) is None:
        for words, slots in list(ways.items())[1:]:
            readings.append((f"over {len(slots):,} matrices{words}", pattern.read(entries, key, slots).sums))
        unread = 0
    references = [way for reference in references for way in (reference, reference.earlier) if way and way.matrices]
    compared = [(compare(entries, key, reference), reference) for reference in references]
    for found, reference in compared:
        detail = f"over {len({match.original for match in found.matches}):,} matrices, found by content"
        readings.append((detail, found.sums))
        if reference.original:
            # A full fingerprint cancels the whole original's reading, and each matrix bears its share of that.
            cancelled = np.rint(found.coverage * reference.unmarked).astype(np.int64)
            readings.append((f"{detail}, less the original's", found.sums - found.own))
            readings.append((f"{detail}, against the original", found.sums - found.own + cancelled))
    pilot = codes.pilot(key, "fingerprint")
    scored = ((*chance.correlation(sums[pattern.PILOT], pilot), detail, sums) for detail, sums in readings)
    score, log10_p, detail, sums = min(scored, key=lambda item: item[1])
    evidence = Evidence("fingerprint", chance.among(log10_p, len(readings) + unread), f"z = {score:z.1f} {detail}")
    if not compared:
        return Recognition(evidence, sums, blind)
    found, reference = max(compared, key=lambda item: item[0].coverage)
    alike = found.coverage >= MIN_COVERAGE and _cosine(found.sums, reference.unmarked) >= _MIN_ECHO
    # An embedding alone can be much of a small model's fingerprint, so the matrices are counted as well.
    share = min(found.coverage, len({match.original for match in found.matches}) / len(reference.matrices))
    alike = alike and (share > _MOST or is_readable(entries))
    return Recognition(evidence, sums, blind, found.matches, found.coverage, alike)


def compare(entries: Sequence[Entry], key: Key, reference: Reference, trusted: bool = True) -> Comparison:
    """Unless the original is `trusted`, none of its values stand in for units that do not fit."""
    theirs, ours, covered, matches = _Reader(key), _Reader(key), 0.0, []
    for number, found, same_part, share, how in _located(entries, reference, trusted):
        known = reference.matrices[number]
        theirs.add(found, known.slot)
        if same_part is not None:
            ours.add(same_part, known.slot)
        covered += share * known.share
        matches += [Match(tensor, known.name, way) for tensor, way in how]
    coverage = covered / (sum(known.share for known in reference.matrices.values()) or 1)
    return Comparison(theirs.sums(), ours.sums(), tuple(matches), coverage)


def resembles(entries: Sequence[Entry], original: Sequence[Entry]) -> bool:
    """Whether magnitudes agree too, and not just signs: then a mark in either model is also in the other.

    Readings under a fresh key are a random sample of the magnitudes that no forger can prepare for.
    """
    key = Key.generate()
    found = compare(entries, key, Reference.of_original(original, key), trusted=False)
    return found.coverage >= MIN_COVERAGE and _cosine(found.sums, found.own) >= _MIN_RESEMBLANCE


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    one, other = one.astype(np.float64), other.astype(np.float64)
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


_Matrix = Entry | np.ndarray


def _located(
    entries: Sequence[Entry], reference: Reference, trusted: bool
) -> Iterator[tuple[int, _Matrix, _Matrix | None, float, list[tuple[str, str]]]]:
    """For each matrix found: its number, its values as the original lay, the same part of the original if that is at
    hand, how much of it was found, and where and how."""
    original = reference.original
    aligned = alignment.align(entries, original, reference.matrices) if original else {}
    rest = {number: known.sketch for number, known in reference.matrices.items() if number not in aligned}
    placed = placement.place([entry for entry in entries if is_large(entry) and min(entry.matrix) > 1], rest)
    for number, known in reference.matrices.items():
        shape = known.sketch.shape
        if original and (found := aligned.get(number)):
            restored = found.restored(original[number], trusted)
            yield number, restored, original[number], 1.0, [(found.source.name, found.how())]
        elif pieces := placed.get(number):
            how = [(piece.source.name, piece.how(shape)) for piece in pieces]
            untouched = how[0][1] == "whole"
            same_part: _Matrix | None = original[number] if original and untouched else None
            if original and not untouched:
                own = [placement.Piece(original[number], False, p.rows, p.columns, (0, 0)) for p in pieces]
                same_part = placement.assemble(shape, own)
            share = min(1.0, sum(piece.count for piece in pieces) / (shape[0] * shape[1]))
            yield number, pieces[0].source if untouched else placement.assemble(shape, pieces), same_part, share, how


class _Reader:
    """Adds up readings. Matrices that lie in a model wait for one launch; a rebuilt one is read at once, and let go."""

    def __init__(self, key: Key) -> None:
        self._key, self._sums = key, np.zeros(BINS, np.int64)
        self._entries, self._slots = list[Entry](), list[Slot]()

    def add(self, matrix: _Matrix, slot: Slot) -> None:
        if isinstance(matrix, Entry):
            self._entries.append(matrix)
            self._slots.append(slot)
            return
        entry = Entry.of_array("found", "float32", matrix.shape, 4, np.ascontiguousarray(matrix, np.float32))
        self._sums += pattern.read([entry], self._key, {0: slot}).sums

    def sums(self) -> np.ndarray:
        return self._sums + pattern.read(self._entries, self._key, dict(enumerate(self._slots))).sums
