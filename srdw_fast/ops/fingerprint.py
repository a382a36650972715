"""Reading and shifting the fingerprint's bins. A span's `setting` is its weight: the worth of a row's RMS."""

from collections.abc import Sequence

import numpy as np

from srdw_fast import _native, progress
from srdw_fast.ops.tensors.table import Out, Span, Table

BINS = _native.BINS
STEP_BITS = 23  # a step times a weight is in 2^-STEP_BITS of a binade
_ROW_STRIDE = 0x9E3779B97F4A7C15  # a seed that is this much higher gives each row the next one's pattern


def from_row(seed: int, row: int) -> int:
    """The seed under which a matrix's rows from that one on keep their pattern."""
    return (seed + row * _ROW_STRIDE) % (1 << 64)


def read_fingerprint(spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's signed sum of scaled, centred magnitudes, and each span's sum of scaled magnitudes."""
    sums, masses = np.zeros(BINS, np.int64), np.zeros(len(spans), np.int64)
    plain = [at for at, span in enumerate(spans) if not span.entry.view]
    found = masses[plain]
    for segment in Table([spans[at] for at in plain], rows=True).segments:
        segment.run(_native.read_fingerprint, Out(sums), Out(found[segment.spans]))
    masses[plain] = found
    viewed = [(at, span) for at, span in enumerate(spans) if span.entry.view]
    for at, span in progress.each(viewed, "dequantise", "matrix") if viewed else ():
        for first, slab in span.entry.view.slabs():
            more, mass = read_fingerprint([Span(slab, seed=from_row(span.seed, first), setting=span.setting)])
            sums += more
            masses[at] += mass[0]
    return sums, masses


def shift_fingerprint(spans: Sequence[Span], steps: np.ndarray, undo: bool = False) -> None:
    """Moves each normal weight's bit pattern by its sign x its bin's step x its span's weight, or moves it back.

    Weights that `find_edges` lists may be ruined: gather them before, and scatter them after.
    """
    for segment in Table(spans, matrices=True).segments:
        segment.run(_native.shift_fingerprint, np.ascontiguousarray(steps.reshape(BINS), np.int32), undo)
