"""Undoes the permuting and rescaling of hidden units, given the original. It needs no knowledge of the architecture.

If the order of a matrix's columns is known, its rows can be matched by their signs, which no rescaling changes; and the
other way round. A network's inputs and outputs keep their order, and each order found is tried on every other matrix
with a side of that length, so the solution spreads from layer to layer.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast import progress
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.transfers import ALL, Selection, to_matrix

MAX_UNITS = 32768  # a longer side is a vocabulary, whose order is fixed
_MIN_SIDE = 8
_PROBES, _PROBE_SIGNS = 32, 192  # units tried before all are matched, and the signs compared for each
_SIGNS = 1024
_MIN_CLARITY, _MIN_AGREEMENT = 0.3, 0.4
_CLEAR_LEAD = 0.25
_ROUNDS = 3
_CHUNK = 256
_GLANCE = 32  # places of each unit that show whether it has moved
_STRAYS, _SLIGHT = 0.02, 0.1  # the share of units that may disagree, and a relative change that needs no fitting


@dataclass(frozen=True, eq=False)
class Order:
    """The original's unit i is the suspect's unit indices[i], times signs[i]."""

    indices: np.ndarray
    signs: np.ndarray

    @classmethod
    def kept(cls, length: int) -> "Order":
        return cls(np.arange(length), np.ones(length, np.float32))

    @property
    def is_kept(self) -> bool:
        return bool((self.indices[1:] > self.indices[:-1]).all())

    @property
    def moved(self) -> bool:
        return bool((self.indices != np.arange(len(self.indices))).mean() > 0.1)

    def widened(self, width: int) -> "Order":
        """For a side on which each unit has `width` consecutive places, as a convolution's inputs do."""
        return Order((self.indices[:, None] * width + np.arange(width)).ravel(), np.repeat(self.signs, width))


@dataclass(frozen=True)
class Alignment:
    source: Entry
    transposed: bool
    rows: Order
    columns: Order
    unscaled: bool = False  # so close to the original that it is read as it lies

    def how(self) -> str:
        ways = {"transposed": self.transposed, "rows permuted": self.rows.moved, "columns permuted": self.columns.moved}
        return ", ".join(way for way, holds in ways.items() if holds) or "whole"

    def restored(self, original: Entry, fill: bool) -> Entry | np.ndarray:
        """The suspect's matrix in the original's order, with the scale of each row and column fitted and removed."""
        if self.unscaled:
            return self.source
        wanted, matrix = to_matrix(original), self._ordered()
        with np.errstate(all="ignore"):
            scratch = np.abs(wanted)
            sums = np.einsum("ij->i", scratch), np.einsum("ij->j", scratch)
            if not np.abs(matrix, out=scratch).max() < np.inf:
                np.abs(np.nan_to_num(matrix, copy=False, nan=0, posinf=0, neginf=0), out=scratch)
            rows, columns = _fitted(*sums, scratch)
            matrix *= (rows * self.rows.signs)[:, None]
            matrix *= columns * self.columns.signs
            # A unit that was matched wrongly, or is dead, would only add noise: the original's takes its place, or 0.
            excess = np.multiply(wanted, -_MIN_AGREEMENT, out=scratch)
            excess += matrix
            rows, columns = (~(np.einsum(f"ij,ij->{side}", excess, wanted) > 0) for side in "ij")
        matrix[rows], matrix[:, columns] = fill * wanted[rows], fill * wanted[:, columns]
        return matrix

    def _ordered(self) -> np.ndarray:
        """A copy."""
        rows, columns = self.rows.indices, ALL if self.columns.is_kept else self.columns.indices
        if self.transposed:
            return np.ascontiguousarray(to_matrix(self.source, columns, rows).T)
        return to_matrix(self.source, rows, columns)


