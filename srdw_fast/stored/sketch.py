"""A matrix's sketch, as the receipt holds it: the signs of a few small patches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from srdw_fast.stored.plan import Slot

PATCH = (16, 64)
_CUTS = ((1, 3), (1, 2), (2, 3))  # where a fused matrix is likely to be split

Point = tuple[int, int]


@dataclass(frozen=True)
class Sketch:
    shape: tuple[int, int]
    signs: bytes  # one bit for each element of the patch at each anchor

    def patches(self) -> np.ndarray:
        """+1 and -1, and 0 outside the matrix."""
        signs = 1 - 2 * np.unpackbits(np.frombuffer(self.signs, np.uint8)).astype(np.float32).reshape(-1, *PATCH)
        for patch, (row, column) in zip(signs, anchors(self.shape), strict=True):
            patch[self.shape[0] - row :] = patch[:, self.shape[1] - column :] = 0
        return signs


@dataclass(frozen=True)
class Known:
    """One of the original's matrices that hold the fingerprint."""

    name: str
    slot: Slot
    sketch: Sketch

    @property
    def share(self) -> int:
        return self.slot.weight**2 * self.sketch.shape[0] * self.sketch.shape[1]

    def to_row(self) -> tuple[Any, ...]:
        return self.name, self.slot.rank, self.slot.weight, self.sketch.shape, self.sketch.signs

    @classmethod
    def from_row(cls, row: list[Any]) -> "Known":
        name, rank, weight, (rows, columns), signs = row
        return cls(name, Slot(rank, weight), Sketch((rows, columns), signs))


def anchors(shape: tuple[int, int]) -> list[Point]:
    """The corner, and the cuts along the longer side."""
    rows, columns = shape
    cuts = [max(shape) * share // whole for share, whole in _CUTS if max(shape) % whole == 0]
    return [(0, 0), *((cut, 0) if rows >= columns else (0, cut) for cut in cuts if rows != columns)]
