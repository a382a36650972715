"""A model's tensors with their axes put back, for a suspect that an export may have transposed. Shapes alone decide."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import ALL, Selection, to_matrix
from srdw_fast.ops.tensors.views import View

_LEAST_SHARE = 1 / 3  # of the weights; with less, the rest holds enough of the marks as it lies
_EMBEDDING_ASPECT, _MIN_STACKED_SIDE = 8, 32
# By the place of a convolution's two equal sides: as Keras and Flax keep them, and with the channels last.
_CONVOLUTIONS = {0: (3, 2, 0, 1), 1: (0, 3, 1, 2)}
_BAND = 16  # rows that are transposed at a time, so that they stay in the cache


def turned_back(entries: Sequence[Entry]) -> list[Entry] | None:
    """The entries with views in the place of the large ones, or None if too little would differ."""
    large = list(filter(is_large, entries))
    axes = {entry: own for entry in large if (own := _axes(entry))}
    sizes = [entry.count for entry in large]
    turned = [entry.count for entry in axes]
    if not turned or (max(turned) < max(sizes) and sum(turned) < _LEAST_SHARE * sum(sizes)):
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
        source = self._source
        if not (source.view and self._axes[0]):
            return super().slabs(rows)
        whole = Entry.of_array(self.name, "float32", source.shape, 4, to_matrix(source))
        return _Permuted(whole, self._axes).slabs(rows)

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        source, first = self._source, self._axes[0]
        if self.matrix[0] != self.shape[0]:  # a stack whose matrices are so large that their rows are its rows
            height, (layers, columns) = source.shape[1], np.divmod(rows, self.shape[1])
            values = np.empty((len(rows), height), np.float32)
            for layer in np.unique(layers):
                its = layers == layer
                values[its] = to_matrix(source, slice(layer * height, (layer + 1) * height), columns[its]).T
            return values
        own: Selection = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
        if first:
            stored = to_matrix(replace(source, shape=(math.prod(source.shape[:-1]), source.shape[-1])), ALL, own)
        else:
            stored = to_matrix(source, own)
        stored = stored.reshape([len(rows) if axis == first else side for axis, side in enumerate(source.shape)])
        values = np.empty((len(rows), *self.shape[1:]), np.float32)
        for start in range(0, self.shape[-1], _BAND):
            values[..., start : start + _BAND] = stored.transpose(self._axes)[..., start : start + _BAND]
        return values.reshape(len(rows), -1)

    def at(self, indices: np.ndarray) -> np.ndarray:
        places = np.unravel_index(indices, self.shape)
        stored = np.ravel_multi_index([places[at] for at in np.argsort(self._axes)], self._source.shape)
        if not self._source.view:
            return to_matrix(self._column, stored).ravel()
        order, values = stored.argsort(), np.empty(len(indices), np.float32)
        values[order] = self._source.view.at(stored[order])
        return values
