"""What a floating-point tensor's contents say about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from srdw_fast import _native
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import Format
from srdw_fast.ops.tensors.table import Out, Span, Table


@dataclass(frozen=True)
class Survey:
    """Describes the normal, finite weights only."""

    grid: Format  # the coarsest format whose mantissa holds them all
    count: int
    negatives: int
    variety: int  # how many of the 32 ways to start a mantissa occur
    mean_exponent: float  # of the exponent field, so with the bias
    outermost: bool  # whether any has the least or the greatest exponent


def survey(entries: Sequence[Entry]) -> list[Survey]:
    statistics = np.zeros((len(entries), 5), np.uint64)
    plain = [at for at, entry in enumerate(entries) if not entry.view]
    statistics[plain] = _statistics([entries[at] for at in plain])
    for own, entry in zip(statistics, entries, strict=True):
        for _, slab in entry.view.slabs() if entry.view else ():
            (more,) = _statistics([slab])
            own[:2] |= more[:2]
            own[2:] += more[2:]
    return _described(entries, statistics)


def survey_later(entries: Sequence[Entry]) -> Callable[[], list[Survey]]:
    """For a `traffic.together` block, and no views: gives a function to call after it."""
    return partial(_described, entries, _statistics(entries))


def _described(entries: Sequence[Entry], statistics: np.ndarray) -> list[Survey]:
    surveys = []
    for entry, (bits_used, mantissas, count, negatives, exponents) in zip(entries, statistics.tolist(), strict=True):
        stored = entry.format
        grid = next(grid for grid in stored.grids() if not bits_used % (1 << stored.mantissa - grid.mantissa))
        variety, mean = mantissas.bit_count(), exponents / max(count, 1)
        surveys.append(Survey(grid, count, negatives, variety, mean, bits_used >= stored.sign))
    return surveys


def _statistics(entries: Sequence[Entry]) -> np.ndarray:
    statistics = np.zeros((len(entries), 5), np.uint64)
    for segment in Table([Span(entry) for entry in entries]).segments:
        segment.run(_native.survey, Out(statistics[segment.spans]))
    return statistics
