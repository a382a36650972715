"""Applies the low-rank pattern and takes it off, by integer steps of bit patterns, and sums a reading into bins.

A weight moves in proportion to its size, as under the fingerprint, so no sign changes and no bit is lost. On average
over a row, that adds the wanted multiple of each direction.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.patches import Tensors
from srdw_fast.ops.fingerprint import BINS, STEP_BITS
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.transfers import fill
from srdw_fast.stored.low_rank import Push
from srdw_fast.stored.plan import Places

UNIT_LEVEL = 8
_LEVELS = (8, 4, 10)  # of the pilot, the message code and the copy code
_MAX_STEP = 1 << STEP_BITS - 1  # half a binade
_MOST_RAISED = 4
_BATCH = 1 << 16  # elements at a time, which stay in the cache
_NONE = np.empty(0, np.int64)


def levels(key: Key, message: bytes) -> np.ndarray:
    """Each bin's signed level in one copy."""
    signs = codes.pilot(key, "fingerprint"), codes.encode(key, message), *codes.copy_codes(key, [message])
    return np.concatenate(signs) * np.repeat(_LEVELS, codes.LENGTH)


def heights(strengths: np.ndarray) -> np.ndarray:
    """How high the pattern is along directions of these strengths.

    The strongest direction meets the largest activations, so an even pattern costs far less for the same evidence.
    """
    return np.minimum(math.fsum(strengths) / len(strengths), _MOST_RAISED * strengths)


def placement(key: Key, slot: int, rank: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The bin and the sign of each row along each direction."""
    words = np.frombuffer(key.stream("low-rank slot", 4 * rank * rows, b"%d %d" % (slot, rows)), "<u4")
    words = words.reshape(rank, rows).astype(np.int64)
    return (words >> 1) % BINS, 1 - 2 * (words & 1)


def binned(key: Key, readings: Mapping[int, np.ndarray]) -> np.ndarray:
    """The bins' sums of each slot's readings, which have a row for each direction."""
    sums = np.zeros(BINS)
    for slot, values in readings.items():
        bins, signs = placement(key, slot, *values.shape)
        sums += np.bincount(bins.ravel(), (signs * values).ravel(), BINS)
    return sums


def apply(
    tensors: Tensors, key: Key, pushes: Mapping[int, Push], message: bytes, kept: Places, undo: ExitStack
) -> Places:
    """Moves all normal weights but the `kept`. Gives those that it spared, since they would leave the normal range."""
    spared, own = {}, levels(key, message) if pushes else _NONE
    for number, push in pushes.items():
        shift, unmoved = partial(_shift, tensors[number], key, push, own), kept.get(number, _NONE)
        spared[number] = shift(unmoved, 1)
        undo.callback(shift, np.union1d(unmoved, spared[number]), -1)
    return {number: indices for number, indices in spared.items() if len(indices)}


def undo(tensors: Tensors, key: Key, pushes: Mapping[int, Push], message: bytes, unmoved: Places) -> None:
    for number in pushes.keys() & tensors.keys():
        _shift(tensors[number], key, pushes[number], levels(key, message), unmoved.get(number, _NONE), -1)


def _shift(entry: Entry, key: Key, push: Push, levels: np.ndarray, kept: np.ndarray, way: int) -> np.ndarray:
    stored, grid, (rank, width) = entry.format, FORMATS[push.grid], push.directions.shape
    rows, normal, whole = entry.count // width, stored.normal_range(grid), f"i{max(4, entry.itemsize)}"
    bins, signs = placement(key, push.slot, rank, rows)
    signed = (levels[bins] * signs).T.astype(np.float64)
    directions = push.directions * np.array(push.gains, np.float64)[:, None]
    # A step that is finer than the grid is rounded up or down by a keyed dither, so that it is right on average.
    fine = max(0, STEP_BITS - grid.mantissa)
    dither = np.frombuffer(key.stream("low-rank dither", 2 * (rows + width), b"%d" % push.slot), "<u2").astype(whole)
    spared, batch = [_NONE], max(1, _BATCH // width)
    with _patterns(entry) as patterns:
        for top in range(0, rows, batch):
            bottom = min(rows, top + batch)
            steps = (signed[top:bottom] @ directions).clip(-_MAX_STEP, _MAX_STEP).astype(whole)
            if fine:
                steps += (dither[top:bottom, None] + dither[rows:]) & (1 << fine) - 1
                steps >>= fine
            steps = steps.ravel() * (way << stored.mantissa - STEP_BITS + fine)
            steps[kept[slice(*kept.searchsorted([top * width, bottom * width]))] - top * width] = 0
            own = patterns[top * width : bottom * width]
            magnitudes = (own & stored.sign - 1).astype(whole, copy=False)
            steps *= ((magnitudes >= normal.start) & (magnitudes < normal.stop)) * (1 - 2 * (own < 0).view(np.int8))
            magnitudes += steps
            leaving = np.flatnonzero(((magnitudes < normal.start) | (magnitudes >= normal.stop)) & (steps != 0))
            steps[leaving] = 0
            own += steps.astype(own.dtype, copy=False)
            spared.append(leaving + top * width)
    return np.concatenate(spared)


@contextmanager
def _patterns(entry: Entry) -> Iterator[np.ndarray]:
    """The tensor's bit patterns as signed integers, to be changed in place."""
    host = entry
    if not isinstance(entry.memory, np.ndarray):
        host = Entry.of_array(entry.name, entry.dtype, entry.shape, entry.itemsize, np.empty(entry.nbytes, np.uint8))
        fill(host, entry)
    yield host.memory.reshape(-1).view(f"i{entry.itemsize}")
    if host is not entry:
        fill(entry, host)
