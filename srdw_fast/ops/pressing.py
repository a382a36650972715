"""Makes a marked copy from the original in one pass, which shifts, patches, hashes and tags each tile in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast import _native
from srdw_fast.ops import shifts
from srdw_fast.ops.hashing import longest_tile
from srdw_fast.ops.shifts import NOTHING, Shift, Sparse
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span, Spans, Table


@dataclass(frozen=True)
class Tagging:
    """How the seal's blocks get their tags. The arrays have a row for each block of the model."""

    key: bytes
    runs: np.ndarray  # as `exchange_low_bits` gives them; a block with under 64 carriers gets no tag
    pads: np.ndarray
    copy_id: int


class Sheet:
    """Memory to be filled, with the part of the original that each span is a copy of. It can serve many copies.

    A span may lie exactly on its own source, and on no other. `blocks` numbers each one's first tile for `Tagging`.
    """

    def __init__(
        self, spans: Sequence[Span], sources: Sequence[Entry], starts: Sequence[int], blocks: Sequence[int]
    ) -> None:
        for span, source, start in zip(spans, sources, starts, strict=True):
            target = span.entry
            if (target.dtype, target.device) != (source.dtype, source.device) or start + target.count > source.count:
                raise ValueError(f"{target.name} is no part of {source.name}")
        self.spans, self.sources, self.starts, self.blocks = Spans(spans), sources, starts, blocks
        self.longest = longest_tile(spans)
        self.fields = np.array([[source.address for source in sources], starts, blocks], np.uint64).T


def press(
    sheet: Sheet, shift: Shift, moves: Sparse = NOTHING, frames: Sparse = NOTHING, tagging: Tagging | None = None
) -> None:
    """Writes the shifted weights, adds `moves` to their exponents, and sets the lowest bits that `frames` has."""
    shift = Shift(shift.origins.copy(), shift.steps, shift.kept)
    shift.origins[:, [shifts.DATA, shifts.START, shifts.BLOCK]] = sheet.fields
    patches = moves.arguments(np.int8), frames.arguments(np.uint8)
    for segment in Table.of(sheet.spans).segments:
        tags: tuple[object, ...] = (0, 0, 0, None)
        if tagging:
            tags = segment.resident(tagging.runs), segment.resident(tagging.pads), tagging.copy_id, tagging.key
        segment.run(_native.press, shift.arguments(segment), *patches, *tags, sheet.longest)
