"""Reads the fingerprint in every way that what is known of the marked model allows, and ranks the readings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import chance, codes
from srdw_fast.marks.bearers import samples
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, find_varied, is_large
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.fingerprint.pattern import Reading
from srdw_fast.matching import locators
from srdw_fast.matching.locators.interface import Arrangement, Matrix, Search
from srdw_fast.matching.sketches import picks, sketches_of
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.readability import is_readable
from srdw_fast.protection.report import Evidence, Match, convinces
from srdw_fast.stored.directory import Directory
from srdw_fast.stored.low_rank import Projection
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.sketch import Known

MIN_COVERAGE = 0.2  # with less of the fingerprint in view, even a marked model may not reach the threshold
_MOST = 0.5  # of the fingerprint and of its matrices must be in view, if the rest of the suspect cannot be read
_SKETCHED = 256  # matrices at a time, which limits the memory
_MIN_ECHO, _MIN_RESEMBLANCE = 0.25, 0.7  # cosines between readings; by chance they are about 0.03


@dataclass(frozen=True)
class Reference:
    """What a receipt or the original tells of the marked model."""

    matrices: dict[int, Known]
    unmarked: np.ndarray  # the original's own reading, or its signs
    original: Sequence[Entry] | None = None  # in natural order; it numbers the matrices
    earlier: "Reference | None" = None  # the same original as release 0.2.0 placed it, if that differs
    projections: tuple[Projection, ...] = ()  # a receipt's, for the low-rank pattern
    reading: Reading | None = None  # of the original; `unmarked` is its sums

    @classmethod
    def of_original(cls, entries: Sequence[Entry], key: Key) -> "Reference":
        varied, ways = find_varied(entries), pattern.placements(entries)

        def placed(slots: dict[int, Slot]) -> Reference:
            matrices = sketched(entries, {number: slot for number, slot in slots.items() if number in varied})
            reading = pattern.read(entries, key, slots)
            return cls(matrices, reading.sums, entries, reading=reading)

        earlier = ways.get(pattern.BY_SHAPE)
        return replace(placed(ways[""]), earlier=placed(earlier) if earlier else None)


@dataclass(frozen=True)
class Comparison:
    """A reading of the reference's matrices as they lie in the suspect."""

    sums: np.ndarray
    own: np.ndarray  # of the same places of the original, if that is at hand
    matches: tuple[Match, ...]
    coverage: float


@dataclass(frozen=True)
class Recognition:
    evidence: Evidence
    readings: Sequence[np.ndarray]  # the best reading's sums, and then those of the others whose pilot convinces
    blind: Reading
    matches: tuple[Match, ...] = ()
    coverage: float | None = None
    reads_as_original: bool = False  # so the weights were read as the mark was written, and no mark means none


def sketched(entries: Sequence[Entry], slots: Mapping[int, Slot]) -> dict[int, Known]:
    matrices, sketches = [entries[number] for number in slots], []
    for lot in (matrices[start : start + _SKETCHED] for start in range(0, len(matrices), _SKETCHED)):
        sketches += sketches_of(lot, samples.values_at(lot, [picks(entry.matrix)[0] for entry in lot]))
    return {n: Known(entries[n].name, slots[n].unmasked, sketch) for n, sketch in zip(slots, sketches, strict=True)}


