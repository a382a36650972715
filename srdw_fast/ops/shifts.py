"""A copy's weights as a function of the original's, for the kernels that read or make it. Mirrors csrc/core/shift.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from srdw_fast import _native
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Segment

# The columns of a tensor's origin. A seed and a weight for each layer follow.
DATA, POSITION, COLUMNS, REACH, START, BLOCK, SLOTS = range(7)


class Sparse(NamedTuple):
    """A value for each of some weights."""

    positions: np.ndarray  # increasing int64, counted across the whole model
    values: np.ndarray

    def arguments(self, dtype: type) -> tuple[np.ndarray, np.ndarray, int]:
        positions = np.ascontiguousarray(self.positions, np.int64)
        return positions, np.ascontiguousarray(self.values.reshape(len(positions)), dtype), len(positions)


NOTHING = Sparse(np.empty(0, np.int64), np.empty(0, np.uint64))


def origins(entries: Sequence[Entry], layers: int = 0) -> np.ndarray:
    """A row for each of a model's tensors, none of which moves yet."""
    rows = np.zeros((len(entries), SLOTS + 2 * layers), np.uint64)
    counts = np.array([entry.count for entry in entries], np.uint64)
    rows[:, POSITION], rows[:, COLUMNS] = counts.cumsum() - counts, counts
    return rows


@dataclass(frozen=True)
class Shift:
    """Each layer moves weights as `shift_fingerprint` would, and then the `kept` ones take their bit patterns."""

    origins: np.ndarray  # a row for each tensor; no weight's bit pattern moves further than its REACH
    steps: Sequence[np.ndarray] = ()  # of each layer's bins
    kept: Sparse = NOTHING

    def of(self, numbers: Sequence[int] | np.ndarray) -> "Shift":
        """For a kernel whose spans are these tensors."""
        return Shift(self.origins[numbers], self.steps, self.kept)

    def arguments(self, segment: Segment) -> tuple[Any, ...]:
        steps = np.empty((len(self.steps), _native.STEPS), np.int32)
        for row, own in zip(steps, self.steps, strict=True):
            row[: _native.BINS], row[_native.BINS :] = own, own[: _native.STEPS - _native.BINS]
        return self.origins[segment.spans], len(steps), steps, *self.kept.arguments(np.uint64)
