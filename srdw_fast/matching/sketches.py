"""The signs of a few small patches of a matrix. No mark changes a sign, and folding a norm flips only whole rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.ops.elements import gather
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.formats import FORMATS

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
        return signs * _grid(self.shape, anchors(self.shape))[2]


def anchors(shape: tuple[int, int]) -> list[Point]:
    """The corner, and the cuts along the longer side."""
    rows, columns = shape
    cuts = [max(shape) * part // whole for part, whole in _CUTS if max(shape) % whole == 0]
    return [(0, 0), *((cut, 0) if rows >= columns else (0, cut) for cut in cuts if rows != columns)]


def patches(entry: Entry, points: Sequence[Point], transposed: bool) -> np.ndarray:
    """The values in the patch at each point of the matrix or its transpose; 0 outside it and for odd values."""
    shape = entry.matrix
    rows, columns, inside = _grid(shape[::-1] if transposed else shape, points)
    flat = (columns * shape[1] + rows if transposed else rows * shape[1] + columns) * inside
    positions, order = np.unique(flat, return_inverse=True)
    patterns = gather([entry], positions)
    normal = entry.format.carries(patterns, FORMATS["float32"])
    values = entry.format.convert(patterns * normal, FORMATS["float64"]).view(np.float64) * normal
    return values[order].reshape(flat.shape) * inside


def _grid(shape: tuple[int, int], points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    corners = np.array(points)
    rows = corners[:, 0, None, None] + np.arange(PATCH[0])[:, None]
    columns = corners[:, 1, None, None] + np.arange(PATCH[1])
    return rows, columns, (rows < shape[0]) & (columns < shape[1])
