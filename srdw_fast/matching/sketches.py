"""The signs of a few small patches of a matrix. No mark changes a sign, and folding a norm flips only whole rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.transfers import to_matrix

PATCH = (16, 64)
_CUTS = ((1, 3), (1, 2), (2, 3))  # where a fused matrix is likely to be split

Point = tuple[int, int]


@dataclass(frozen=True)
class Sketch:
    shape: tuple[int, int]
    signs: bytes  # one bit for each element of the patch at each anchor

    @classmethod
    def of(cls, entry: Entry) -> "Sketch":
        return cls(entry.matrix, np.packbits(patches(entry, anchors(entry.matrix), False) < 0).tobytes())

    def patches(self) -> np.ndarray:
        """+1 and -1, and 0 outside the matrix."""
        signs = 1 - 2 * np.unpackbits(np.frombuffer(self.signs, np.uint8)).astype(np.float32).reshape(-1, *PATCH)
        for patch, (row, column) in zip(signs, anchors(self.shape), strict=True):
            patch[self.shape[0] - row :] = patch[:, self.shape[1] - column :] = 0
        return signs


def anchors(shape: tuple[int, int]) -> list[Point]:
    """The corner, and the cuts along the longer side."""
    rows, columns = shape
    cuts = [max(shape) * part // whole for part, whole in _CUTS if max(shape) % whole == 0]
    return [(0, 0), *((cut, 0) if rows >= columns else (0, cut) for cut in cuts if rows != columns)]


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
