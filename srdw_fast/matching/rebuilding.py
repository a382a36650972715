"""Puts a suspect's matched units back where the original had them, at the original's scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.matching.sheets import Sheet
from srdw_fast.matching.units import Order
from srdw_fast.ops.tensors.entry import Entry

_MIN_AGREEMENT = 0.4
_FITTING_ROUNDS = 3


@dataclass(frozen=True)
class Alignment:
    source: Sheet
    transposed: bool
    rows: Order
    columns: Order
    unscaled: bool = False  # no fitting would bring it closer to the original, so it is read as it lies

    def how(self) -> str:
        ways = {"transposed": self.transposed, "rotated": self.source.rotation is not None}
        for name, order in (("rows", self.rows), ("columns", self.columns)):
            ours, theirs = order.lengths
            ways |= {f"{name} permuted": order.moved, f"fewer {name}": theirs < ours, f"more {name}": theirs > ours}
        ways[f"layer {self.source.layer} of a stack"] = self.source.layer is not None
        return ", ".join(way for way, holds in ways.items() if holds) or "whole"

    def fitted(self, original: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows and columns of the original that fit, and the suspect's values there, less each unit's scale."""
        whole = self.source.across(0 if self.transposed else 1)
        wanted = _block(original, self.rows.ours, self.columns.ours)
        matrix = _block(whole, self.rows.theirs, self.columns.theirs)
        with np.errstate(all="ignore"):
            scratch = np.abs(wanted)
            sums = np.einsum("ij->i", scratch), np.einsum("ij->j", scratch)
            rows, columns = _scales(*sums, np.abs(matrix, out=scratch))
            matrix = matrix * (rows * self.rows.signs)[:, None]
            matrix *= columns * self.columns.signs
            # A unit that was matched wrongly, or is dead, would only add noise.
            excess = np.multiply(wanted, -_MIN_AGREEMENT, out=scratch)
            excess += matrix
            rows, columns = (np.flatnonzero(np.einsum(f"ij,ij->{side}", excess, wanted) >= 0) for side in "ij")
        return self.rows.ours[rows], self.columns.ours[columns], _block(matrix, rows, columns)


def rebuilt(
    original: Entry, alignments: Sequence[Alignment]
) -> tuple[Entry | np.ndarray, Entry | np.ndarray, float, tuple[tuple[str, str], ...]]:
    """The suspect's values, the original's at the same places, the share of the matrix in them, and their sources.

    Where the suspect holds a weight several times, as experts do, their mean is taken.
    No value of the original stands in for one that is missing, so the result serves for a forged original too.
    """
    sources = tuple((one.source.entry.name, one.how()) for one in alignments)
    if alignments[0].unscaled:
        return alignments[0].source.entry, original, 1.0, sources
    own = Sheet(original).across(1)
    total, counts = np.zeros(own.shape, np.float32), np.zeros(own.shape, np.float32)
    for rows, columns, values in (one.fitted(own) for one in alignments):
        if values.shape != own.shape:
            total[np.ix_(rows, columns)] += values
            counts[np.ix_(rows, columns)] += 1
        elif len(alignments) > 1:
            total, counts = total + values, counts + 1
        else:
            return values, original, 1.0, sources
    present = counts > 0
    values = np.divide(total, counts, out=total, where=present)
    return _padded(values, present), _padded(own, present), float(present.mean()), sources


def _padded(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Each gap gets its row's mean magnitude, which the fingerprint reads as nothing."""
    means = np.einsum("ij,ij->i", np.abs(values), present) / np.maximum(present.sum(1, np.float32), 1)
    return np.where(present, values, means[:, None])


def _block(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """It may be the matrix itself."""
    for axis, places in enumerate((rows, columns)):
        if not np.array_equal(places, np.arange(matrix.shape[axis])):
            matrix = matrix.take(places, axis)
    return np.ascontiguousarray(matrix)


def _scales(row_sums: np.ndarray, column_sums: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
