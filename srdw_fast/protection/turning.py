"""A model's tensors with their axes put back, for a suspect that an export may have transposed. Shapes alone decide."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import ALL, to_matrix
from srdw_fast.ops.tensors.views import View
from srdw_fast.ops.transposing import transposed

_LEAST_SHARE = 1 / 3  # of the weights; with less, the rest holds enough of the marks as it lies
_MOST_COUNTED = 1 << 21  # weights of a tensor, since a huge embedding holds no more of the fingerprint
_EMBEDDING_ASPECT, _MIN_STACKED_SIDE = 8, 32
# By the place of a convolution's two equal sides: as Keras and Flax keep them, and with the channels last.
_CONVOLUTIONS = {0: (3, 2, 0, 1), 1: (0, 3, 1, 2)}


def turned_back(entries: Sequence[Entry]) -> list[Entry] | None:
    """The entries with views in the place of the large ones, or None if too little would differ."""
    large = list(filter(is_large, entries))
    axes = {entry: own for entry in large if (own := _axes(entry))}
    turned, whole = (sum(min(entry.count, _MOST_COUNTED) for entry in own) for own in (axes, large))
    # The digits lie in the largest tensor.
    if not axes or (turned < _LEAST_SHARE * whole and max(large, key=lambda entry: entry.count) not in axes):
        return None
    return [_Permuted(entry, axes[entry]).entry() if entry in axes else entry for entry in entries]


def _axes(entry: Entry) -> tuple[int, ...] | None:
    """Exports leave an embedding, which is far taller than it is wide, as it is."""
    match entry.shape:
        case (height, width) if width > 1 and 1 < height <= _EMBEDDING_ASPECT * width:
            return 1, 0
        case (count, *sides) if len(sides) == 2 and count > 1 and min(sides) >= _MIN_STACKED_SIDE:
            return 0, 2, 1
        case (_, _, _, _) as shape if not entry.view:
            equal = [at for at in (2, 0, 1) if shape[at] == shape[at + 1]]
            axes = _CONVOLUTIONS.get(min(equal, key=shape.__getitem__, default=2))
            return axes if axes and shape[axes[0]] > 1 else None
    return None


class _Permuted(View):
    """A tensor with its axes in another order, which starts with the first or the last."""

    is_packed = False

    def __init__(self, source: Entry, axes: tuple[int, ...]) -> None:
        super().__init__(source.name, [source.shape[axis] for axis in axes], [source])
        self._source, self._axes, self._column = source, axes, replace(source, shape=(source.count, 1))

    def slabs(self, rows: np.ndarray | None = None) -> Iterator[tuple[int, Entry]]:
        """Each column of a packed matrix costs a pass over the whole, so that is dequantised once."""
        if not (self._source.view and self._has_columns_as_rows):
            yield from super().slabs(rows)
            return
        for start, own, columns in self._by_matrix(np.arange(self.matrix[0]) if rows is None else rows):
            values = to_matrix(self._source, own)
            whole = _Permuted(Entry.of_array(self.name, "float32", values.shape, 4, values), (1, 0))
            yield from ((start + first, slab) for first, slab in whole.slabs(columns))

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        source = self._source
        if self._has_columns_as_rows:
            pieces = [transposed(source, own, columns) for _, own, columns in self._by_matrix(rows)]
            return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        if first := self._axes[0]:
            stored = to_matrix(replace(source, shape=(math.prod(source.shape[:-1]), source.shape[-1])), ALL, rows)
        else:
            stored = to_matrix(source, rows)
        stored = stored.reshape([len(rows) if axis == first else side for axis, side in enumerate(source.shape)])
        return np.ascontiguousarray(stored.transpose(self._axes)).reshape(len(rows), -1)

    def at(self, indices: np.ndarray) -> np.ndarray:
        places = np.unravel_index(indices, self.shape)
        stored = np.ravel_multi_index([places[at] for at in np.argsort(self._axes)], self._source.shape)
        if not self._source.view:
            return to_matrix(self._column, stored).ravel()
        order, values = stored.argsort(), np.empty(len(indices), np.float32)
        values[order] = self._source.view.at(stored[order])
        return values

    @property
    def _has_columns_as_rows(self) -> bool:
        """Whether it is a matrix, or a stack of matrices so large that their rows are its rows."""
        return len(self.shape) == 2 or self.matrix[0] != self.shape[0]

    def _by_matrix(self, rows: np.ndarray) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Each run of these rows that lies in one matrix: its start, and the source's rows and columns for it."""
        height, (layers, columns) = self.shape[-1], np.divmod(rows, self.shape[-2])
        for start, stop in pairwise([*np.flatnonzero(np.diff(layers, prepend=-1)).tolist(), len(rows)]):
            yield start, slice(layers[start] * height, (layers[start] + 1) * height), columns[start:stop]
