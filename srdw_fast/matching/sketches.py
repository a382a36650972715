"""The signs of a few small patches of a matrix. No mark changes a sign, and folding a norm flips only whole rows."""

from collections.abc import Sequence

import numpy as np

from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.stored.sketch import PATCH, Point, Sketch, anchors


def sketch_of(entry: Entry) -> Sketch:
    return Sketch(entry.matrix, np.packbits(patches(entry, anchors(entry.matrix), False) < 0).tobytes())


def patches(entry: Entry, points: Sequence[Point], transposed: bool) -> np.ndarray:
    """The values in the patch at each point of the matrix or its transpose; 0 outside it and for odd values."""
    values, (height, width) = np.zeros((len(points), *PATCH)), PATCH
    for patch, (row, column) in zip(values, points, strict=True):
        sides = slice(row, row + height), slice(column, column + width)
        found = to_matrix(entry, *sides[::-1]).T if transposed else to_matrix(entry, *sides)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            patch[: found.shape[0], : found.shape[1]] = found
    magnitudes, least_normal = np.abs(values), 2.0 ** (1 - min(entry.format.bias, FORMATS["float32"].bias))
    return np.where((magnitudes >= least_normal) & (magnitudes < np.inf), values, 0)
