"""Reading and shifting the fingerprint's bins. A span's `setting` is its weight: the worth of a row's RMS."""

from collections.abc import Sequence

import numpy as np

from srdw_fast import _native
from srdw_fast.ops.tensors.table import Out, Span, Table

BINS = _native.BINS
STEP_BITS = 23  # a step times a weight is in 2^-STEP_BITS of a binade


def read_fingerprint(spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's signed sum of scaled, centred magnitudes, and each span's sum of scaled magnitudes."""
    sums, masses = np.zeros(BINS, np.int64), np.zeros(len(spans), np.int64)
    for segment in Table(spans, rows=True).segments:
        segment.run(_native.read_fingerprint, Out(sums), Out(masses[segment.spans]))
    return sums, masses


def shift_fingerprint(spans: Sequence[Span], steps: np.ndarray, undo: bool = False) -> None:
    """Moves each normal weight's bit pattern by its sign x its bin's step x its span's weight, or moves it back.

    Weights that `find_edges` lists may be ruined: gather them before, and scatter them after.
    """
    for segment in Table(spans, rows=True).segments:
        segment.run(_native.shift_fingerprint, np.ascontiguousarray(steps.reshape(BINS), np.int32), undo)
