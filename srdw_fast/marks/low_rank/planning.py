"""Works out, from the original and its base alone, which tensors the pattern moves and along which directions."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from srdw_fast import progress
from srdw_fast.keys import Key
from srdw_fast.marks.low_rank import exact, updates
from srdw_fast.marks.low_rank.exact import Rounded
from srdw_fast.marks.low_rank.pattern import UNIT_LEVEL, heights
from srdw_fast.marks.low_rank.updates import Pair, View
from srdw_fast.ops.fingerprint import STEP_BITS
from srdw_fast.ops.survey import survey
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.stored.low_rank import MAX_GAIN, Block, Projection, Push
from srdw_fast.stored.schema import COUNT

_RANK = 8
_FAINTEST = 1 / 32  # of a matrix's strongest direction
_MAX_ROWS = 1 << 18  # in all, which bounds the record, the receipt and the time. The key chooses among more.
_SHORT = 256  # directions up to this length are kept finely, and longer ones in about three bits an element
_HASHED_ROWS = 16
_LN2 = 0.6931471805599453


@dataclass(frozen=True)
class Plan:
    pushes: dict[str, Push] = field(default_factory=dict)  # by the tensor's plain name
    projections: tuple[Projection, ...] = ()


def plan(
    entries: Sequence[Entry], base: Sequence[Entry], key: Key, max_change: float, spared: Collection[Entry] = ()
) -> Plan:
    """An adapter's pushes do not depend on the base, which only adds to its projections."""
    adapter = updates.pairs(entries)
    sources: list[tuple[Pair | Entry, list[View]]] = [*zip(adapter, updates.bases_of_pairs(adapter, base), strict=True)]
    sources += [(entry, [view]) for entry, view in updates.fine_tuned(entries, base)]
    slots = {_slot(_moved(source), key): (source, bases) for source, bases in sources}
    pushes, projections, rows = {}, [], 0
    for slot in progress.each(sorted(slots), "study the update", "matrix"):
        moved = _moved(slots[slot][0])
        free = rows < _MAX_ROWS and moved not in spared and moved.shape[0] > 1
        if free and (found := _planned(*slots[slot], slot, key, max_change)):
            pushes[moved.name], rows = found[0], rows + moved.shape[0]
            projections.append(found[1])
    return Plan(pushes, tuple(projections))


def _moved(source: Pair | Entry) -> Entry:
    return source.second if isinstance(source, Pair) else source


def _slot(entry: Entry, key: Key) -> int:
    """It comes from the unmarked values, so that a sister fine-tune's copies do not read as this one's."""
    rows = np.arange(_HASHED_ROWS) * entry.matrix[0] // _HASHED_ROWS
    return key.seed("low-rank matrix", to_matrix(entry, rows).astype("<f4").tobytes()) % COUNT.stop


def _planned(
    source: Pair | Entry, bases: Sequence[View], slot: int, key: Key, max_change: float
) -> tuple[Push, Projection] | None:
    """None if the update is zero or not finite."""
    grounds = [view.values() for view in bases]
    if isinstance(source, Pair):
        moved, matrices = source.second, source.factors()
        weights = matrices[0]
    else:
        moved, weights = source, to_matrix(source)
        with np.errstate(over="ignore", invalid="ignore"):
            matrices = [weights - grounds[0]]
    if not all(matrix.any() and np.isfinite(matrix).all() for matrix in (weights, *matrices)):
        return None
    factors, (rows, width) = [Rounded.of(matrix) for matrix in matrices], weights.shape
    start = np.frombuffer(key.stream("low-rank start", min(_RANK, width) * rows), np.int8).reshape(-1, rows)
    left = exact.leading(factors, start.astype(np.float64))
    right = exact.product(left, factors)
    strengths = exact.lengths(right)
    if not (kept := strengths > _FAINTEST * strengths.max()).any():
        return None
    directions = Block.of(right[kept] / strengths[kept, None], "i1")
    update = Block.of(exact.product(directions.values, exact.transposed(factors)), "i1")
    along = (exact.product(directions.values, [Rounded.of(one.T)]) for one in grounds if np.isfinite(one).all())
    projection = Projection(slot, directions, update, tuple(Block.of(values, "<i2") for values in along))

    # Each left vector gains the pattern, so the moved tensor gains the pattern times its own rows along that vector.
    own = exact.product(left[kept], factors[:1])
    units = np.abs(own).max(1) / 127
    if width > _SHORT:
        units = np.maximum(units, exact.lengths(own) / (2 * math.sqrt(width)))
    change_per_step = exact.mean_magnitude(weights) * _LN2 / 2**STEP_BITS
    changes = max_change * heights(strengths[kept]) / strengths[kept]
    gains = np.rint(units * changes / (math.sqrt(rows) * UNIT_LEVEL * change_per_step)).clip(0, MAX_GAIN)
    coarse = np.rint(own / units[:, None]).astype(np.int8)
    return Push(slot, survey([moved])[0].grid.name, tuple(map(int, gains)), coarse), projection
