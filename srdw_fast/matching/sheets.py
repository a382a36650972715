"""A tensor, or one layer of a stack of experts, as a matrix of which little is read at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import ALL, Selection, to_matrix

MIN_SIDE = 8
_MIN_STACKED_SIDE, _MAX_LAYERS = 32, 1024  # with a shorter side, three dimensions are a convolution's
_LARGEST = 2.0**40  # the fingerprint reads no greater magnitude


@dataclass(frozen=True, eq=False)
class Sheet:
    entry: Entry
    layer: int | None = None
    rotation: np.ndarray | None = None  # a square matrix, by which each line along `rotated_axis` is multiplied
    rotated_axis: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.entry.matrix if self.layer is None else (self.entry.shape[1], self.entry.shape[2])

    @property
    def kernel(self) -> int:
        """The columns that one input channel of a convolution takes."""
        return math.prod(self.entry.shape[2:]) if self.layer is None and self.shape[0] == self.entry.shape[0] else 1

    @property
    def origin(self) -> tuple[Entry, int | None]:
        return self.entry, self.layer

    def across(self, axis: int, places: Selection = ALL) -> np.ndarray:
        """Those places along the axis, as columns, with 0 for odd values. It may be the tensor's own memory."""
        if self.rotation is None:
            return self._stored(axis, places)
        if axis == self.rotated_axis:
            return self._stored(axis, ALL) @ self.rotation[:, places]
        return self.rotation.T @ self._stored(axis, places)

    def _stored(self, axis: int, places: Selection) -> np.ndarray:
        if self.layer is None:
            values = across(self.entry, axis, places)
        else:
            rows = self.entry.matrix[0] // self.entry.shape[0]
            whole = to_matrix(self.entry, slice(self.layer * rows, (self.layer + 1) * rows)).reshape(self.shape)
            values = whole[:, places] if axis else whole[places].T
        with np.errstate(invalid="ignore"):
            if values.min(initial=0) > -_LARGEST and values.max(initial=0) < _LARGEST:
                return values
            return np.where(np.abs(values) < _LARGEST, values, np.float32(0))


@dataclass(frozen=True)
class Face:
    """A sheet whose places along one axis are known, or guessed. What lies along the other is still to be found."""

    sheet: Sheet
    axis: int

    @property
    def length(self) -> int:
        return self.sheet.shape[self.axis]

    @property
    def breadth(self) -> int:
        return self.sheet.shape[1 - self.axis]

    @property
    def opposite(self) -> "Face":
        return Face(self.sheet, 1 - self.axis)

    def at(self, places: Selection = ALL) -> np.ndarray:
        return self.sheet.across(self.axis, places)


def sheets_of(entries: Iterable[Entry]) -> list[Sheet]:
    """Each matrix, and each layer of what may be a stack."""
    sheets = []
    for entry in entries:
        if has_units(entry):
            sheets.append(Sheet(entry))
        count, *sides = entry.shape or (0,)
        if entry.is_float and len(sides) == 2 and 1 < count <= _MAX_LAYERS and min(sides) >= _MIN_STACKED_SIDE:
            sheets += [Sheet(entry, layer) for layer in range(count)]
    return sheets


def faces_of(sheets: Iterable[Sheet]) -> list[Face]:
    return [Face(sheet, axis) for sheet in sheets for axis in (1, 0)]


def has_units(entry: Entry) -> bool:
    return entry.is_float and min(entry.matrix) >= MIN_SIDE


def across(entry: Entry, axis: int, places: Selection) -> np.ndarray:
    """Those places along the axis, as columns."""
    return to_matrix(entry, ALL, places) if axis else to_matrix(entry, places).T


def spread(length: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced places."""
    return np.linspace(0, length - 1, min(length, count)).astype(np.int64)
