"""Reading the scale pattern: the energies of runs of weights, and the levels of cells in bins."""

from collections.abc import Sequence

import numpy as np

from srdw_fast import _native
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Out, Span, Table

LONGEST_RUN = 64


def run_energies(entries: Sequence[Entry], run: int) -> np.ndarray:
    """The float32 sum of squares of each `run` consecutive weights, added by pairs of neighbours."""
    if LONGEST_RUN % run or any(entry.count % run or not entry.is_float for entry in entries):
        raise ValueError(f"runs of {run} must divide {LONGEST_RUN}, and each floating-point tensor")
    table = Table([Span(entry) for entry in entries])
    energies = np.empty(table.element_count // run, np.float32)
    for segment in table.segments:
        own = energies[segment.elements.start // run : segment.elements.stop // run]
        segment.run(_native.run_energies, run, Out(own, fresh=True))
    return energies


def bin_levels(energies: np.ndarray, draws: bytes, say: int) -> np.ndarray:
    """Each bin's sum of the signed, centred levels of a matrix's cells, times `say`.

    `draws` has four bytes for the start of each round of the bins, and then one for each cell's sign.
    """
    if len(draws) != 4 * -(-energies.size // BINS) + energies.size:
        raise ValueError("the cells and the draws do not fit together")
    energies, (rows, across) = np.ascontiguousarray(energies, np.float32), energies.shape
    arrays = np.empty(energies.size, np.int32), np.zeros(2 * across, np.int64), np.zeros(BINS, np.int64)
    keyed = np.frombuffer(draws, np.uint8).ctypes.data
    _native.bin_levels(1, energies.ctypes.data, rows, across, keyed, say, *(array.ctypes.data for array in arrays))
    return arrays[-1]
