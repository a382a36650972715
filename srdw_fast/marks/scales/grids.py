"""Finds floats that were rounded in groups, as by quantisation-aware training: within a group, values repeat."""

from collections.abc import Sequence

import numpy as np

from srdw_fast.marks.bearers import samples
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix

_ROWS, _RUN, _MATRICES = 32, 32, 5
_GROUPS = (32, 64, 128, 256)
# Two neighbours are equal once in 200 times on a grid of 8 bits, and once in 1,000 in plain bfloat16.
_LEAST_REPEATS, _ABOVE_CHANCE = 0.003, 3


def mostly_rounded(matrices: Sequence[Entry]) -> bool:
    """Judges by a few of them, so that an ordinary model loses no time."""
    stops = np.cumsum([min(entry.count, 1 << 21) for entry in matrices])  # an embedding is often left as it is
    picked = stops.searchsorted(samples.scattered(_MATRICES, int(stops[-1])), "right") if matrices else ()
    chosen = [matrices[at] for at in picked]
    rows = [np.unique(samples.scattered(_ROWS, entry.matrix[0]))[:, None] * entry.matrix[1] for entry in chosen]
    values = samples.values_at(chosen, [(starts + np.arange(_RUN)).ravel() for starts in rows]).reshape(-1, _RUN)
    return 2 * sum(map(_is_rounded, np.split(values, np.cumsum([len(own) for own in rows]))[:-1])) > _MATRICES


def run_of(matrix: Entry) -> int:
    """How many consecutive weights must move together: 1 if it is on no grid, and a row if its groups are unusual."""
    values = _sample(matrix, _GROUPS[-1] + _RUN, 4 * _ROWS)
    if not _is_rounded(first := values[:, :_RUN]):
        return 1
    within, chance, width = _repeats(first), _repeats(first, np.roll(first, 1, 0)), matrix.matrix[1]
    for group in (group for group in _GROUPS if group < width and not width % group):
        if 2 * _repeats(first, values[:, group : group + _RUN]) < within + chance:
            return group
    return width


def _sample(matrix: Entry, columns: int, rows: int) -> np.ndarray:
    return to_matrix(matrix, np.unique(samples.scattered(rows, matrix.matrix[0])), slice(columns))


def _is_rounded(runs: np.ndarray) -> bool:
    """A grid that all rows share has no groups to move."""
    within = _repeats(runs)
    return within > _LEAST_REPEATS and within > _ABOVE_CHANCE * _repeats(runs, np.roll(runs, 1, 0))


def _repeats(runs: np.ndarray, others: np.ndarray | None = None) -> float:
    """How often a value other than zero equals another in its own run, or one in the other's."""
    own = np.count_nonzero(runs) if others is None else 0
    others = runs if others is None else others
    equal = np.count_nonzero(np.where(runs == 0, np.nan, runs)[:, :, None] == others[:, None, :])
    pairs = int(np.count_nonzero(runs, 1) @ np.count_nonzero(others, 1))
    return (equal - own) / max(pairs - own, 1)
