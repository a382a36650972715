"""The seal's carriers: the lowest bit of every second normal, finite weight, from a keyed place in each tile."""

from collections.abc import Sequence

import numpy as np

from srdw_fast import _native
from srdw_fast.ops.shifts import Shift
from srdw_fast.ops.tensors.table import Out, Span, Table

KEEP = 2  # an incoming value that leaves its carrier alone


def exchange_low_bits(
    spans: Sequence[Span], parity: int, incoming: np.ndarray | None = None, shift: Shift | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Reads `bits` carriers of each tile among its even or odd elements, and writes `incoming` to them if given.

    Returns the bits read, one to a byte (0 where a tile runs out of carriers), and each tile's run: the first element
    tried, one past the last carrier, and the count of carriers. The bits are read as a `shift` leaves them.
    """
    table = Table.of(spans)
    outgoing, runs = np.zeros(table.bit_count, np.uint8), np.empty((table.tile_count, 3), np.int64)
    new = 0 if incoming is None else np.ascontiguousarray(incoming.reshape(table.bit_count), np.uint8)
    for segment in table.segments:
        results = Out(outgoing), Out(runs[segment.tiles], fresh=True)
        segment.run(_native.exchange_low_bits, parity, new, *results, shift and shift.arguments(segment))
    return outgoing, runs
