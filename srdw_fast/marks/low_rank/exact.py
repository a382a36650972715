"""Linear algebra whose results are the same on every machine, with any BLAS and any number of threads.

Factors are rounded to 16-bit integers, so each sum of products is exact in float64, in whatever order it is added.
All else is done element by element, where IEEE 754 fixes the rounding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_SIDE = 1 << 22  # so many products of two 15-bit magnitudes stay below 2^53
_BITS, _ROUNDS = 15, 6


@dataclass(frozen=True)
class Rounded:
    """A finite matrix, as integers times a power of two."""

    integers: np.ndarray  # float64
    scale: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Rounded":
        scale = math.ldexp(1, math.frexp(float(max(values.max(), -values.min())))[1] - _BITS)
        scaled = np.divide(values, scale, dtype=np.float64)
        return cls(np.rint(scaled, out=scaled), scale)

    @property
    def transposed(self) -> "Rounded":
        return Rounded(self.integers.T, self.scale)


def product(rows: np.ndarray, factors: Sequence[Rounded]) -> np.ndarray:
    """A few rows times each factor in turn."""
    for factor in factors:
        left = Rounded.of(rows)
        rows = (left.integers @ factor.integers) * (left.scale * factor.scale) + 0.0  # no negative zeros
    return rows


def transposed(factors: Sequence[Rounded]) -> list[Rounded]:
    return [factor.transposed for factor in reversed(factors)]


def lengths(rows: np.ndarray) -> np.ndarray:
    return np.array([math.sqrt(row.integers @ row.integers) * row.scale for row in map(Rounded.of, rows)])


def mean_magnitude(matrix: np.ndarray) -> float:
    rounded = Rounded.of(matrix)
    return float(np.abs(rounded.integers).sum()) * rounded.scale / matrix.size


def orthonormal(rows: np.ndarray) -> np.ndarray:
    """By Gram and Schmidt, twice over. A row that the earlier ones span may come out as zeros."""
    done = np.zeros(rows.shape)
    for at, row in enumerate(rows[:, None]):
        if at:
            earlier = Rounded.of(done[:at])
            for _ in range(2):
                row = row - product(row, [earlier.transposed, earlier])
        done[at] = row[0] / (lengths(row)[0] or 1)
    return done


def leading(factors: Sequence[Rounded], start: np.ndarray) -> np.ndarray:
    """Rows near the leading left singular vectors of the factors' product, by orthogonal iteration from `start`."""
    for _ in range(_ROUNDS):
        start = orthonormal(product(orthonormal(product(start, factors)), transposed(factors)))
    return start
