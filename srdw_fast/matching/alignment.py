"""Finds units that were permuted, rescaled, removed, added or copied. It needs no knowledge of the architecture.

If the places of a matrix's columns are known, its rows can be matched, and the other way round. A network's inputs and
outputs keep their order, and each order found is tried on the other matrices with a side of that length, so the
solution spreads from layer to layer.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from srdw_fast import progress
from srdw_fast.matching import units
from srdw_fast.matching.rebuilding import Alignment
from srdw_fast.matching.sheets import MIN_SIDE, Face, Sheet, across, faces_of, has_units
from srdw_fast.matching.units import Order
from srdw_fast.ops.tensors.entry import Entry

MAX_UNITS = 32768  # a longer side is a vocabulary, whose order is fixed
_MIN_CLARITY = 0.3
_GLANCE = 32  # places of each unit that show whether it has moved
_STRAYS, _SLIGHT = 0.02, 0.1  # the share of units that may disagree, and a relative change that needs no fitting
_ROUNDING = 0.35  # the same for a quantised matrix: fitting cannot remove its noise, and would need all of it in memory
_NOISE = 0.15  # scales that explain no more of the error are not worth fitting; noise alone lets them explain 0.05
_MIN_PAIRED = 0.1  # of the units of the smaller matrix
# An order is given up if it fits none of the first matrices: this many, or as many as the budget of comparisons allows.
_MIN_TRIED, _BUDGET = 12, 1 << 21
_GOLDEN = 0.618034
_MAX_PREFIXES = 16
_Item = TypeVar("_Item")


def unmoved(suspects: Sequence[Entry], originals: Mapping[int, Entry]) -> dict[int, Alignment]:
    """Most suspects were never permuted. These originals lie under their names, with every unit in place."""
    named, found, taken = _Namesakes((entry, entry) for entry in suspects if has_units(entry)), {}, set[Entry]()
    for number, original in originals.items():
        candidates = (entry for entry in named.of(original) if entry.matrix == original.matrix and entry not in taken)
        if alignment := next(filter(None, (_in_place(entry, original) for entry in candidates)), None):
            found[number] = alignment
            taken.add(alignment.source.entry)
    return found


def align(
    suspects: Sequence[Sheet], originals: Mapping[int, Entry], wanted: Collection[int], side: int | None = None
) -> dict[int, list[Alignment]]:
    """Each place in the suspect where some of a `wanted` matrix lies. The other originals only lead to them.

    `side` is the length of a side that is in order. Without it, every length is tried.
    """
    search = _Search(suspects, originals)
    starts = [Order.kept(side, side)] if side else search.starts()
    queue: list[tuple[Order, Alignment | None]] = [(order, None) for order in reversed(starts)]
    seen, missing, found = list(starts), set(wanted) & set(search.numbers.values()), defaultdict(list)
    with progress.steps("align", len(missing), "matrix") as step:
        while queue and missing:
            for number, alignment, revealed in search.run(*queue.pop()):
                found[number].append(alignment)
                if number in missing:
                    missing.remove(number)
                    step(originals[number].name)
                for order in revealed:
                    if all(order.adds_to(old) for old in seen):
                        seen.append(order)
                        queue.append((order, alignment))
    return {number: found[number] for number in wanted if number in found}


def _in_place(suspect: Entry, original: Entry) -> Alignment | None:
    """A few places of every row and of every column show it, without a search."""
    unscaled, (height, width) = True, original.matrix
    slight = _ROUNDING if suspect.view else _SLIGHT
    for axis, length in enumerate((height, width)):
        places = slice(None, None, -(-length // _GLANCE))
        ours, theirs = (np.ascontiguousarray(across(entry, axis, places).T) for entry in (original, suspect))
        signs, their_signs = _signs_of(ours), _signs_of(theirs)
        agreement, possible = (signs * their_signs).sum(0, np.int8), np.abs(signs).sum(0, np.int8)
        by_chance = (signs[:, 1:] * their_signs[:, :-1]).sum(0, np.int8)
        clear = agreement.sum() - by_chance.sum() > _MIN_CLARITY * possible.sum()
        if not clear or np.count_nonzero(agreement < possible // 2) > _STRAYS * len(possible):
            return None
        unscaled = unscaled and _is_unscaled(ours, theirs, bool(axis), slight)
    return Alignment(Sheet(suspect), False, Order.kept(height, height), Order.kept(width, width), unscaled)


def _is_unscaled(ours: np.ndarray, theirs: np.ndarray, rows: bool, slight: float) -> bool:
    """Whether units, a column of places for each, differ only slightly, or by noise that no scale would remove."""
    with np.errstate(all="ignore"):
        error, energy = (np.einsum("ij,ij->j", values, values) for values in (theirs - ours, ours))
        # A reading gives each row its own scale, so there a faint row counts fully, and a large one no more.
        strays = ~(error <= slight**2 * (energy if rows else energy + energy.mean()))
        if strays.mean() <= (_STRAYS if rows else 0):
            return True
        sizes, their_sizes = np.abs(ours).sum(0), np.abs(theirs).sum(0)
        live, says = energy > 0, 1 / energy if rows else np.ones_like(energy)
        explained = (np.square(their_sizes / sizes - 1) * energy * says)[live].sum() + error[~live].sum()
        return bool(explained <= _NOISE * (error * says)[live].sum() < np.inf)


class _Namesakes(Generic[_Item]):
    """Finds items by the name of a tensor, to which either side may have added a prefix."""

    def __init__(self, items: Iterable[tuple[Entry, _Item]]) -> None:
        self._whole, self._ends = defaultdict[str, list[_Item]](list), defaultdict[str, list[_Item]](list)
        for entry, item in items:
            self._whole[entry.name].append(item)
            for end in _ends(entry.name):
                self._ends[end].append(item)

    def of(self, entry: Entry) -> list[_Item]:
        found = [self._whole.get(name, ()) for name in (entry.name, *_ends(entry.name))]
        return [item for items in (*found, self._ends.get(entry.name, ())) for item in items]


class _Search:
    """The faces of both models by their lengths. Each of the suspect's matrices is placed once."""

    def __init__(self, suspects: Sequence[Sheet], originals: Mapping[int, Entry]) -> None:
        self.numbers = {Sheet(entry): number for number, entry in originals.items() if has_units(entry)}
        self._places = {sheet: place for place, sheet in enumerate(suspects)}
        self._ours, self._theirs = defaultdict[int, list[Face]](list), defaultdict[int, list[Face]](list)
        for faces, sheets in ((self._ours, self.numbers), (self._theirs, self._places)):
            for face in faces_of(sheets):
                if face.breadth <= MAX_UNITS * _width(face):
                    faces[face.length].append(face)
        self._taken = set[object]()

    def starts(self) -> list[Order]:
        """Each side in its own order. The rarest lengths come first, since those are the inputs and the outputs."""
        counts = Counter({length: len(faces) for length, faces in self._ours.items() if length in self._theirs})
        starts = [Order.kept(length, length) for length in sorted(counts, key=counts.__getitem__)]
        longest = max(self._ours, default=0), max(self._theirs, default=0)
        # A vocabulary may have gained or lost words at its end.
        return [*starts, Order.kept(*longest)] if min(longest) and longest[0] != longest[1] else starts

    def run(self, order: Order, source: Alignment | None) -> Iterator[tuple[int, Alignment, list[Order]]]:
        """Each match that an order leads to, with the orders that it reveals in turn. `source` revealed this one."""
        for known, ours, width in self._uses(order, source):
            theirs = [face for face in self._theirs.get(known.lengths[1], ()) if _suits(face, ours, width)]
            theirs.sort(key=lambda face: self._distance(face, source))
            for own, other in self._partners(ours, theirs, known, width):
                found = units.matched(own, other, known, width)
                if len(found) < max(_MIN_PAIRED * min(found.lengths), MIN_SIDE // 2):
                    continue
                sought, revealed = found.widened(width), [found]
                along = known
                if known.lengths[0] <= MAX_UNITS * (kernel := _width(own.opposite)) and not other.length % kernel:
                    # The known side may have had units that were dead or in doubt where it was found.
                    revealed.append(units.matched(own.opposite, other.opposite, sought, kernel, _units(known, kernel)))
                    along = revealed[-1].widened(kernel)
                if len(along) >= MIN_SIDE:
                    self._taken.add(other.sheet.origin)
                    sides = (sought, along) if own.axis else (along, sought)
                    yield self.numbers[own.sheet], Alignment(other.sheet, own.axis != other.axis, *sides), revealed

    def _uses(self, order: Order, source: Alignment | None) -> Iterator[tuple[Order, list[Face], int]]:
        """The order as it may lie along our faces, with those faces and the width of their units."""
        flattened = source is not None and len(source.source.entry.shape) > 2  # a linear layer may read its whole image
        groups = defaultdict(list)
        for length, faces in self._ours.items():
            places, rest = divmod(length, order.lengths[0])
            if not rest and order.lengths[1] * places in self._theirs:
                for face in faces:
                    linear = len(face.sheet.entry.shape) == 2
                    if places == 1 or (face.axis and places == face.sheet.kernel) or (flattened and linear):
                        groups[places, _width(face)].append(face)
        for (places, width), faces in sorted(groups.items(), key=lambda item: item[0]):
            yield order.widened(places), faces, width

    def _partners(self, ours: list[Face], theirs: list[Face], known: Order, width: int) -> Iterator[tuple[Face, Face]]:
        """Names usually survive but for a prefix, so namesakes are tried before strangers."""
        named, fitted = _Namesakes((face.sheet.entry, face) for face in ours), False
        for face in theirs:
            if face.sheet.origin not in self._taken and (same := named.of(face.sheet.entry)):
                for own, _, share in units.partners(same, [face], known, width):
                    if share > 0.75:
                        fitted = True
                        yield own, face
        theirs = [face for face in theirs if face.sheet.origin not in self._taken]
        first = max(_MIN_TRIED, _BUDGET * width // sum(face.breadth for face in ours))
        for batch in filter(None, (theirs[:first], theirs[first:])):
            pairs = sorted(units.partners(ours, batch, known, width), key=lambda pair: -pair[2])
            chosen: dict[object, Face] = {}  # a square matrix is taken one way round only
            yield from ((own, face) for own, face, _ in pairs if self._is_free(face, chosen))
            if not (fitted or pairs):
                return

    def _is_free(self, face: Face, chosen: dict[object, Face]) -> bool:
        """A fused matrix has several partners, so it stays free for the batch that took it."""
        if face.sheet.origin not in self._taken:
            chosen[face.sheet.origin] = face
        return chosen.get(face.sheet.origin) == face

    def _distance(self, face: Face, source: Alignment | None) -> float:
        """An order most likely serves a neighbour of the matrix that revealed it. A start is tried all over."""
        place = self._places[face.sheet]
        return abs(place - self._places[source.source]) if source else place * _GOLDEN % 1


def _width(face: Face) -> int:
    """The places of each unit that is sought. A convolution's few input channels are no units, but its taps are."""
    kernel = 1 if face.axis else face.sheet.kernel
    return kernel if face.breadth >= MIN_SIDE * kernel else 1


def _suits(face: Face, ours: list[Face], width: int) -> bool:
    """A convolution that was stored as a plain matrix is known by its size."""
    return _width(face) == width or any(own.breadth == face.breadth for own in ours)


def _units(order: Order, width: int) -> Order:
    """Undoes `widened`."""
    first = order.ours % width == 0
    lengths = order.lengths[0] // width, order.lengths[1] // width
    return Order(order.ours[first] // width, order.theirs[first] // width, order.signs[first], lengths)


def _signs_of(values: np.ndarray) -> np.ndarray:
    return (values > 0).view(np.int8) - (values < 0).view(np.int8)


def _ends(name: str) -> list[str]:
    parts = name.split(".", _MAX_PREFIXES)
    return [".".join(parts[start:]) for start in range(1, len(parts))]
