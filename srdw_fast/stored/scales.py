"""The scale pattern as the record holds it. It says where each number lies, so undoing it needs no scheme."""

from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.stored.directory import Directory
from srdw_fast.stored.schema import COUNT, insist

MAX_STEP, MAX_GAIN = 1 << 18, 1 << 34
# Scales that are themselves 8-bit codes of a rising table. The highest stay, which leaves the others room to move.
CODES, TOP_CODE, MOST_CODES = "uint8", 224, 31
_SIDE = COUNT[1:]
_WINDOW = (COUNT, str, COUNT, (_SIDE, _SIDE), (COUNT, COUNT))
_MOVE = (_WINDOW, np.ndarray, (_SIDE, _SIDE, COUNT, _SIDE), range(MAX_GAIN + 1), range(64))
SHIFT = (np.ndarray, [_MOVE], [np.ndarray])
LODGED = [(_WINDOW, bytes)]
_WHAT = "the record of the scale pattern"


@dataclass(frozen=True)
class Window:
    """A matrix of floats or of codes among one tensor's bytes."""

    number: int
    dtype: str
    offset: int
    shape: tuple[int, int]
    strides: tuple[int, int]  # in bytes

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def itemsize(self) -> int:
        return 1 if self.dtype == CODES else FORMATS[self.dtype].itemsize

    @property
    def magnitudes(self) -> tuple[int, int]:
        """The mask of a pattern's magnitude, and the largest that may move."""
        if self.dtype == CODES:
            return 255, TOP_CODE
        stored = FORMATS[self.dtype]
        return stored.sign - 1, (2 * stored.bias + 1 << stored.mantissa) - 1

    def over(self, data: np.ndarray) -> np.ndarray:
        """The bit patterns, where they lie in the tensor's bytes."""
        try:
            return np.ndarray(self.shape, f"<u{self.itemsize}", data, self.offset, self.strides)
        except (TypeError, ValueError):
            insist(False, _WHAT)
            raise

    @classmethod
    def from_row(cls, row: list[Any], directory: Directory) -> "Window":
        number, dtype, offset, (height, width), (down, across) = row
        insist(number < len(directory.listings) and dtype in (*FORMATS, CODES), _WHAT)
        count = directory.listings[number].layout.count
        insist(height * width <= count and offset + (height - 1) * down + (width - 1) * across < 16 * count, _WHAT)
        return cls(number, dtype, offset, (height, width), (down, across))


@dataclass(frozen=True)
class Place:
    """A matrix's place in the pattern."""

    height: int
    width: int
    rank: int  # among the matrices of its shape
    cell: int  # how many consecutive weights move together

    @property
    def cells(self) -> tuple[int, int]:
        return self.height, self.width // self.cell


@dataclass(frozen=True)
class Move:
    """Numbers to which one matrix's weights are proportional, in a row for each of its rows."""

    window: Window
    order: np.ndarray  # the matrix's row for each of the window's; empty if they are the same
    place: Place
    gain: int  # a step times this is in 2^-30 of the numbers' grid
    spare_bits: int  # below that grid


@dataclass(frozen=True)
class Shift:
    """All that is needed to apply the pattern and to undo it."""

    steps: np.ndarray
    moves: tuple[Move, ...]
    spared: list[np.ndarray] = field(default_factory=list)  # for each move, the flat indices that would overflow

    def to_row(self) -> tuple[Any, ...]:
        moves = [(astuple(m.window), m.order, astuple(m.place), m.gain, m.spare_bits) for m in self.moves]
        return self.steps + MAX_STEP, moves, self.spared

    @classmethod
    def from_row(cls, row: list[Any], directory: Directory) -> "Shift":
        steps, rows, spared = row
        insist(len(steps) == BINS and steps.max() <= 2 * MAX_STEP and len(rows) == len(spared), _WHAT)
        moves = []
        for (where, order, place, gain, spare_bits), indices in zip(rows, spared, strict=True):
            window, place = Window.from_row(where, directory), Place(*place)
            height, cells = place.cells
            even = cells and height == window.shape[0] and not window.shape[1] % cells
            inside = (
                len(order) in (0, height) and order.max(initial=0) < height and indices.max(initial=0) < window.count
            )
            insist(even and inside and spare_bits < 8 * window.itemsize, _WHAT)
            moves.append(Move(window, order.astype(np.int64), place, gain, spare_bits))
        numbers = sum(move.window.count for move in moves)
        insist(numbers <= sum(listing.layout.count for listing in directory.listings), _WHAT)
        return cls(steps.astype(np.int64) - MAX_STEP, tuple(moves), [own.astype(np.int64) for own in spared])


Lodged = dict[Window, bytes]  # what the lowest bits of each window's first numbers hold


def lodged_to_rows(lodged: Lodged) -> list[Any]:
    return [(astuple(window), data) for window, data in lodged.items()]


def lodged_from_rows(rows: list[Any], directory: Directory) -> Lodged:
    lodged = {Window.from_row(row, directory): data for row, data in rows}
    insist(all(8 * len(data) <= window.count for window, data in lodged.items()), "the record of the seal")
    return lodged