def recognise(
    entries: Sequence[Entry],
    key: Key,
    directory: Directory | None,
    references: Sequence[Reference],
    ordinary: bool = False,
) -> Recognition:
    """If the model is likely to be `ordinary` and unchanged, one reading is tried first, and kept if it succeeds."""
    if ordinary and (quick := _of_ordinary(entries, key)):
        return quick
    ways = pattern.placements(entries)
    blind = pattern.read(entries, key, ways[""])
    search = Search(
        entries,
        ranked=[Arrangement(words, slots) for words, slots in ways.items()],
        renamable=ways.get(pattern.BY_SHAPE, blind.slots),
        ranks=pattern.ranks_by_name(directory) if directory else None,
    )
    others = [way for way in locators.arrangements(search) if way.slots != blind.slots]
    readings = [(f"over {len(blind.slots):,} matrices", blind.sums)]
    # Once the message reads, the other arrangements can add nothing. They count as tried all the same.
    unread = len(others)
    if unread and codes.decode(key, blind.sums[pattern.MESSAGE]) is None:
        for way in others:
            readings.append(
                (f"over {len(way.slots):,} matrices{way.words}", pattern.read(entries, key, way.slots).sums)
            )
        unread = 0
    references = [way for reference in references for way in (reference, reference.earlier) if way and way.matrices]
    compared = [(compare(entries, key, reference, blind=blind), reference) for reference in references]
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
    (score, log10_p, detail, best), *rest = sorted(scored, key=lambda item: item[1])
    kept = [best, *(sums for _, bound, _, sums in rest if convinces(bound))]
    evidence = Evidence("fingerprint", chance.among(log10_p, len(readings) + unread), f"z = {score:z.1f} {detail}")
    if not compared:
        return Recognition(evidence, kept, blind)
    found, reference = max(compared, key=lambda item: item[0].coverage)
    alike = found.coverage >= MIN_COVERAGE and _cosine(found.sums, reference.unmarked) >= _MIN_ECHO
    # An embedding alone can be much of a small model's fingerprint, so the matrices are counted as well.
    share = min(found.coverage, len({match.original for match in found.matches}) / len(reference.matrices))
    alike = alike and (share > _MOST or is_readable(entries))
    return Recognition(evidence, kept, blind, found.matches, found.coverage, alike)


def _of_ordinary(entries: Sequence[Entry], key: Key) -> Recognition | None:
    """Shapes alone place the matrices. It is kept only if the message's tag passes, which the pilot cannot sway."""
    numbers = [number for number, entry in enumerate(entries) if entry.count >= MIN_ELEMENTS]
    slots = {numbers[at]: slot for at, slot in pattern.slots_by_shape([entries[n] for n in numbers]).items()}
    reading = pattern.read(entries, key, slots)
    score, log10_p = chance.correlation(reading.sums[pattern.PILOT], codes.pilot(key, "fingerprint"))
    if not (convinces(log10_p) and codes.decode(key, reading.sums[pattern.MESSAGE])):
        return None
    evidence = Evidence("fingerprint", log10_p, f"z = {score:z.1f} over {len(slots):,} matrices")
    return Recognition(evidence, [reading.sums], reading)


def compare(
    entries: Sequence[Entry], key: Key, reference: Reference, trusted: bool = True, blind: Reading | None = None
) -> Comparison:
    """Unless the original is `trusted`, none of its values stand in for units that do not fit.

    `blind` is a reading of the suspect that has been made already.
    """
    large = [entry for entry in entries if is_large(entry)]
    search = Search(entries, large, wanted=reference.matrices, original=reference.original, trusted=trusted)
    theirs, ours, covered, matches = _Adder(key), _Adder(key), 0.0, {}
    for found in locators.matrices(search):
        known = reference.matrices[found.number]
        theirs.add(found.values, known.slot)
        if found.own is not None:
            ours.add(found.own, known.slot)
        covered += found.share * known.share
        matches[found.number] = [Match(tensor, known.name, how) for tensor, how in found.sources]
    coverage = covered / (sum(known.share for known in reference.matrices.values()) or 1)
    in_order = tuple(match for number in sorted(matches) for match in matches[number])
    own = ours.sums(reference.original or (), reference.reading)
    return Comparison(theirs.sums(entries, blind), own, in_order, coverage)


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


class _Adder:
    """Adds up readings. Matrices that lie in a model wait for one launch; a rebuilt one is read at once, and let go."""

    def __init__(self, key: Key) -> None:
        self._key, self._sums = key, np.zeros(BINS, np.int64)
        self._entries, self._slots = list[Entry](), list[Slot]()

    def add(self, matrix: Matrix, slot: Slot) -> None:
        if isinstance(matrix, Entry):
            self._entries.append(matrix)
            self._slots.append(slot)
            return
        entry = Entry.of_array("found", "float32", matrix.shape, 4, np.ascontiguousarray(matrix, np.float32))
        self._sums += pattern.read([entry], self._key, {0: slot}).sums

    def sums(self, model: Sequence[Entry], known: Reading | None) -> np.ndarray:
        """A `known` reading of the model serves, if it was of just the waiting matrices in their slots."""
        waiting = Counter(zip(self._entries, self._slots, strict=True))
        if known and waiting == Counter((model[number], slot) for number, slot in known.slots.items()):
            return self._sums + known.sums
        return self._sums + pattern.read(self._entries, self._key, dict(enumerate(self._slots))).sums
