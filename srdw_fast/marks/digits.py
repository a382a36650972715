"""The digit mark (W2): a pilot and the message in decimal digits of one tensor, for models too small for a fingerprint.

The tensor is cut into one cell for each bit. From a keyed place in its cell, the first weight of 10 to 120 units (of
the chosen decimal) carries the bit. That range holds a digit in every dtype, and writing one never leaves it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.hosts import Hosts, is_large
from srdw_fast.marks.patches import Patch, Patches
from srdw_fast.ops.digits import embed_digits, read_digits
from srdw_fast.ops.elements import gather
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.formats import FORMATS, Format
from srdw_fast.ops.weights import Weights

PILOT, MESSAGE = slice(0, 256), slice(256, 256 + codes.LENGTH)
DECIMALS = (4, 3, 5, 2, 6)  # in order of preference
TENSORS = 3  # a reader tries this many of the largest
TRIES = TENSORS * len(DECIMALS)

_BITS = MESSAGE.stop
_CANDIDATES = 64
_ENOUGH, _LEAST = 0.995, 0.25  # shares of the cells that find a carrier


def pilot(key: Key) -> np.ndarray:
    return codes.pilot(key, "digits")[PILOT]


def plan(entries: Sequence[Entry], hosts: Hosts, key: Key, message: bytes) -> Patches:
    """The new values, or none if no host has weights of a suitable size."""
    number = next((number for number in _largest(entries) if number in hosts), None)
    if number is None:
        return {}
    stored, grid = entries[number].format, hosts[number].grid
    options = {decimal: rest for decimal, *rest in _carriers(entries[number], key, grid)}
    decimal = max(options, key=lambda decimal: min(options[decimal][0].mean(), _ENOUGH))
    found, indices, patterns = options[decimal]
    if found.mean() < _LEAST:
        return {}
    scratch = _scratch(stored.convert(patterns, grid), grid)
    embed_digits(scratch, np.concatenate([pilot(key), codes.encode(key, message)])[found] < 0, decimal)
    marked = scratch.entries[0].memory.astype(np.uint64)
    normal = grid.carries(marked, stored)
    return {number: Patch(indices[normal], grid.convert(marked[normal], stored))}


def read(entries: Sequence[Entry], key: Key) -> Iterator[np.ndarray]:
    """For each of at most TRIES guesses at the tensor and the decimal: each cell's sign, or 0 if it has no carrier."""
    for number in _largest(entries):
        stored = entries[number].format
        for decimal, found, _, patterns in _carriers(entries[number], key, stored):
            if found.any():
                signs = np.zeros(_BITS, np.int64)
                signs[found] = np.where(read_digits(_scratch(patterns, stored), decimal), -1, 1)
                yield signs


def _largest(entries: Sequence[Entry]) -> list[int]:
    return sorted((n for n, entry in enumerate(entries) if is_large(entry)), key=lambda n: -entries[n].count)[:TENSORS]


def _carriers(entry: Entry, key: Key, grid: Format) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each decimal: which cells have a carrier, and those carriers' indices and patterns."""
    cell, cells = entry.count // _BITS, np.arange(_BITS)
    width = min(cell, _CANDIDATES)
    draws = np.frombuffer(key.stream("digit places", 4 * _BITS, b"%d" % entry.count), "<u4").astype(np.int64)
    indices = (cells * cell + draws % (cell - width + 1))[:, None] + np.arange(width)
    patterns = gather([entry], indices.ravel()).reshape(_BITS, width)
    normal = entry.format.carries(patterns, grid)
    magnitudes = np.abs(entry.format.convert(patterns * normal, FORMATS["float64"]).view(np.float64)) * normal
    for decimal in DECIMALS:
        fits = (magnitudes >= 10 / 10**decimal) & (magnitudes < 120 / 10**decimal)
        found, first = fits.any(1), fits.argmax(1)
        yield decimal, found, indices[cells, first][found], patterns[cells, first][found]


def _scratch(patterns: np.ndarray, format: Format) -> Weights:
    array = patterns.astype(f"u{format.itemsize}")
    return Weights.of_entries([Entry.of_array("digits", format.name, array.shape, format.itemsize, array)], True)
