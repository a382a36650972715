"""Whether a model takes the scale pattern, in cells of which size, and how far each bin is pushed."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.fingerprint.planning import TARGETS, Cost
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.scales import grids, pattern
from srdw_fast.marks.scales.windows import Handle, handle_of
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.transfers import to_bytes
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.scales import MAX_STEP, Move, Shift, Window

_FREE_CHANGE, _MOST_BOOST, _LEAST_BOOST = 0.005, 4, 0.4
_RESERVE = 0.9  # of the allowance; the rest is for correcting bins that miss
_CROWD, _ROUNDS, _DAMPING = 64, 4, 0.8  # with fewer cells in a bin, the pattern is tried and corrected
_TARGET_SQUARE = sum(target**2 for target in TARGETS) / len(TARGETS)
_FINEST, _SAMPLE = 23, 4096


@dataclass(frozen=True)
class Plan:
    """What the patterns of all copies have in common."""

    matrices: list[tuple[Entry, Slot]]  # all that a reader reads
    size: int
    moves: tuple[Move, ...]
    own: np.ndarray  # the unmarked bins
    levers: np.ndarray  # how far a step moves each
    heaviest: int  # of the moved matrices' weights
    is_sparse: bool
    boost: float = 1

    @property
    def spread(self) -> float:
        return math.sqrt(sum(value * value for value in self.own.tolist()) / BINS)

    def change(self, pushes: np.ndarray) -> float:
        """The relative RMS change of the largest matrices."""
        square = math.fsum(np.square(pushes / self.levers).tolist()) / BINS
        return math.sqrt(square) * self.heaviest / 2**pattern.STEP_BITS

    def cost(self, boost: float) -> float:
        """The mean over all messages."""
        return math.hypot(self.change(self.own), boost * self._unit_cost)

    @property
    def allowances(self) -> Cost:
        return Cost(self.cost(_LEAST_BOOST) / _RESERVE, self.cost(1) / _RESERVE)

    def within(self, max_change: float) -> "Plan | None":
        room = math.sqrt(max((_RESERVE * max_change) ** 2 - self.cost(0) ** 2, 0)) / self._unit_cost
        boost = min(max(_FREE_CHANGE / self._unit_cost, 1), _MOST_BOOST, room)
        return replace(self, boost=boost) if boost >= _LEAST_BOOST else None

    def read(self, key: Key) -> np.ndarray:
        return pattern.read(self.matrices, key, [self.size])[self.size]

    def shift(self, tensors: Tensors, key: Key, message: bytes, max_change: float) -> Shift:
        """Each bin is brought to its target, which also cancels the model's own reading, and any earlier mark."""
        signs = [codes.pilot(key, "fingerprint"), codes.encode(key, message), *codes.copy_codes(key, [message])]
        goals = np.concatenate(signs) * np.repeat(TARGETS, codes.LENGTH) * (self.boost * self.spread)
        pushes = goals - self.own
        for _ in range(_ROUNDS * self.is_sparse):
            tried = pattern.apply(tensors, key, self._shift(pushes, max_change))
            try:
                pushes = pushes + _DAMPING * (goals - self.read(key))
            finally:
                pattern.undo(tensors, key, tried)
        return self._shift(pushes, max_change)

    def _shift(self, pushes: np.ndarray, max_change: float) -> Shift:
        steps = pushes * min(1, max_change / self.change(pushes)) / self.levers
        return Shift(np.rint(steps).clip(-MAX_STEP, MAX_STEP).astype(np.int64), self.moves)

    @property
    def _unit_cost(self) -> float:
        return self.change(np.full(BINS, self.spread * math.sqrt(_TARGET_SQUARE)))


def is_quantised(matrices: Sequence[tuple[Entry, Slot]]) -> bool:
    """Whether most of the pattern would lie in packed matrices, or in floats on a grid."""
    packed = [(entry, slot) for entry, slot in matrices if entry.view]
    return 2 * _mass(packed) > _mass(matrices) or grids.mostly_rounded([entry for entry, _ in matrices])


