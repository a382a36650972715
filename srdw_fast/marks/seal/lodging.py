"""Keeps the directory's frames in the lowest bits of scales, for a model whose floats have no room for it.

The directory lists the tags of the very blocks that it lies in. So those are taken with a blank in each frame's place:
the frame of as many zeros, which only the key can make. A reader puts the blank back where it finds the right frame.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.scales.windows import editing, window_of
from srdw_fast.ops.tensors import pages
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_bytes
from srdw_fast.ops.tensors.views import View
from srdw_fast.stored import frame
from srdw_fast.stored.scales import Lodged, Window

Pieces = dict[Window, range]  # the bytes of the directory that each holds


def holders(entries: Sequence[Entry], views: Sequence[View]) -> list[Window]:
    """The first scales of each packed tensor. A window's number is a place in `entries`."""
    numbers = {entry: number for number, entry in enumerate(entries)}
    scales = {view.scales[0].entry: view.scales[0] for view in views if view.scales}
    windows = (window_of(scale, numbers[entry], scale.patterns) for entry, scale in scales.items() if entry in numbers)
    return [window for window in windows if window.count // 8 > frame.OVERHEAD]


def plan(
    entries: Sequence[Entry], windows: Sequence[Window], length: int, replicas: int
) -> tuple[Pieces, Lodged] | None:
    """Deals the replicas out, and gives the bits displaced; None if one will not fit."""
    pieces, displaced, dealt = Pieces(), Lodged(), 0
    for window in windows:
        if dealt < replicas * length:
            start = dealt % length
            size = min(length - start, window.count // 8 - frame.OVERHEAD)
            pieces[window], dealt = range(start, start + size), dealt + size
            displaced[window] = _read(entries[window.number], window, size + frame.OVERHEAD)
    return (pieces, displaced) if dealt >= length else None


def build(key: Key, pieces: Pieces, copy_id: int, directory: bytes) -> Lodged:
    return {window: frame.to_bytes(key, _size(window), copy_id, directory, piece) for window, piece in pieces.items()}


def write(tensors: Tensors, lodged: Lodged) -> None:
    for window, data in lodged.items():
        if window.number in tensors:
            with editing(tensors[window.number], window) as patterns:
                first = patterns.flat[: 8 * len(data)]
                patterns.flat[: len(first)] = first >> 1 << 1 | np.unpackbits(np.frombuffer(data, np.uint8))


def read(entries: Sequence[Entry], key: Key, windows: Sequence[Window]) -> Lodged:
    """What look like frames."""
    found = {}
    for window in windows:
        entry = entries[window.number]
        if length := frame.length_of(key, _size(window), _read(entry, window, frame.PROBE_BYTES)):
            found[window] = _read(entry, window, length)
    return found


def blanked(
    entries: Sequence[Entry], key: Key, windows: Sequence[Window], copy_id: int, directory: bytes
) -> Iterator[tuple[Entry, Entry]]:
    """Each tensor that holds a frame of this directory, with a copy in which that is blank."""
    for window, data in read(entries, key, windows).items():
        pieces = {window: piece} if (piece := frame.piece_in(key, data)) else {}
        if build(key, pieces, copy_id, directory) == {window: data}:
            copy = entries[window.number].copy()
            write({window.number: copy}, build(key, pieces, copy_id, bytes(len(directory))))
            pages.was_read(entries[window.number].memory)
            yield entries[window.number], copy


def _read(entry: Entry, window: Window, length: int) -> bytes:
    data = np.packbits(window.over(to_bytes(entry)).flat[: 8 * length] & 1).tobytes()
    pages.was_read(entry.memory)
    return data


def _size(window: Window) -> int:
    """That of a bearer with as much room, in which only every second element is a carrier."""
    return 2 * window.count
