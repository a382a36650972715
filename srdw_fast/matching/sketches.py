"""The signs of a few small patches of a matrix. No mark changes a sign, and folding a norm flips only whole rows."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.stored.sketch import PATCH, Point, Sketch, anchors


@lru_cache(maxsize=64)
def picks(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The indices that a sketch reads, and where each place of its patches is among them: -1 if outside the matrix."""
    corners = np.array(anchors(shape))[..., None, None]
    rows, columns = corners[:, 0] + np.arange(PATCH[0])[:, None], corners[:, 1] + np.arange(PATCH[1])
    inside, wanted = (rows < shape[0]) & (columns < shape[1]), rows * shape[1] + columns
    indices = np.unique(wanted[inside])
    return indices, np.where(inside, indices.searchsorted(wanted), -1).ravel()


def sketches_of(entries: Sequence[Entry], values: np.ndarray) -> list[Sketch]:
    """From the values at each matrix's `picks`, joined."""
    sketches, start = [], 0
    for entry in entries:
        indices, places = picks(entry.matrix)
        own, start = values[start : start + len(indices)], start + len(indices)
        negative = np.append((own <= -_least_normal(entry)) & (own > -np.inf), False)
        sketches.append(Sketch(entry.matrix, np.packbits(negative[places]).tobytes()))
    return sketches


def patches(entry: Entry, points: Sequence[Point], transposed: bool) -> np.ndarray:
    """The values in the patch at each point of the matrix or its transpose; 0 outside it and for odd values."""
    values, (height, width) = np.zeros((len(points), *PATCH)), PATCH
    for patch, (row, column) in zip(values, points, strict=True):
        sides = slice(row, row + height), slice(column, column + width)
        found = to_matrix(entry, *sides[::-1]).T if transposed else to_matrix(entry, *sides)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            patch[: found.shape[0], : found.shape[1]] = found
    magnitudes = np.abs(values)
    return np.where((magnitudes >= _least_normal(entry)) & (magnitudes < np.inf), values, 0)


def _least_normal(entry: Entry) -> float:
    return 2.0 ** (1 - min(entry.format.bias, FORMATS["float32"].bias))
