"""Undoes the permuting and rescaling of hidden units, given the original. It needs no knowledge of the architecture.

If the order of a matrix's columns is known, its rows can be matched by their signs, which no rescaling changes; and the
other way round. A network's inputs and outputs keep their order, and each order found is tried on every other matrix
with a side of that length, so the solution spreads from layer to layer.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast import progress
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.transfers import to_matrix

MAX_UNITS = 32768  # a longer side is a vocabulary, whose order is fixed
_MIN_SIDE = 8
_PROBES, _PROBE_SIGNS = 32, 192  # units tried before all are matched, and the signs compared for each
_SIGNS = 1024
_MIN_CLARITY, _MIN_AGREEMENT = 0.3, 0.4
_ROUNDS = 3
_CHUNK = 2048


@dataclass(frozen=True, eq=False)
class Order:
    """The original's unit i is the suspect's unit indices[i], times signs[i]."""

    indices: np.ndarray
    signs: np.ndarray

    @classmethod
    def kept(cls, length: int) -> "Order":
        return cls(np.arange(length), np.ones(length, np.float32))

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

    def how(self) -> str:
        ways = {"transposed": self.transposed, "rows permuted": self.rows.moved, "columns permuted": self.columns.moved}
        return ", ".join(way for way, holds in ways.items() if holds) or "whole"

    def restored(self, original: np.ndarray, fill: bool) -> np.ndarray:
        """The suspect's matrix in the original's order, with the scale of each row and column fitted and removed."""
        matrix = _view(self.source, self.transposed)[self.rows.indices].take(self.columns.indices, 1)
        np.nan_to_num(matrix, copy=False, nan=0, posinf=0, neginf=0)
        matrix *= self.rows.signs[:, None] * self.columns.signs
        with np.errstate(all="ignore"):
            rows, columns = _fitted(np.abs(original), np.abs(matrix))
            matrix *= rows[:, None] * columns
        # A unit that was matched wrongly, or is dead, would only add noise: the original's own takes its place, or 0.
        agreement, energy = matrix * original, np.square(original)
        rows, columns = (~(agreement.sum(axis) > _MIN_AGREEMENT * energy.sum(axis)) for axis in (1, 0))
        matrix[rows], matrix[:, columns] = fill * original[rows], fill * original[:, columns]
        return matrix


def _fitted(wanted: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales for the rows and columns of `found` that give it the row and column sums of `wanted`."""
    row_sums, column_sums, columns = wanted.sum(1), wanted.sum(0), np.ones(found.shape[1], np.float32)
    for _ in range(_ROUNDS):
        rows = np.nan_to_num(row_sums / (found @ columns), posinf=0, neginf=0)
        columns = np.nan_to_num(column_sums / (rows @ found), posinf=0, neginf=0)
    return rows, columns


def align(suspects: Sequence[Entry], originals: Sequence[Entry]) -> dict[int, Alignment]:
    """For each original matrix that is found, by its place in `originals`, how it lies in the suspect."""
    views = defaultdict(list)
    for entry in filter(_has_units, suspects):
        views[entry.matrix].append((entry, False))
        views[entry.matrix[::-1]].append((entry, True))
    waiting = {n: _Search(entry) for n, entry in enumerate(originals) if _has_units(entry) and entry.matrix in views}
    orders: defaultdict[int, list[Order]] = defaultdict(list)
    found: dict[int, Alignment] = {}
    with progress.steps("align", len(waiting), "matrix") as step:
        # Names usually survive but for a prefix, so namesakes get every chance before strangers are tried.
        namesakes = True
        while waiting:
            before = len(waiting)
            for number, search in list(waiting.items()):
                taken = {alignment.source for alignment in found.values()}
                free = [view for view in views[search.entry.matrix] if view[0] not in taken]
                if result := search.run([v for v in free if not namesakes or _namesakes(v[0], search.entry)], orders):
                    found[number], new = result
                    if new and not any(_alike(new, old) for old in orders[len(new.indices)]):
                        orders[len(new.indices)].append(new)
                    for pool in orders.values():  # an order that has just served is the likeliest to serve again
                        pool.sort(key=lambda order: (order is new) + 2 * (order is search.used))
                    del waiting[number]
                    step(search.entry.name)
            if len(waiting) == before and not namesakes:
                break
            namesakes = namesakes and len(waiting) < before
    return found


