"""A long payload, in further patterns over the fingerprint's weights. Each pattern's bins hold one Reed-Solomon block.

A bin's reading is moved to the nearest point of one of two interleaved lattices, which a keyed dither hides (dither
modulation). That costs less than giving it a sign, since the model's own reading is not cancelled.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.bearers.choosing import is_matrix
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import Entry, is_unstacked, matrix_shape, plain_shape
from srdw_fast.stored import packet
from srdw_fast.stored.plan import Slot

MAX_BYTES = packet.MAX_PAYLOAD_BYTES

_PARITY = 48
_DATA = BINS // 8 - _PARITY
_ERASURES = (0, 12, 24)

# The distance between the two lattices, in an unmarked bin's spread. A block reads while noise is under a fifth of it.
_LEAST_SPACING, _FULL_SPACING = 0.5, 2.6
# Attacks rescale readings, so a reader finds the spacing anew: these are its reciprocals, in the reading's own RMS.
_DENSITIES = np.arange(50, 250)[:, None] / 100


def checked(payload: bytes | None) -> bytes | None:
    if payload is not None and not isinstance(payload, bytes):
        raise InputError(f"payload must be bytes, not {type(payload).__name__}")
    if payload is not None and not 1 <= len(payload) <= MAX_BYTES:
        raise InputError(f"payload has {len(payload):,} bytes; it may have 1 to {MAX_BYTES:,}")
    return payload


def layers(length: int) -> int:
    """How many patterns a payload of that many bytes takes."""
    return -(-(length + packet.OVERHEAD) // _DATA)


def capacity(count: int) -> int:
    return count * _DATA - packet.OVERHEAD


def spacing(strength: float) -> float:
    return _LEAST_SPACING + strength * (_FULL_SPACING - _LEAST_SPACING)


def slots(entries: Sequence[Entry]) -> dict[int, Slot]:
    return pattern.placements(entries, _inner_slots)[""]


def _inner_slots(entries: Sequence[Entry], whole: bool = False) -> dict[int, Slot]:
    """As for the fingerprint, but without heads and vocabularies, whose loss would cost too many bits.

    Shapes tell them apart: no other layer reads their rows, so no width in the model is a multiple of that count.
    """
    shape_of = plain_shape if whole else matrix_shape
    widths = {shape_of(entry.shape)[1] for entry in entries if entry.is_float and entry.count and len(entry.shape) > 1}
    matrices = [
        number for number, entry in enumerate(entries) if is_matrix(entry) and not (whole and is_unstacked(entry.shape))
    ]
    inner = [n for n in matrices if any(width % entries[n].matrix[0] == 0 for width in widths)] or matrices
    return {inner[at]: slot for at, slot in pattern.slots_by_shape([entries[n] for n in inner], whole).items()}


def phases(key: Key, payload: bytes) -> list[np.ndarray]:
    """For each pattern, where each bin's lattice lies, in spacings. A lattice repeats every two."""
    return [bits + _dither(key, layer) for layer, bits in enumerate(_encoded(key, payload), 1)]


def pushes(readings: np.ndarray, phases: np.ndarray, strength: float) -> np.ndarray:
    """The shortest moves onto the lattices."""
    return ((phases - readings / spacing(strength) + 1) % 2 - 1) * spacing(strength)


def read(entries: Sequence[Entry], key: Key) -> bytes | None:
    """The payload in tensors that are in natural order, or None unless it passes authentication."""
    ways = pattern.placements(entries, _inner_slots).values()
    return next(filter(None, (decode(key, _sums(entries, key, chosen)) for chosen in ways)), None)


def decode(key: Key, sums: Iterable[np.ndarray]) -> bytes | None:
    """From each of its patterns' bins. Only as many are taken as it fills."""
    leanings = (_leanings(own, key, layer) for layer, own in enumerate(sums, 1))
    return packet.from_blocks(key, (next(codes.corrections(one, _PARITY, _ERASURES), None) for one in leanings))


def _sums(entries: Sequence[Entry], key: Key, chosen: dict[int, Slot]) -> Iterator[np.ndarray]:
    return (pattern.read(entries, key, chosen, layer).sums for layer in itertools.count(1))


def error_rate(entries: Sequence[Entry], key: Key, payload: bytes) -> float:
    """The share of the coded bits that read wrongly, before error correction."""
    sent, rates = _encoded(key, payload), []
    for chosen in pattern.placements(entries, _inner_slots).values():
        found = [
            _leanings(own, key, layer) < 0
            for layer, own in zip(range(1, len(sent) + 1), _sums(entries, key, chosen), strict=False)
        ]
        rates.append(float(np.mean(np.array(found) != sent)))
    return min(rates)


def _encoded(key: Key, payload: bytes) -> np.ndarray:
    data = packet.to_bytes(key, payload)
    blocks = (data[start : start + _DATA].ljust(_DATA, b"\0") for start in range(0, len(data), _DATA))
    words = b"".join(codes.with_parity(block, _PARITY) for block in blocks)
    return np.unpackbits(np.frombuffer(words, np.uint8)).reshape(-1, BINS)


def _dither(key: Key, layer: int) -> np.ndarray:
    return np.frombuffer(key.stream("payload dither", BINS, b"%d" % layer), np.uint8) / 128


def _leanings(sums: np.ndarray, key: Key, layer: int) -> np.ndarray:
    """For each bin, from 1 on the lattice of the bit 0 to -1 on that of the bit 1."""
    sums = sums.astype(np.float64)
    turns = _DENSITIES * (sums / (math.sqrt(np.square(sums).mean()) or 1)) - _dither(key, layer)
    fits = np.cos((2 * math.pi * turns).astype(np.float32)).sum(1)
    return np.cos(math.pi * turns[fits.argmax()])
