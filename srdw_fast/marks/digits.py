"""The digit mark (W2): a pilot and the message in decimal digits of one tensor, for models too small for a fingerprint.

The tensor is cut into one cell for each bit. From a keyed place in its cell, the first weight of 10 to 120 units (of
the chosen decimal) carries the bit. That range holds a digit in every dtype, and writing one never leaves it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.bearers import masks
from srdw_fast.marks.bearers.choosing import Bearers, is_large
from srdw_fast.marks.bearers.neighbours import sort_out
from srdw_fast.ops.digits import embed_digits, read_digits
from srdw_fast.ops.elements import gather
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS, Format
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.stored.record import Patch, Patches

PILOT, MESSAGE = slice(0, 256), slice(256, 256 + codes.LENGTH)
DECIMALS = (4, 3, 5, 2, 6)  # in order of preference
TENSORS = 3  # a reader tries this many of the largest, in the whole dictionary and in each network
TRIES = TENSORS * len(DECIMALS)  # for an ordinary model

_BITS = MESSAGE.stop
_CANDIDATES = 64
_SORTED = 256  # only so many of the largest tensors are sorted into networks
_ENOUGH, _LEAST = 0.995, 0.25  # shares of the cells that find a carrier


def pilot(key: Key) -> np.ndarray:
    return codes.pilot(key, "digits")[PILOT]


def plan(entries: Sequence[Entry], bearers: Bearers, key: Key, message: bytes) -> Patches:
    """The new values in each network's largest bearer and its twins, if they have weights of a suitable size."""
    new: Patches = {}
    masked = masks.find_masks(entries)
    for largest, twins in _candidates(entries):
        first = next((number for number in largest if number in bearers), None)
        for number in (first, *(twin for twin, of in twins.items() if of == first)):
            if number not in bearers:
                continue
            # A mask may be applied later, or thrown away: the weights under it and the whole each get digits.
            views = (masked[number], None) if number in masked else (None,)
            found = [
                patch for mask in views if (patch := _patch(entries[number], bearers[number].grid, key, message, mask))
            ]
            if found:
                indices, at = np.unique(np.concatenate([patch.indices for patch in found]), return_index=True)
                new[number] = Patch(indices, np.concatenate([patch.patterns for patch in found])[at])
    return dict(sorted(new.items()))


def _patch(entry: Entry, grid: Format, key: Key, message: bytes, mask: Entry | None) -> Patch | None:
    stored = entry.format
    options = {decimal: rest for decimal, *rest in _carriers(entry, *_cells(entry, key), grid, mask)}
    decimal = max(options, key=lambda decimal: min(options[decimal][0].mean(), _ENOUGH))
    found, indices, patterns = options[decimal]
    if found.mean() < _LEAST:
        return None
    scratch = _scratch(stored.convert(patterns, grid), grid)
    embed_digits(scratch, np.concatenate([pilot(key), codes.encode(key, message)])[found] < 0, decimal)
    marked = scratch.entries[0].memory.astype(np.uint64)
    normal = grid.carries(marked, stored)
    return Patch(indices[normal], grid.convert(marked[normal], stored))


def read(entries: Sequence[Entry], key: Key) -> Iterator[np.ndarray]:
    """For each guess at the tensor and the decimal: each cell's sign, or 0 if it has no carrier."""
    return read_later(entries, key, _BITS)()


def read_later(entries: Sequence[Entry], key: Key, cells: int) -> Callable[[], Iterator[np.ndarray]]:
    """The same of the first so many cells, for a `traffic.together` block: gives a function to call after it."""
    numbers = _largest(entries, range(len(entries)))
    with traffic.at_once():
        for largest, twins in _candidates(entries):
            numbers += [*largest, *(twin for twin, first in twins.items() if first in largest)]
    with traffic.together():
        read = [(entries[number], *_cells(entries[number], key, cells)) for number in dict.fromkeys(numbers)]

    def guesses() -> Iterator[np.ndarray]:
        for entry, indices, values in read:
            for decimal, found, _, patterns in _carriers(entry, indices, values, entry.format):
                if found.any():
                    signs = np.zeros(cells, np.int64)
                    signs[found] = np.where(read_digits(_scratch(patterns, entry.format), decimal), -1, 1)
                    yield signs

    return guesses


def _largest(entries: Sequence[Entry], numbers: Iterable[int], count: int = TENSORS) -> list[int]:
    return sorted((n for n in numbers if is_large(entries[n])), key=lambda n: -entries[n].count)[:count]


def _candidates(entries: Sequence[Entry]) -> Iterator[tuple[list[int], dict[int, int]]]:
    """For each network, its largest tensors and its twins."""
    numbers: Sequence[int] = sorted(_largest(entries, range(len(entries)), _SORTED))
    if len(numbers) < _SORTED:  # the small ones make no difference, and the whole may have been sorted out already
        numbers = range(len(entries))
    for network in sort_out([entries[number] for number in numbers]).networks:
        twins = {numbers[twin]: numbers[first] for twin, first in network.twins.items()}
        yield _largest(entries, (numbers[at] for at in network.own)), twins


def _cells(entry: Entry, key: Key, count: int = _BITS) -> tuple[np.ndarray, np.ndarray]:
    """A row for each of the first cells: its candidates' indices, and their patterns."""
    cell = entry.count // _BITS
    width = min(cell, _CANDIDATES)
    draws = np.frombuffer(key.stream("digit places", 4 * count, b"%d" % entry.count), "<u4").astype(np.int64)
    indices = (np.arange(count) * cell + draws % (cell - width + 1))[:, None] + np.arange(width)
    return indices, gather([entry], indices.ravel()).reshape(count, width)


def _carriers(
    entry: Entry, indices: np.ndarray, patterns: np.ndarray, grid: Format, mask: Entry | None = None
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each decimal: which cells have a carrier, and those carriers' indices and patterns."""
    cells, normal = np.arange(len(indices)), entry.format.carries(patterns, grid)
    if mask:
        normal &= to_matrix(mask).ravel()[indices] != 0
    magnitudes = np.abs(entry.format.convert(patterns * normal, FORMATS["float64"]).view(np.float64)) * normal
    for decimal in DECIMALS:
        fits = (magnitudes >= 10 / 10**decimal) & (magnitudes < 120 / 10**decimal)
        found, first = fits.any(1), fits.argmax(1)
        yield decimal, found, indices[cells, first][found], patterns[cells, first][found]


def _scratch(patterns: np.ndarray, format: Format) -> Weights:
    array = patterns.astype(f"u{format.itemsize}")
    return Weights.of_entries([Entry.of_array("digits", format.name, array.shape, format.itemsize, array)], True)