def _fitted(row_sums: np.ndarray, column_sums: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales for the rows and columns of `found` that give it these sums.

    Not by BLAS, whose threads would go on spinning while the kernels read the result.
    """
    columns = np.ones(found.shape[1], np.float32)
    for _ in range(_ROUNDS):
        rows = _finite(row_sums / np.einsum("ij,j->i", found, columns))
        columns = _finite(column_sums / np.einsum("ij,i->j", found, rows))
    return rows, columns


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.float32(0))


def align(suspects: Sequence[Entry], originals: Sequence[Entry], wanted: Collection[int]) -> dict[int, Alignment]:
    """How each `wanted` matrix that is found lies in the suspect, by its place in `originals`. Others may come too."""
    views = defaultdict(list)
    for entry in filter(_has_units, suspects):
        views[entry.matrix].append((entry, False))
        views[entry.matrix[::-1]].append((entry, True))
    waiting = {n: _Search(entry) for n, entry in enumerate(originals) if _has_units(entry) and entry.matrix in views}
    orders: defaultdict[int, list[Order]] = defaultdict(list)
    found: dict[int, Alignment] = {}
    taken = set[Entry]()

    def free(entry: Entry, namesakes: bool) -> list[tuple[Entry, bool]]:
        return [v for v in views[entry.matrix] if v[0] not in taken and (not namesakes or _namesakes(v[0], entry))]

    with progress.steps("align", len(waiting), "matrix") as step:

        def settle(number: int, alignment: Alignment) -> None:
            found[number] = alignment
            taken.add(alignment.source)
            step(waiting.pop(number).entry.name)

        for number in [number for number in wanted if number in waiting]:
            candidates = (entry for entry, transposed in free(originals[number], True) if not transposed)
            if alignment := next(filter(None, (_unmoved(entry, originals[number]) for entry in candidates)), None):
                settle(number, alignment)
        # Names usually survive but for a prefix, so namesakes get every chance before strangers are tried.
        namesakes = True
        while not waiting.keys().isdisjoint(wanted):
            before = len(waiting)
            for number, search in list(waiting.items()):
                if result := search.run(free(search.entry, namesakes), orders):
                    alignment, new = result
                    if new and not any(_alike(new, old) for old in orders[len(new.indices)]):
                        orders[len(new.indices)].append(new)
                    for pool in orders.values():  # an order that has just served is the likeliest to serve again
                        pool.sort(key=lambda order: (order is new) + 2 * (order is search.used))
                    settle(number, alignment)
            if len(waiting) == before and not namesakes:
                break
            namesakes = namesakes and len(waiting) < before
    return found


def _unmoved(suspect: Entry, original: Entry) -> Alignment | None:
    """Most suspects were never permuted. A few places of every row and of every column show that, without a search."""
    unscaled, (height, width) = True, original.matrix
    for axis, length in enumerate((height, width)):
        places = slice(None, None, -(-length // _GLANCE))
        ours, theirs = (np.ascontiguousarray(_across(entry, axis, places).T) for entry in (original, suspect))
        signs, their_signs = _signs(ours), _signs(theirs)
        agreement, possible = (signs * their_signs).sum(0, np.int8), np.abs(signs).sum(0, np.int8)
        by_chance = (signs[:, 1:] * their_signs[:, :-1]).sum(0, np.int8)
        clear = agreement.sum() - by_chance.sum() > _MIN_CLARITY * possible.sum()
        if not clear or np.count_nonzero(agreement < possible // 2) > _STRAYS * len(possible):
            return None
        if unscaled:
            with np.errstate(all="ignore"):
                error, energy = (np.einsum("ij,ij->j", values, values) for values in (theirs - ours, ours))
                # A reading gives each row its own scale, so there a faint row counts fully, and a large one no more.
                strays = ~(error <= _SLIGHT**2 * (energy if axis else energy + energy.mean()))
            unscaled = bool(strays.mean() <= (_STRAYS if axis else 0))
    return Alignment(suspect, False, Order.kept(height), Order.kept(width), unscaled)


class _Search:
    """Looks for one original matrix, and remembers what it has tried."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self._tried = entry, set[object]()
        self.used: Order | None = None  # the known order that led to the match

    def run(
        self, views: list[tuple[Entry, bool]], orders: dict[int, list[Order]]
    ) -> tuple[Alignment, Order | None] | None:
        """The alignment, and the order of units that it reveals."""
        for axis, order, width in self._known_sides(orders):
            untried = [view for view in views if (view, axis, order) not in self._tried]
            if not untried:
                continue
            self._tried.update((view, axis, order) for view in untried)
            known = order.widened(width) if order else Order.kept(self.entry.matrix[axis])
            unit = 1 if axis else self._width
            # The clearest wins: in a trained MLP, the second matrix's transpose resembles the first.
            pairs = ((_Pair(self.entry, view, axis, known, unit), view) for view in untried)
            clarity, pair, view = max(((pair.clarity(), pair, view) for pair, view in pairs), key=lambda item: item[0])
            if clarity > _MIN_CLARITY:
                units, self.used = pair.matched(), order
                sides = (units.widened(unit), known) if axis else (known, units.widened(unit))
                return Alignment(*view, *sides), units if units.moved or (units.signs < 0).mean() > 0.1 else None
        return None

    @property
    def _width(self) -> int:
        """The columns that one input channel of a convolution takes."""
        return math.prod(self.entry.shape[2:]) if self.entry.shape[0] > 1 else 1

    def _known_sides(self, orders: dict[int, list[Order]]) -> Iterator[tuple[int, Order | None, int]]:
        """Guesses at the order of the columns (axis 1) or the rows (axis 0); None is the order kept."""
        for axis, width in ((1, self._width), (0, 1)):
            if self.entry.matrix[1 - axis] <= MAX_UNITS * (1 if axis else self._width):
                yield from ((axis, order, width) for order in reversed(orders[self.entry.matrix[axis] // width]))
                yield axis, None, 1


class _Pair:
    """Two matrices whose order along one axis is known. Along the other they have units of `width` places each."""

    def __init__(self, ours: Entry, theirs: tuple[Entry, bool], axis: int, known: Order, width: int) -> None:
        self._ours, self._axis, self._theirs, self._their_axis = ours, axis, theirs[0], axis ^ theirs[1]
        self._known, self._width, self._count = known, width, ours.matrix[1 - axis] // width

    def clarity(self) -> float:
        """How far a few units' best correlations stand above their second best, as a share of what is possible."""
        if self._count < _MIN_SIDE:
            return 0.0
        own, other = self._samples(_PROBE_SIGNS * math.isqrt(self._width))  # a kernel's weights are alike
        strongest = np.argsort(-np.abs(own).sum(1))[: max(self._count // 2, _MIN_SIDE)]  # dead units keep no signs
        probes = np.abs(_unit_signs(own[strongest[:: -(-len(strongest) // _PROBES)]]) @ _unit_signs(other).T)
        second, best = np.median(np.partition(probes, -2, axis=1)[:, -2:], axis=0)
        return float((best - second) / (1.05 - second))

    def matched(self) -> Order:
        """A few signs settle the units that have one clear partner. More are compared only for the rest."""
        count, few = self._count, _PROBE_SIGNS * math.isqrt(self._width)
        indices, signs = np.empty(count, np.int64), np.ones(count, np.float32)
        left, free = np.arange(count), np.arange(count)
        for length, least_lead, rounds in ((few, _CLEAR_LEAD, 1), (_SIGNS, 0, _ROUNDS)):
            if len(left):
                own, other = map(_unit_signs, self._samples(length))
            while len(left) and (rounds := rounds - 1) >= 0:
                # Each partner goes to the unit that fits it best; the others choose again.
                partners = other[free].T
                picks = [_best(own[left[at : at + _CHUNK]] @ partners) for at in range(0, len(left), _CHUNK)]
                choice, score, lead = (np.concatenate(parts) for parts in zip(*picks, strict=True))
                ranked = np.argsort(-np.abs(score), kind="stable")
                winners = ranked[np.unique(choice[ranked], return_index=True)[1]]
                winners = winners[lead[winners] >= least_lead]
                indices[left[winners]] = free[choice[winners]]
                signs[left[winners]] = np.where(score[winners] < 0, -1, 1)
                left, free = np.delete(left, winners), np.delete(free, choice[winners])
        indices[left] = free
        return Order(indices, signs)

    def _samples(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        places = len(self._known.indices)
        at = np.linspace(0, places - 1, min(places, -(-length // self._width))).astype(np.int64)
        theirs = _across(self._theirs, self._their_axis, self._known.indices[at]) * self._known.signs[at]
        return _across(self._ours, self._axis, at).reshape(self._count, -1), theirs.reshape(self._count, -1)


def _best(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In each row: where the score of greatest magnitude lies, that score, and its lead over the next."""
    rows, magnitudes = np.arange(len(scores)), np.abs(scores)
    choice = magnitudes.argmax(1)
    score, magnitudes[rows, choice] = scores[rows, choice], 0
    return choice, score, np.abs(score) - magnitudes.max(1)


def _across(entry: Entry, axis: int, places: Selection) -> np.ndarray:
    """Those places along the axis, as columns."""
    return to_matrix(entry, ALL, places) if axis else to_matrix(entry, places).T


def _signs(values: np.ndarray) -> np.ndarray:
    return (values > 0).view(np.int8) - (values < 0).view(np.int8)


def _unit_signs(values: np.ndarray) -> np.ndarray:
    signs = _signs(values).astype(np.float32)
    signs /= np.sqrt(np.maximum(np.einsum("ij,ij->i", signs, signs), 1))[:, None]
    return signs


def _alike(one: Order, other: Order) -> bool:
    return bool(((one.indices == other.indices) & (one.signs == other.signs)).mean() > 0.98)


def _namesakes(one: Entry, other: Entry) -> bool:
    return f".{one.name}".endswith(f".{other.name}") or other.name.endswith(f".{one.name}")


def _has_units(entry: Entry) -> bool:
    return entry.count >= _MIN_SIDE**2 and entry.is_float and min(entry.matrix) >= _MIN_SIDE
