"""The twin of the fused pass: the same steps, one after the other, on whole tensors."""

from dataclasses import replace

import numpy as np
import torch

from srdw_fast.ops import shifts
from srdw_fast.ops.pressing import Sheet, Tagging
from srdw_fast.ops.shifts import NOTHING, Shift, Sparse
from srdw_fast.ops.tensors.table import Span
from srdw_fast.reference.fingerprint import shifted, within
from srdw_fast.reference.hashing import hash_tiles
from srdw_fast.reference.tensors import carriers, patterns


def press(
    sheet: Sheet, shift: Shift, moves: Sparse = NOTHING, frames: Sparse = NOTHING, tagging: Tagging | None = None
) -> None:
    wholes = shifted([Span(source, span.grid) for span, source in zip(sheet.spans, sheet.sources, strict=True)], shift)
    for span, whole, origin, start, block in zip(
        sheet.spans, wholes, shift.origins, sheet.starts, sheet.blocks, strict=True
    ):
        patterns(span.entry.memory).copy_(patterns(whole.entry.memory)[start : start + span.entry.count])
        patch(span, int(origin[shifts.POSITION]) + start, moves, frames)
        if tagging:
            _tag(span, replace(tagging, runs=tagging.runs[block:], pads=tagging.pads[block:]))


def patch(span: Span, position: int, moves: Sparse, frames: Sparse) -> None:
    """For a span whose first weight has that position."""
    weights, lowest = patterns(span.entry.memory), _lowest_bit(span)
    at, changes = within(moves, position, weights)
    weights[at] += changes << span.entry.format.mantissa
    at, bits = within(frames, position, weights)
    weights[at] = weights[at] & ~(1 << lowest) | bits << lowest


def _lowest_bit(span: Span) -> int:
    return span.entry.format.mantissa - (span.grid or span.entry.format).mantissa


def _tag(span: Span, tagging: Tagging) -> None:
    size, weights, usable = span.tile_bytes // span.entry.itemsize, patterns(span.entry.memory), carriers(span)
    runs, lowest = tagging.runs[: -(-len(weights) // size)], _lowest_bit(span)
    digests = hash_tiles([span], tagging.key, runs).view(np.uint64).tolist()
    for tile, ((start, stop, count), (b, a, *_)) in enumerate(zip(runs.tolist(), digests, strict=True)):
        if count == 64:
            tag = (int(tagging.pads[tile]) + tagging.copy_id - b) * pow(a | 1, -1, 2**64) % 2**64
            bits = torch.from_numpy(np.unpackbits(np.frombuffer(tag.to_bytes(8, "little"), np.uint8))).to(weights)
            at = torch.arange(start, stop, 2, device=weights.device) + tile * size
            at = at[usable[at]]
            weights[at] = weights[at] & ~(1 << lowest) | bits << lowest
