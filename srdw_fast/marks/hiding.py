"""Hides the record in the model (SRDW 4.3, 4.4), in the exponents of its least important weights.

A weight far below its tensor's typical size could have any of 32 exponents without mattering, but real ones carry
about two bits. Their exponents are compressed, and the record fills the three bits a weight that this frees.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import patches
from srdw_fast.marks.bearers.choosing import Bearers, is_matrix
from srdw_fast.marks.patches import Tensors
from srdw_fast.ops.elements import WINDOW, find_faint
from srdw_fast.ops.shifts import NOTHING, Shift, Sparse
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import Format
from srdw_fast.ops.tensors.table import Span
from srdw_fast.stored import hidden_record
from srdw_fast.stored.directory import Location
from srdw_fast.stored.record import Patch, Patches

_SYMBOL_BITS, _FREED_BITS = 5, 3
_LEVELS = (5, 4, 3)  # binades from a tensor's geometric mean down to the window; the faintest that has room is used
_SHARE_BELOW_MEAN = 0.42  # of bell-shaped weights, this share x t lies below t x their geometric mean, for small t
_SIZE_RANGE = 16  # smaller tensors, against the largest bearer or _LARGE, are too sensitive
_LARGE = 1 << 21


# What to add to each carrier's exponent, wrapping as uint64.
Moves = Patches


def plan(
    entries: Sequence[Entry], bearers: Bearers, shift: Shift, kept: Patches, key: Key, record: bytes
) -> tuple[Location | None, Sparse]:
    """Where to hide the record in the shifted weights, away from those in `kept`, and what to add to exponents.

    The location is None if there is no room.
    """
    matrices = [number for number in bearers if is_matrix(entries[number])]
    least = min(max((entries[number].count for number in matrices), default=0), _LARGE) // _SIZE_RANGE
    needed = (len(record) + 100) * 8 // _FREED_BITS
    for level in _LEVELS:
        tops, expected = {}, {}
        for number in matrices:
            stored, found = entries[number].format, bearers[number]
            top = math.floor(found.mean_exponent + 0.5) - level
            if number in kept:
                top = min(top, int((kept[number].patterns & np.uint64(stored.sign - 1)).min()) >> stored.mantissa)
            if (
                entries[number].count >= least
                and top - WINDOW >= stored.normal_range(found.grid).start >> stored.mantissa
            ):
                tops[number] = top
                expected[number] = found.count * _SHARE_BELOW_MEAN * 2 ** (top - found.mean_exponent - 0.5)
        enough = int(np.cumsum(list(expected.values())).searchsorted(1.25 * needed)) + 1
        for count in sorted({min(enough, len(tops)), len(tops)} - {0}):
            chosen = dict(sorted(list(tops.items())[:count]))
            spans = _spans(entries, {number: bearers[number].grid for number in chosen}, chosen)
            likely = int(2 * sum(expected[number] for number in chosen)) + 1
            positions, depths = find_faint(spans, likely, shift.of(list(chosen)))
            if hidden := _fit(depths, key, record, needed):
                symbols = _to_symbols(hidden)
                changes = depths[: len(symbols)].view(np.int8) - symbols.view(np.int8)
                return Location(len(hidden), chosen), Sparse(positions[: len(symbols)], changes)
    return None, NOTHING


def recover(entries: Sequence[Entry], grids: dict[int, Format], key: Key, location: Location) -> tuple[bytes, Moves]:
    """The record in an intact model, and the moves that put the old exponents back."""
    positions, symbols = find_faint(_spans(entries, grids, location.tops), expected=4 * location.length)
    record, depths = hidden_record.from_bytes(key, _from_symbols(symbols, location.length), len(symbols))
    changes = symbols[: len(depths)].astype(np.int64) - depths
    return record, _moves(dict(enumerate(entries)), location.tops, positions[: len(depths)], changes)


def undoing(tensors: Tensors, planned: Sparse) -> Moves:
    """The moves that take back those of a plan, for all of the model's tensors."""
    return _moves(tensors, tensors, planned.positions, -planned.values.astype(np.int64))


def move(tensors: Tensors, moves: Moves) -> None:
    moved = {}
    for number, (indices, patterns) in patches.read(tensors, patches.places_of(moves)).items():
        change = moves[number].patterns << np.uint64(tensors[number].format.mantissa)
        moved[number] = Patch(indices, patterns + change)
    patches.write(tensors, moved)


def _spans(entries: Sequence[Entry], grids: dict[int, Format], tops: dict[int, int]) -> list[Span]:
    return [Span(entries[number], grids[number], setting=top) for number, top in tops.items()]


def _fit(depths: np.ndarray, key: Key, record: bytes, count: int) -> bytes | None:
    """The first carriers' old depths and the record, encrypted, in no more symbols than there are such carriers."""
    if 8 * (hidden_record.OVERHEAD + len(record)) > _SYMBOL_BITS * len(depths):
        return None
    while True:
        count = min(count, len(depths))
        old = hidden_record.packed_depths(depths[:count])
        lacking = 8 * (hidden_record.OVERHEAD + len(old) + len(record)) - _SYMBOL_BITS * count
        if lacking <= 0:
            return hidden_record.to_bytes(key, old, record)
        if count == len(depths):
            return None
        count += lacking // 2 + count // 64 + 1


def _moves(tensors: Tensors, numbers: Iterable[int], positions: np.ndarray, changes: np.ndarray) -> Moves:
    moves, start = {}, 0
    for number, indices in patches.split(tensors, numbers, positions).items():
        moves[number] = Patch(indices, changes[start : start + len(indices)].view(np.uint64))
        start += len(indices)
    return moves


def _to_symbols(data: bytes) -> np.ndarray:
    """The lowest bits come first. Each five bytes are spread over a word's eight, by halves."""
    words = np.ndarray(-(-len(data) // _SYMBOL_BITS), "<u8", data + bytes(8), strides=_SYMBOL_BITS).copy()
    for bits, mask in ((20, 0xFFFFF), (10, 0x3FF_0000_03FF), (5, 0x1F_001F_001F_001F)):
        words = words & mask | (words >> bits & mask) << bits // _SYMBOL_BITS * 8
    return words.view(np.uint8)[: -(-8 * len(data) // _SYMBOL_BITS)]


def _from_symbols(symbols: np.ndarray, length: int) -> bytes:
    bits = np.unpackbits(symbols[:, None], axis=1, count=_SYMBOL_BITS, bitorder="little")
    return np.packbits(bits.ravel()[: 8 * length], bitorder="little").tobytes()
