"""Finds a model's weights in other tensors and in raw bytes, also when they are cast, rounded, scaled or cut up.

All of those keep the order of neighbouring weights, so what is looked for is their pattern of rises and falls.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS
from srdw_fast.ops.tensors.entry import Entry

_SPOTS, _SPOT_LENGTH = 1024, 320  # spread over the weights, besides one at the start of each tensor
_LEAST_HITS = 2  # each has a chance of about 2^-50 for each pair of words that is compared
_CHUNK = 1 << 24
_SAMPLE, _LEAST_CORRELATION = 1024, 0.5


class Twins:
    """Knows these trained tensors again. They are read only when there is something to compare them with."""

    def __init__(self, weights: Iterable[Entry]) -> None:
        self._weights = list(weights)
        self._by_count = defaultdict[int, list[Entry]](list)
        for entry in self._weights:
            self._by_count[entry.count].append(entry)
        self._samples: dict[int, np.ndarray] = {}

    def in_tensors(self, entries: Iterable[Entry]) -> bool:
        return any(self._resembles(entry) or self._among(_chunks(entry)) for entry in entries if entry.count > 128)

    def in_numbers(self, values: np.ndarray) -> bool:
        return len(values) > 128 and self._among([values])

    def in_bytes(self, data: bytes) -> bool:
        """As 8- or 16-bit integers, or as floats of any width, of which the top 16 bits are enough."""
        for start in range(0, len(data) - 128, _CHUNK):
            piece = np.frombuffer(data, np.uint8)[start : start + _CHUNK]
            streams = [piece, piece.view(np.int8)]
            for odd in (0, 1):
                halves = piece[odd : odd + (len(piece) - odd) // 2 * 2].view(np.int16)
                floats = _ordered(halves)
                streams += [halves, *(floats[phase::stride] for stride in (1, 2, 4) for phase in range(stride))]
            if self._among(streams):
                return True
        return False

    def _among(self, streams: Iterable[np.ndarray]) -> bool:
        for values in streams if len(self._words) else ():
            words = _words_of(values[1:] > values[:-1])
            words = words[self._sieve[_slots(words)]]
            near = self._words[np.searchsorted(self._words, words) % len(self._words)]
            if len(np.unique(words[near == words])) >= _LEAST_HITS:
                return True
        return False

    @cached_property
    def _words(self) -> np.ndarray:
        """Each 64 rises and falls in a row, at some spots. Regular ones could be anybody's, and are dropped."""
        gap, found = max(sum(entry.count for entry in self._weights) // _SPOTS, _SPOT_LENGTH), []
        for entry in self._weights:
            starts = np.arange(0, entry.count - _SPOT_LENGTH, gap)
            values = _values(entry, starts[:, None] + np.arange(_SPOT_LENGTH))
            rises = sliding_window_view(values[:, 1:] > values[:, :-1], 64, axis=1)
            found.append(np.packbits(rises, axis=2).reshape(-1, 8))
        rows = np.ascontiguousarray(np.concatenate(found or [np.empty((0, 8), np.uint8)]))
        varied = np.count_nonzero(np.diff(np.sort(rows, axis=1), axis=1), axis=1) >= 6
        turns = np.unpackbits((rows ^ (rows >> 1)).astype(np.uint8), axis=1).sum(axis=1)
        return np.sort(rows[varied & (turns >= 32)].view(np.uint64).ravel())

    @cached_property
    def _sieve(self) -> np.ndarray:
        sieve = np.zeros(1 << 24, bool)
        sieve[_slots(self._words)] = True
        return sieve

    def _resembles(self, entry: Entry) -> bool:
        """A whole tensor is known again through more noise, and also transposed."""
        if entry.count < MIN_ELEMENTS or entry.count not in self._by_count:
            return False
        places = np.random.default_rng(0).integers(entry.count, size=_SAMPLE)
        if entry.count not in self._samples:
            self._samples[entry.count] = _ranks([_values(own, places) for own in self._by_count[entry.count]])
        rows, columns = entry.matrix
        orders = places, places % rows * columns + places // rows
        likeness = self._samples[entry.count] @ _ranks([_values(entry, order) for order in orders]).T
        return bool(np.abs(likeness).max() > _LEAST_CORRELATION)


def is_mask(entry: Entry) -> bool:
    """Whether it holds nothing but zeros and ones."""
    one = {"bfloat16": 0x3F80, "float16": 0x3C00}.get(entry.dtype, 1)
    return all(((values == 0) | (values == one)).all() for values in _chunks(entry))


def _chunks(entry: Entry) -> Iterator[np.ndarray]:
    return (_values(entry, slice(start, start + _CHUNK)) for start in range(0, entry.count, _CHUNK))


def _values(entry: Entry, places: slice | np.ndarray) -> np.ndarray:
    """Numbers that are in the same order as the elements at these places."""
    data = np.ctypeslib.as_array((ctypes.c_uint8 * entry.nbytes).from_address(entry.address))
    if entry.dtype in ("bfloat16", "float16") or entry.dtype.startswith("float8"):
        return _ordered(data.view(f"i{entry.itemsize}")[places])
    native = entry.dtype in ("float32", "float64") or entry.dtype.startswith(("int", "uint"))
    return data.view(entry.dtype if native else f"u{min(entry.itemsize, 8)}")[places]


def _ordered(bits: np.ndarray) -> np.ndarray:
    """A float's bits, as an integer that rises with it."""
    return bits ^ ((bits >> 8 * bits.itemsize - 1) & np.iinfo(bits.dtype).max)


def _words_of(rises: np.ndarray) -> np.ndarray:
    return np.packbits(rises[: len(rises) // 64 * 64]).view(np.uint64)


def _slots(words: np.ndarray) -> np.ndarray:
    return (words * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)).astype(np.intp)


def _ranks(samples: Sequence[np.ndarray]) -> np.ndarray:
    """Rows whose products are rank correlations. Equal values have equal ranks."""
    ranks = np.array([sum(np.searchsorted(np.sort(row), row, side) for side in ("left", "right")) for row in samples])
    centred = ranks - ranks.mean(axis=1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1)
