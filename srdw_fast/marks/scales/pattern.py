"""Gives each cell, a run of a row's weights, a keyed sign and a bin. It reads the cells' sizes, and moves them.

A cell is one or more whole groups of the quantiser, so the next rounding finds the same integers and the new scale.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.scales.windows import editing
from srdw_fast.ops import cells
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.scales import CODES, MOST_CODES, Move, Place, Shift

ROWS = 0
SIZES = (64, 128, 256, ROWS)  # a model's cells have one of these sizes, and a reader tries each
LEVELS_PER_CHANGE = 2048 / math.log(2)  # a level is 1,024 times the binary logarithm of a cell's energy
STEP_BITS = 30
_LEAST_CELL, _SLAB = 16, 1 << 18

Sums = dict[int, np.ndarray]  # the bins, for each of the sizes


def place_of(shape: tuple[int, int], slot: Slot, size: int) -> Place | None:
    """Where the size does not divide a row, cells are shorter. None if the matrix has no part in that pattern."""
    cell = math.gcd(shape[1], size)
    return Place(*shape, slot.rank, cell) if size == ROWS or _LEAST_CELL <= cell < shape[1] else None


def say_of(place: Place, slot: Slot) -> int:
    """A cell's weight in its bin. A longer one's level is steadier, but rows differ whatever their length."""
    return slot.weight * (math.isqrt(place.cell) if place.cell < place.width else 1)


def keyed(key: Key, place: Place) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's bin, sign and dither. Each run of 1,536 cells goes once round the bins, from a keyed start."""
    count, data = math.prod(place.cells), _draws(key, place)
    rounds = -(-count // BINS)
    turns = np.lib.stride_tricks.sliding_window_view(np.arange(2 * BINS) % BINS, BINS)
    bins, draws = turns[np.frombuffer(data, "<u4", rounds) % BINS], np.frombuffer(data, np.int8, offset=4 * rounds)
    return bins.ravel()[:count], draws >> 7 | 1, draws & 127


def _draws(key: Key, place: Place) -> bytes:
    count, context = math.prod(place.cells), b"%d %d %d %d" % (place.height, place.width, place.rank, place.cell)
    return key.stream("scale slot", 4 * -(-count // BINS) + count, context)


def read(matrices: Iterable[tuple[Entry, Slot]], key: Key, sizes: Iterable[int] = SIZES) -> Sums:
    sums = {size: np.zeros(BINS, np.int64) for size in sizes}
    for matrix, slot in matrices:
        places = {size: place for size in sums if (place := place_of(matrix.matrix, slot, size))}
        if not places:
            continue
        energies, found = _energies(matrix, min(place.cell for place in places.values())), {}
        for place in sorted(set(places.values()), key=lambda place: place.cell):  # each joins the cells of the last
            energies = _folded(energies.reshape(math.prod(place.cells), -1)).reshape(place.cells)
            found[place] = cells.bin_levels(energies, _draws(key, place), say_of(place, slot))
        for size, place in places.items():
            sums[size] += found[place]
    return sums


def in_slots(entries: Sequence[Entry], slots: Mapping[int, Slot]) -> list[tuple[Entry, Slot]]:
    return [(entries[number], slot) for number, slot in slots.items()]


def _energies(matrix: Entry, cell: int) -> np.ndarray:
    """Each cell's sum of squares, in an order that is the same on every machine."""
    run, slabs = math.gcd(cell, cells.LONGEST_RUN), iter([matrix])
    if matrix.view:
        slabs = (slab for _, slab in matrix.view.slabs())
    elif run < _LEAST_CELL:  # the energies of such short runs would take as much memory as the matrix
        pieces = (np.ascontiguousarray(to_matrix(matrix, rows)) for rows in _slabs(*matrix.matrix))
        slabs = (Entry.of_array(matrix.name, "float32", piece.shape, 4, piece) for piece in pieces)
    return np.concatenate([_folded(cells.run_energies([slab], run).reshape(-1, cell // run)) for slab in slabs])


def _folded(values: np.ndarray) -> np.ndarray:
    """Each row's sum, by pairs of neighbours for as long as there are such."""
    flat, width = values.ravel(), values.shape[1]
    with np.errstate(all="ignore"):  # a suspect's values may be anything
        while not width % 2:
            flat, width = flat[::2] + flat[1::2], width // 2
        return flat if width == 1 else flat.reshape(-1, width).cumsum(1)[:, -1].copy()


def apply(tensors: Tensors, key: Key, shift: Shift) -> Shift:
    """Gives the shift with the numbers that it spared."""
    return replace(shift, spared=[_move(tensors[m.window.number], key, m, shift.steps, None) for m in shift.moves])


def undo(tensors: Tensors, key: Key, shift: Shift) -> None:
    for move, spared in zip(shift.moves, shift.spared, strict=True):
        if move.window.number in tensors:
            _move(tensors[move.window.number], key, move, shift.steps, spared)


def _move(entry: Entry, key: Key, move: Move, steps: np.ndarray, spared: np.ndarray | None) -> np.ndarray:
    """Adds to each finite magnitude's bit pattern but zero's, unless it would cease to be one. `spared` undoes that."""
    bins, signs, dithers = keyed(key, move.place)
    amounts = (steps[bins] * move.gain * signs + ((2 * dithers.astype(np.int64) + 1) << STEP_BITS - 8)) >> STEP_BITS
    amounts = (amounts if spared is None else -amounts).reshape(move.place.cells) << move.spare_bits
    amounts = amounts.clip(-MOST_CODES, MOST_CODES) if move.window.dtype == CODES else amounts
    (mask, largest), (height, width), left = move.window.magnitudes, move.window.shape, []
    with editing(entry, move.window) as patterns:
        amounts = (amounts[move.order] if len(move.order) else amounts).astype(patterns.dtype)
        for rows in _slabs(height, width):
            own, start = patterns[rows], rows.start * width
            change, below = amounts[rows].repeat(width // amounts.shape[1], 1), (own & mask) - 1
            moving = below < largest  # zero wraps round
            if spared is None:
                stays = np.flatnonzero(moving & (below + change >= largest))
            else:
                stays = spared[(spared >= start) & (spared < start + own.size)] - start
            moving.flat[stays] = False
            own += change * moving
            left.append(stays + start)
    return np.concatenate(left)


def _slabs(height: int, width: int) -> Iterator[slice]:
    rows = max(_SLAB // width, 1)
    return (slice(start, start + rows) for start in range(0, height, rows))
