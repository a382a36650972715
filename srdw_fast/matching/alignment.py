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
from srdw_fast.matching.units import MIN_SIDE, Order, Pair, across, signs_of
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import ALL, to_matrix

MAX_UNITS = 32768  # a longer side is a vocabulary, whose order is fixed
_MIN_CLARITY, _MIN_AGREEMENT = 0.3, 0.4
_FITTING_ROUNDS = 3
_GLANCE = 32  # places of each unit that show whether it has moved
_STRAYS, _SLIGHT = 0.02, 0.1  # the share of units that may disagree, and a relative change that needs no fitting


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
    for _ in range(_FITTING_ROUNDS):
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
        ours, theirs = (np.ascontiguousarray(across(entry, axis, places).T) for entry in (original, suspect))
        signs, their_signs = signs_of(ours), signs_of(theirs)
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
            pairs = ((Pair(self.entry, view, axis, known, unit), view) for view in untried)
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


def _alike(one: Order, other: Order) -> bool:
    return bool(((one.indices == other.indices) & (one.signs == other.signs)).mean() > 0.98)


def _namesakes(one: Entry, other: Entry) -> bool:
    return f".{one.name}".endswith(f".{other.name}") or other.name.endswith(f".{one.name}")


def _has_units(entry: Entry) -> bool:
    return entry.count >= MIN_SIDE**2 and entry.is_float and min(entry.matrix) >= MIN_SIDE
