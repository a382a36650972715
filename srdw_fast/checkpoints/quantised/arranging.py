"""Views that put another's weights back where they lay before a converter moved them."""

import math
from collections.abc import Sequence

import numpy as np

from srdw_fast.ops.tensors.entry import Entry, is_unstacked
from srdw_fast.ops.tensors.transfers import ALL, to_matrix
from srdw_fast.ops.tensors.views import View


class Floats(View):
    """A tensor that was not quantised, in any shape."""

    is_packed = False

    def __init__(self, name: str, shape: Sequence[int], entry: Entry) -> None:
        super().__init__(name, shape, [entry])
        self._entry = Entry.of_array(name, entry.dtype, self.shape, entry.itemsize, entry.memory)

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        return to_matrix(self._entry, rows)

    def values(self, rows: slice | np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
        return to_matrix(self._entry, rows, columns)


class Picked(View):
    """Some rows of a matrix, in any order."""

    def __init__(self, name: str, source: View, rows: range | np.ndarray) -> None:
        super().__init__(name, (len(rows), source.matrix[1]), source.parts)
        self.source, self.scales, self.run, self._rows = source, source.scales, source.run, rows

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        return self.source.dequantise(self._own(rows))

    def groups(self, rows: np.ndarray) -> np.ndarray:
        return self.source.groups(self._own(rows))

    def origin(self, rows: np.ndarray) -> tuple[View, np.ndarray]:
        return self.source.origin(self._own(rows))

    def _own(self, rows: np.ndarray) -> np.ndarray:
        return rows + self._rows.start if isinstance(self._rows, range) else self._rows[rows]


class Stacked(View):
    """A matrix that holds several, one below the other, as a layer's experts are. With `turn`, each is transposed."""

    def __init__(self, source: View, count: int, turn: bool = False) -> None:
        self.source, self._height, self._turn = source, source.matrix[0] // count, turn
        sides = (self._height, source.matrix[1])
        super().__init__(source.name, (count, *sides[:: -1 if turn else 1]), source.parts)

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        if is_unstacked(self.shape):
            return self._own_rows(rows)
        stack = self.source.values((rows[:, None] * self._height + np.arange(self._height)).ravel(), ALL)
        stack = stack.reshape(len(rows), self._height, -1)
        return np.ascontiguousarray(stack.swapaxes(1, 2) if self._turn else stack).reshape(len(rows), -1)

    def _own_rows(self, rows: np.ndarray) -> np.ndarray:
        """Rows of the stack's matrices, numbered on from one to the next."""
        if not self._turn:
            return self.source.values(rows, ALL)
        (owners, columns), values = np.divmod(rows, self.shape[1]), np.empty((len(rows), self._height), np.float32)
        for owner in np.unique(owners).tolist():
            own = slice(owner * self._height, (owner + 1) * self._height)
            values[owners == owner] = self.source.values(own, columns[owners == owner]).T
        return values


class Turned(View):
    """A matrix's transpose. Any of its rows cost a pass over the whole."""

    def __init__(self, source: View) -> None:
        super().__init__(source.name, source.matrix[::-1], source.parts)
        self.source = source

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.source.values(ALL, rows).T)


def lines(shape: Sequence[int]) -> tuple[int, int]:
    """A tensor as a matrix whose rows run along its last dimension."""
    if len(shape) < 2 or min(height := math.prod(shape[:-1]), shape[-1]) < 2:
        raise ValueError("it is no matrix")
    return height, shape[-1]


def restacked(source: View, shape: Sequence[int], turn: bool = False) -> View:
    """A view of a tensor's `lines`, in the tensor's own shape."""
    count = math.prod(shape[:-2])
    return Stacked(source, count, turn) if count > 1 else Turned(source) if turn else source