def plan(
    matrices: list[tuple[Entry, Slot]], numbers: Mapping[Entry, int], floats: Collection[int], key: Key
) -> Plan | None:
    """The cheapest of the sizes that move the most weights. Only tensors in `numbers` move, and floats in `floats`."""
    tensors, handles = {number: entry for entry, number in numbers.items()}, {}
    for entry, slot in matrices:
        if (handle := handle_of(entry, numbers)) and (handle.is_packed or handle.windows[0].number in floats):
            handles[entry, slot] = handle if handle.is_packed else replace(handle, run=grids.run_of(entry))
    movable = {
        size: {
            (entry, slot): handle
            for (entry, slot), handle in handles.items()
            if (place := pattern.place_of(entry.matrix, slot, size)) and not place.cell % handle.run
        }
        for size in pattern.SIZES
    }
    masses = {size: _mass(own) for size, own in movable.items() if 2 * _mass(own) > _mass(matrices)}
    most = max((mass for size, mass in masses.items() if size != pattern.ROWS), default=0)
    # Rescaling rows would cancel a pattern in whole rows, so that is the last resort.
    sizes = [size for size, mass in masses.items() if mass >= 0.9 * most and not (most and size == pattern.ROWS)]
    sums = pattern.read(matrices, key, sizes)
    units = {
        window: _unit(tensors[window.number], window) if handle.unit is None else (handle.unit, 0)
        for handle in (handles.values() if sums else ())
        for window in handle.windows
    }
    plans = (_plan(matrices, movable[size], units, key, size, own) for size, own in sums.items())
    return min((one for one in plans if one.levers.all() and one.spread), key=lambda one: one.cost(1), default=None)


def _plan(
    matrices: list[tuple[Entry, Slot]],
    handles: Mapping[tuple[Entry, Slot], Handle],
    units: Mapping[Window, tuple[int, int]],
    key: Key,
    size: int,
    own: np.ndarray,
) -> Plan:
    moves, levers, cells = list[Move](), np.zeros(BINS), 0
    for (entry, slot), handle in handles.items():
        place = pattern.place_of(entry.matrix, slot, size)
        assert place
        moves += [Move(w, handle.order, place, units[w][0] * slot.weight, units[w][1]) for w in handle.windows]
        kept = math.prod(1 - 1 / side for side in place.cells if side > 1)  # the means take the rest
        pull = pattern.say_of(place, slot) * slot.weight * kept * pattern.LEVELS_PER_CHANGE / 2**pattern.STEP_BITS
        levers += np.bincount(pattern.keyed(key, place)[0], minlength=BINS) * pull
        cells += math.prod(place.cells)
    heaviest = max(slot.weight for _, slot in handles)
    return Plan(matrices, size, tuple(moves), own, levers, heaviest, cells < _CROWD * BINS)


def _unit(entry: Entry, window: Window) -> tuple[int, int]:
    """How many steps of their grid make up one of these numbers, typically, and how many bits lie below that grid.

    K-quants' scales are often subnormal, so the format alone does not say.
    """
    stored, patterns = FORMATS[window.dtype], window.over(to_bytes(entry))
    used = int(np.bitwise_or.reduce(patterns, axis=None))
    spare = next(bits for grid in stored.grids() if not used % (1 << (bits := stored.mantissa - grid.mantissa)))
    spare, one = max(spare, stored.mantissa - _FINEST), 1 << stored.mantissa
    sample = patterns[:: max(window.count // _SAMPLE, 1) | 1].ravel().astype(np.uint64) & np.uint64(stored.sign - 1)
    wholes = np.where(sample < one, sample, sample % one + one) >> np.uint64(spare)
    if not len(wholes := wholes[wholes > 0]):
        return 0, spare
    return round(len(wholes) / math.fsum((1 / np.maximum(wholes, np.median(wholes) / 2)).tolist())), spare


def _mass(matrices: Collection[tuple[Entry, Slot]]) -> int:
    return sum(entry.count * slot.weight**2 for entry, slot in matrices)
