"""Tells computed tables from trained weights.

Along some direction, a table's values follow from the two before them by one linear rule: that is true of waves, ramps,
repeats, decays and whatever is smooth. Training leaves noise that no such rule predicts, and marking only adds to it.
All arithmetic is elementwise and in a fixed order, so every machine gives the same answer.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from srdw_fast.marks.bearers import samples
from srdw_fast.marks.bearers.memory import recalled
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.entry import Entry, matrix_shape

_RUN, _LEAST_NONZERO = 8, 5
_TOLERANCE = 1 / 100  # the rule's RMS error, against the run's own; rounding to bfloat16 leaves up to about 1 / 200
_BLURRED_TOLERANCE, _BLURRED_RUNS, _BLURRED_SHARE = 1 / 4, 32, 0.6
_GLANCE, _LOOK = 8, 96  # runs in each direction: of every tensor, and then of those where any run obeyed
_CROWD, _CROWD_GLANCE = 512, 1  # all but the largest tensors of a model that has very many get a shorter glance
_LEAST_SHARE, _LEAST_RUNS = 0.4, 4
_THIN, _MOST_INTERLEAVED, _MOST_DIVISOR = 32, 16, 4096
_BATCH = 4096  # runs, whose arithmetic then stays in the cache


Tally = tuple[np.ndarray, np.ndarray, np.ndarray]


def find_tables(entries: Sequence[Entry]) -> set[int]:
    """The places of the computed tables among large floating-point tensors."""
    tables = recalled(("tables", frozenset(entries)), lambda: _tables(entries))
    return {place for place, entry in enumerate(entries) if entry in tables} if tables else set()


def _tables(entries: Sequence[Entry]) -> set[Entry]:
    by_size, doubtful = sorted(entries, key=lambda entry: -entry.count), []
    with traffic.together():
        lots = (by_size[:_CROWD], _GLANCE), (by_size[_CROWD:], _CROWD_GLANCE)
        glances = [(lot, _tally_later(lot, runs)) for lot, runs in lots]
    for lot, tally in glances:
        owners, obeying, _ = tally()
        doubtful += [lot[at] for at in np.unique(owners[obeying > 0])]
    owners, obeying, usable = _tally_later(doubtful, _LOOK)()
    return {doubtful[at] for at in owners[(obeying >= _LEAST_RUNS) & (obeying >= _LEAST_SHARE * usable)]}


def find_blurred_later(entries: Sequence[Entry]) -> Callable[[], set[int]]:
    """The places of what may be tables under noise or coarse rounding. The smoothest trained tensors pass too.

    It serves a `traffic.together` block, and gives a function to call after that.
    """
    tally = _tally_later(entries, _BLURRED_RUNS, _BLURRED_TOLERANCE)

    def found() -> set[int]:
        owners, obeying, _ = tally()
        return set(owners[obeying >= _BLURRED_SHARE * _BLURRED_RUNS].tolist())

    return found


def _tally_later(entries: Sequence[Entry], runs: int, tolerance: float = _TOLERANCE) -> Callable[[], Tally]:
    """For each direction of each tensor: the tensor's place, how many runs obey a rule, and how many could tell."""
    if not entries:
        return lambda: (np.empty(0, int), np.empty(0, int), np.empty(0, int))
    indices, orders = zip(*(_probes(entry.shape, runs) for entry in entries), strict=True)
    starts, lengths = np.cumsum([0, *map(len, indices[:-1])]), np.array([len(order) for order in orders])
    read = samples.values_later(entries, indices)

    def tally() -> Tally:
        values = read()[np.concatenate(orders) + starts.repeat(lengths)].reshape(-1, _RUN)
        verdicts = [_obey(values[at : at + _BATCH], tolerance) for at in range(0, len(values), _BATCH)]
        obeying, usable = np.concatenate(verdicts, axis=1).reshape(2, -1, runs).sum(2)
        return np.arange(len(entries)).repeat(lengths // (runs * _RUN)), obeying, usable

    return tally


@lru_cache(maxsize=512)
def _probes(shape: tuple[int, ...], runs: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices to read, and where each element of each run is among them."""
    count, steps = math.prod(shape), np.arange(_RUN)
    strides = _strides(shape) if runs > _CROWD_GLANCE else _axes(shape) or {1}
    wanted = [samples.scattered(runs, count - step * (_RUN - 1))[:, None] + step * steps for step in sorted(strides)]
    indices, order = np.unique(np.concatenate(wanted).ravel(), return_inverse=True)
    return indices, order


def _axes(shape: tuple[int, ...]) -> set[int]:
    return {math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape) if length >= _RUN}


def _strides(shape: tuple[int, ...]) -> set[int]:
    """Each axis, singly and in pairs; the diagonals; and for a flattened table, the row lengths it may have had."""
    count, axes = math.prod(shape), _axes(shape) or {1}
    strides = {stride * step for stride in axes for step in (1, 2)} | {shape[-1] + 1, shape[-1] - 1}
    if min(matrix_shape(shape)) < _THIN:
        strides |= {stride * step for stride in axes for step in range(1, _MOST_INTERLEAVED + 1)}
        divisors = np.arange(1, _MOST_DIVISOR + 1)
        strides |= {*divisors[count % divisors == 0].tolist(), math.isqrt(count) + 1}
    return {stride for stride in strides if 0 < stride * _RUN <= count}


def _obey(runs: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether least squares predicts each run's values from the two before, and whether the run can tell at all."""
    values = np.where(np.isfinite(runs), runs, 0).T.astype(np.float64, order="C")
    usable = (values != 0).sum(0) >= _LEAST_NONZERO
    before, middle, after = values[:-2], values[1:-1], values[2:]
    error = _less(_less(after, middle), _less(before, middle))
    return np.stack([usable & (_dot(error, error) <= tolerance**2 * _dot(middle, middle)), usable])


def _less(values: np.ndarray, direction: np.ndarray) -> np.ndarray:
    length = _dot(direction, direction)
    return values - direction * (_dot(values, direction) / np.where(length > 0, length, 1))


def _dot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    first, *rest = one * other
    return sum(rest, first)
