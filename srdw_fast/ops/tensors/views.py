"""A quantised tensor offers a dequantised view: float32 rows that are made when they are asked for, and then let go."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.ops.tensors import pages
from srdw_fast.ops.tensors.entry import HOST, Entry, Slab, matrix_shape

SLAB = 1 << 20  # weights that are dequantised at a time, unless one row has more


@dataclass(frozen=True, eq=False)
class Scale:
    """One floating-point number for each group of a view's weights."""

    entry: Entry  # the raw tensor that holds them
    dtype: str
    patterns: np.ndarray  # their bits, where they lie in that tensor's memory if it is on the host


class View(ABC):
    """To multiply all `scales` of a group by one number is to multiply its weights. Some layouts have none."""

    scales: tuple[Scale, ...] = ()  # all of one shape
    run = 1  # how many consecutive columns are sure to share a group; a row's last run may be shorter
    is_packed = True  # otherwise its one part holds the floats themselves

    def __init__(self, name: str, shape: Sequence[int], parts: Sequence[Entry]) -> None:
        self.name, self.shape = name, tuple(shape)  # as the tensor had them before it was quantised
        self.parts = tuple(parts)  # the raw tensors that it stands for, with the codes first
        self.matrix = matrix_shape(self.shape)

    @abstractmethod
    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        """These rows of its matrix, as a new contiguous float32 array."""

    def groups(self, rows: np.ndarray) -> np.ndarray:
        """For each run in these rows, its group: a flat index into each scale's patterns."""
        raise NotImplementedError(f"{self.name} has no scales")

    def origin(self, rows: np.ndarray) -> tuple["View", np.ndarray]:
        """The view in whose order the rows are stored, and these rows' places there."""
        return self, rows

    def coded_scales(self) -> tuple[Scale, np.ndarray] | None:
        """If its scales are rising 8-bit codes: those, and for a sample the relative change from one to the next."""
        return None

    def entry(self) -> Entry:
        """It stands among a model's other entries, but has no address: only what reads slabs can read it."""
        return Entry([self.name], "float32", self.shape, math.prod(self.shape), 4, HOST, 0, None, view=self)

    def slabs(self, rows: np.ndarray | None = None) -> Iterator[tuple[int, Entry]]:
        """All rows or these, a few at a time, each lot with the place of its first among them."""
        rows = np.arange(self.matrix[0]) if rows is None else rows
        height = max(SLAB // self.matrix[1], 1)
        for start in range(0, len(rows), height):
            with np.errstate(all="ignore"):  # a suspect's scales may be anything
                values = self.dequantise(rows[start : start + height])
            for part in self.parts:
                pages.was_read(part.memory)
            yield start, Slab.of_array(self.name, "float32", values.shape, 4, values)

    def values(self, rows: slice | np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
        height, width = self.matrix
        rows = np.arange(*rows.indices(height)) if isinstance(rows, slice) else rows
        count = len(range(*columns.indices(width)) if isinstance(columns, slice) else columns)
        values = np.empty((len(rows), count), np.float32)
        for start, slab in self.slabs(rows):
            values[start : start + len(slab.memory)] = slab.memory[:, columns]
        return values

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The weights at increasing flat indices."""
        rows, places = np.unique(indices // self.matrix[1], return_inverse=True)
        values, columns = np.empty(len(indices), np.float32), indices % self.matrix[1]
        for start, slab in self.slabs(rows):
            own = slice(*places.searchsorted([start, start + len(slab.memory)]))
            values[own] = slab.memory[places[own] - start, columns[own]]
        return values