class _Search:
    """Looks for one original matrix, and remembers what it has tried."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self._tried = entry, set[object]()
        self.used: Order | None = None  # the known order that led to the match

    def run(
        self, views: list[tuple[Entry, bool]], orders: dict[int, list[Order]]
    ) -> tuple[Alignment, Order | None] | None:
        """The alignment, and the order of units that it reveals."""
        original = None
        for axis, order, width in self._known_sides(orders):
            untried = [view for view in views if (view, axis, order) not in self._tried]
            if not untried:
                continue
            self._tried.update((view, axis, order) for view in untried)
            original = to_matrix(self.entry) if original is None else original
            known = order.widened(width) if order else Order.kept(original.shape[axis])
            unit = 1 if axis else self._width
            # The clearest wins: in a trained MLP, the second matrix's transpose resembles the first.
            pairs = ((_Pair(original, _view(*view), axis, known, unit), view) for view in untried)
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

    def __init__(self, ours: np.ndarray, theirs: np.ndarray, axis: int, known: Order, width: int) -> None:
        self._ours, self._theirs = (ours, theirs) if axis else (ours.T, theirs.T)
        self._known, self._width, self._count = known, width, len(self._ours) // width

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
        (own, other), count = map(_unit_signs, self._samples(_SIGNS)), self._count
        indices, signs = np.empty(count, np.int64), np.ones(count, np.float32)
        left, free = np.arange(count), np.arange(count)
        for _ in range(_ROUNDS):  # each partner goes to the unit that fits it best; the others choose again
            scores = (own[left[at : at + _CHUNK]] @ other[free].T for at in range(0, len(left), _CHUNK))
            picks = [(choice := np.abs(s).argmax(1), s[np.arange(len(s)), choice]) for s in scores]
            choice, score = (np.concatenate(parts) for parts in zip(*picks, strict=True))
            ranked = np.argsort(-np.abs(score), kind="stable")
            winners = ranked[np.unique(choice[ranked], return_index=True)[1]]
            indices[left[winners]], signs[left[winners]] = free[choice[winners]], np.where(score[winners] < 0, -1, 1)
            left, free = np.delete(left, winners), np.delete(free, choice[winners])
            if not len(left):
                break
        indices[left] = free
        return Order(indices, signs)

    def _samples(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        places = self._ours.shape[1]
        at = np.linspace(0, places - 1, min(places, -(-length // self._width))).astype(np.int64)
        theirs = self._theirs[:, self._known.indices[at]] * self._known.signs[at]
        return self._ours[:, at].reshape(self._count, -1), theirs.reshape(self._count, -1)


def _unit_signs(values: np.ndarray) -> np.ndarray:
    signs = (values > 0).astype(np.float32) - (values < 0)
    return signs / np.sqrt(np.maximum(np.count_nonzero(signs, axis=1, keepdims=True), 1), dtype=np.float32)


def _alike(one: Order, other: Order) -> bool:
    return bool(((one.indices == other.indices) & (one.signs == other.signs)).mean() > 0.98)


def _namesakes(one: Entry, other: Entry) -> bool:
    return f".{one.name}".endswith(f".{other.name}") or other.name.endswith(f".{one.name}")


def _has_units(entry: Entry) -> bool:
    return entry.is_float and min(entry.matrix) >= _MIN_SIDE


def _view(entry: Entry, transposed: bool) -> np.ndarray:
    return to_matrix(entry).T if transposed else to_matrix(entry)
