"""The directions of SRDW's tilt, as an attachment of the receipt. The signs are not stored: the key gives them."""

from typing import NamedTuple

import msgpack
import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.stored.packing import unpack
from srdw_fast.stored.schema import fits, insist

VERSION = 1
ATTACHMENT = "srdw tilt"
MAX_CLASSES, MAX_AXES = 64, 128
HALF = np.dtype("<f2")


class Layout(NamedTuple):
    original: bytes  # a digest of the unmarked model
    classes: list[int]  # the rows of the head that are tilted, rising
    axes: np.ndarray  # [features, axes]
    mixes: np.ndarray  # [classes, axes, directions]: each direction as a sum of the axes


def to_bytes(layout: Layout) -> bytes:
    arrays = (array.astype(HALF).tobytes() for array in (layout.axes, layout.mixes))
    return msgpack.packb([VERSION, layout.original, layout.classes, *layout.mixes.shape[1:], *arrays])


def from_bytes(data: bytes) -> Layout:
    fields, what, width = unpack(data, compressed=False), "the receipt's tilt", range(1, MAX_AXES + 1)
    insist(isinstance(fields, list) and fields and isinstance(fields[0], int), what)
    if fields[0] != VERSION:
        raise InputError(f"{what} has format {fields[0]}, and this srdw-fast reads {VERSION}")
    insist(fits(fields, (int, bytes, [range(2**31)], width, width, bytes, bytes)), what)
    _, original, classes, count, directions, axes, mixes = fields
    insist(0 < len(classes) <= MAX_CLASSES and classes == sorted(set(classes)), what)
    row = count * HALF.itemsize
    insist(axes and len(axes) % row == 0 and len(mixes) == len(classes) * directions * row, what)
    axes, mixes = (np.frombuffer(array, HALF).astype(np.float32) for array in (axes, mixes))
    insist(np.isfinite(axes).all() and np.isfinite(mixes).all(), what)
    return Layout(original, classes, axes.reshape(-1, count), mixes.reshape(-1, count, directions))
