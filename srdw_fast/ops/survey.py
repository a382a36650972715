"""What a floating-point tensor's contents say about it."""

from collections.abc import Sequence
from dataclasses import dataclass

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


def survey(entries: Sequence[Entry]) -> list[Survey]:
    statistics = np.zeros((len(entries), 5), np.uint64)
    plain = [at for at, entry in enumerate(entries) if not entry.view]
    statistics[plain] = _statistics([entries[at] for at in plain])
    for own, entry in zip(statistics, entries, strict=True):
        for _, slab in entry.view.slabs() if entry.view else ():
            (more,) = _statistics([slab])
            own[:2] |= more[:2]
            own[2:] += more[2:]
    surveys = []
    for entry, (bits_used, mantissas, count, negatives, exponents) in zip(entries, statistics.tolist(), strict=True):
        stored = entry.format
        grid = next(grid for grid in stored.grids() if not bits_used % (1 << stored.mantissa - grid.mantissa))
        surveys.append(Survey(grid, count, negatives, mantissas.bit_count(), exponents / max(count, 1)))
    return surveys


def _statistics(entries: Sequence[Entry]) -> np.ndarray:
    statistics = np.zeros((len(entries), 5), np.uint64)
    for segment in Table([Span(entry) for entry in entries]).segments:
        segment.run(_native.survey, Out(statistics[segment.spans]))
    return statistics
