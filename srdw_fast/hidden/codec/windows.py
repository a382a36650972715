"""Cutting an image into windows, so that the networks' memory does not grow with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from srdw_fast.ops import pictures

SIDE = pictures.WINDOW
"""A multiple of the tile, and small enough that a window's planes stay in cache."""

Index = tuple[slice, slice, slice, slice]


@dataclass(frozen=True)
class Window:
    """Indices into [N, C, H, W]."""

    target: Index
    """This window's piece of the image. The targets cover every pixel once."""
    source: Index
    """The target and its halo."""
    inner: Index
    """The target, relative to the source."""


def _spans(size: int, halo: int) -> Iterator[tuple[slice, slice, slice]]:
    for start in range(0, size, SIDE):
        stop, first = min(start + SIDE, size), max(start - halo, 0)
        yield slice(start, stop), slice(first, min(stop + halo, size)), slice(start - first, stop - first)


def windows(shape: Sequence[int], halo: int) -> Iterator[Window]:
    height, width = shape[2:]
    whole = slice(None)
    for rows in _spans(height, halo):
        for columns in _spans(width, halo):
            yield Window(*((whole, whole, row, column) for row, column in zip(rows, columns, strict=True)))
