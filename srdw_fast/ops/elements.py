"""Finding, reading and writing single elements. A position counts elements across the given tensors, in order."""

from collections.abc import Sequence

import numpy as np

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.shifts import Shift
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Out, Span, Table

WINDOW = _native.WINDOW


def find_edges(spans: Sequence[Span]) -> np.ndarray:
    """The positions of the normal weights within `setting` bit patterns of either end of their grid's normal range."""
    return Table(spans).find(_native.find_edges)


def find_faint(
    spans: Sequence[Span], expected: int = 4096, shift: Shift | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The position of each weight with one of the WINDOW exponents below its row's top, and its depth in that window.

    The top is the exponent field `setting`, or four less than the row's largest if that is lower. With a `shift`, the
    weights are taken as it leaves them, and positions are counted as it counts them.
    """
    found = Table(spans, rows=True).find(
        _native.find_faint, shift.arguments if shift else lambda _: None, expected=expected
    )
    return found >> WINDOW.bit_length() - 1, found.astype(np.uint8) & WINDOW - 1


def gather(entries: Sequence[Entry], positions: np.ndarray) -> np.ndarray:
    """The uint64 bit patterns at increasing positions of floating-point tensors."""
    patterns = np.empty(len(positions), np.uint64)
    if not any(entry.view for entry in entries):
        _copy(entries, positions, patterns, write=False)
        return patterns
    starts = np.cumsum([0, *(entry.count for entry in entries)])
    cuts = np.searchsorted(positions, starts)
    for entry, start, first, stop in zip(entries, starts, cuts, cuts[1:], strict=False):
        own = positions[first:stop] - start
        with traffic.at_once():
            patterns[first:stop] = entry.view.at(own).view(np.uint32) if entry.view else gather([entry], own)
    return patterns


def scatter(entries: Sequence[Entry], positions: np.ndarray, patterns: np.ndarray) -> None:
    _copy(entries, positions, np.ascontiguousarray(patterns.reshape(len(positions)), np.uint64), write=True)


def _copy(entries: Sequence[Entry], positions: np.ndarray, patterns: np.ndarray, write: bool) -> None:
    if not len(positions):
        return
    positions = np.ascontiguousarray(positions, np.int64)
    table = Table([Span(entry, tile_bytes=1 << 62) for entry in entries])
    if positions[0] < 0 or positions[-1] >= table.element_count or (positions[1:] <= positions[:-1]).any():
        raise InputError(f"positions must increase, and lie among the {table.element_count:,} elements")
    for segment in table.segments:
        start, stop = np.searchsorted(positions, [segment.elements.start, segment.elements.stop]).tolist()
        values = patterns[start:stop] if write else Out(patterns[start:stop], fresh=True)
        segment.run(_native.copy_elements, positions[start:stop], values, stop - start, write)
