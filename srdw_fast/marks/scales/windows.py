"""Where the numbers lie to which a matrix's weights are proportional: its scales, or the floats themselves."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from srdw_fast.ops.tensors.entry import HOST, Entry
from srdw_fast.ops.tensors.transfers import fill, to_bytes
from srdw_fast.ops.tensors.views import Scale, View
from srdw_fast.stored.scales import Window


@dataclass(frozen=True)
class Handle:
    """How a matrix can be moved."""

    windows: tuple[Window, ...]
    order: np.ndarray  # as a `Move` has it
    run: int  # how many consecutive weights of a row must move together
    is_packed: bool
    unit: int | None = None  # for scales that are codes: how many steps make up one of them, typically


def handle_of(matrix: Entry, numbers: Mapping[Entry, int]) -> Handle | None:
    """None unless each row has scales of its own, and `numbers` has all the tensors that it is made of."""
    view, rows = matrix.view, np.arange(matrix.matrix[0])
    if not all(part in numbers for part in (view.parts if view else [matrix])):
        return None
    if view:
        view, rows = view.origin(rows)
    first, order = int(rows.min()), rows.argsort()
    if rows.max() - first >= len(rows):
        return None
    order = order[: 0 if (np.diff(rows) == 1).all() else None]
    if not (view and view.is_packed):
        entry, width = view.parts[0] if view else matrix, matrix.matrix[1]
        size = entry.itemsize
        whole = Window(numbers[entry], entry.dtype, first * width * size, (len(rows), width), (width * size, size))
        return Handle((whole,), order, 1, False)
    scales, unit = view.scales, None
    if coded := view.coded_scales():
        changes = coded[1][(coded[1] > 0) & (coded[1] < 1)].tolist()
        scales, unit = coded[:1], round(len(changes) / max(math.fsum(changes), 1e-3))
    if not (run := _run(view, scales)):
        return None
    own = slice(first, first + len(rows))
    windows = (window_of(s, numbers[s.entry], s.patterns.reshape(view.matrix[0], -1)[own]) for s in scales)
    return Handle(tuple(windows), order, run, True, unit)


def _run(view: View, scales: tuple[Scale, ...]) -> int | None:
    """Groups that are scattered over a row, or of unequal lengths, can only move all together."""
    height, width = view.matrix
    if not scales or scales[0].patterns.size % height or len(scales[0].patterns) not in (1, height):
        return None
    across = scales[0].patterns.size // height
    groups = view.groups(np.array([0, height - 1])) - np.array([[0], [(height - 1) * across]])
    if groups.min() < 0 or groups.max() >= across:
        return None
    return view.run if view.run * across == width and (groups == np.arange(across)).all() else width


def window_of(scale: Scale, number: int, patterns: np.ndarray) -> Window:
    """For a matrix that is cut from the scale's patterns. Those of a tensor on a GPU lie in a copy of it."""
    whole = patterns
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    start = scale.entry.address if scale.entry.device == HOST else whole.ctypes.data
    (height, width), (down, across) = patterns.shape, patterns.strides
    return Window(number, scale.dtype, patterns.ctypes.data - start, (height, width), (down, across))


@contextmanager
def editing(entry: Entry, window: Window) -> Iterator[np.ndarray]:
    data = to_bytes(entry)
    yield window.over(data)
    if entry.device != HOST:
        fill(entry, Entry.of_array(entry.name, entry.dtype, entry.shape, entry.itemsize, data))
