"""The low-rank pattern as it is stored: its pushes in the record, and its projections in the receipt."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from srdw_fast.stored.directory import GRIDS, Layout
from srdw_fast.stored.schema import COUNT, insist

MAX_RANK, MAX_GAIN = 64, (1 << 23) - 1  # within these, every sum of a push's products is exact in float64
PUSH = (COUNT, str, [range(MAX_GAIN + 1)], bytes)
_BLOCK = (float, bytes)
PROJECTION = (COUNT, range(1, MAX_RANK + 1), _BLOCK, _BLOCK, [_BLOCK])


@dataclass(frozen=True)
class Push:
    """How one tensor is moved. With the key and the message, it is all that is needed to repeat or undo that."""

    slot: int  # its place in the pattern
    grid: str
    gains: tuple[int, ...]  # of each direction
    directions: np.ndarray  # int8: a row for each direction, as long as the tensor's rows

    def to_row(self) -> tuple[Any, ...]:
        return self.slot, self.grid, self.gains, self.directions.tobytes()

    @classmethod
    def from_row(cls, row: list[Any], layout: Layout) -> "Push":
        slot, grid, gains, directions = row
        width = layout.count // layout.shape[0] if layout.count and layout.shape else 0
        sound = width and 0 < len(gains) <= MAX_RANK and len(directions) == len(gains) * width
        insist(sound and grid in GRIDS.get(layout.dtype, ()), "the record of the low-rank pattern")
        return cls(slot, grid, tuple(gains), np.frombuffer(directions, np.int8).reshape(len(gains), width))


@dataclass(frozen=True)
class Block:
    """A few rows of reals, as small integers with one scale."""

    scale: float
    integers: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, dtype: str) -> "Block":
        scale = float(np.abs(values).max()) / np.iinfo(dtype).max or 1.0
        return cls(scale, np.rint(values / scale).astype(dtype))

    @property
    def values(self) -> np.ndarray:
        return self.integers * self.scale

    def to_row(self) -> tuple[float, bytes]:
        return self.scale, self.integers.tobytes()

    @classmethod
    def from_row(cls, row: list[Any], rank: int, dtype: str) -> "Block":
        scale, data = row
        sound = 0 < scale < math.ldexp(1, 256) and data and len(data) % (rank * np.dtype(dtype).itemsize) == 0
        insist(sound, "the receipt's low-rank projection")
        return cls(scale, np.frombuffer(data, dtype).reshape(rank, -1))


@dataclass(frozen=True)
class Projection:
    """One matrix of the original, as it looks along its update's leading directions. Each block has a row for each."""

    slot: int
    directions: Block
    update: Block
    bases: tuple[Block, ...]  # none if the base is not known, and two if it may lie either way round

    @property
    def shape(self) -> tuple[int, int]:
        return self.update.integers.shape[1], self.directions.integers.shape[1]

    def to_row(self) -> tuple[Any, ...]:
        blocks = self.directions.to_row(), self.update.to_row(), [base.to_row() for base in self.bases]
        return self.slot, len(self.update.integers), *blocks

    @classmethod
    def from_row(cls, row: list[Any]) -> "Projection":
        slot, rank, directions, update, bases = row
        own = Block.from_row(directions, rank, "i1"), Block.from_row(update, rank, "i1")
        bases = tuple(Block.from_row(base, rank, "<i2") for base in bases)
        alike = all(base.integers.shape == own[1].integers.shape for base in bases)
        insist(alike and len(bases) <= 2, "the receipt's low-rank projection")
        return cls(slot, *own, bases)
