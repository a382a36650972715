"""Keeps replicas of the seal's directory in the low bits of odd elements, one encrypted frame to a bearer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.seal import lodging
from srdw_fast.ops.low_bits import exchange_low_bits
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS, Format
from srdw_fast.ops.tensors.table import Span
from srdw_fast.stored import frame
from srdw_fast.stored.directory import Layout
from srdw_fast.stored.scales import Window

REPLICAS = 3
_ODD = 1

Pieces = dict[int, range]  # the bytes of the directory that each bearer holds
Frames = dict[int, bytes]


def plan(
    entries: Sequence[Entry], bearers: Mapping[int, Layout], key: Key, length: int
) -> tuple[Pieces, Frames] | None:
    """Deals the replicas out to the bearers in their order. Also gives the bits displaced; None if one won't fit."""
    pieces: Pieces = {}
    displaced, dealt, waiting = {}, 0, list(bearers)
    while waiting and dealt < REPLICAS * length:
        batch, waiting = waiting[: REPLICAS + len(pieces)], waiting[REPLICAS + len(pieces) :]
        spans = [
            _span(entries[n], FORMATS[bearers[n].grid or ""], key, min(length + frame.OVERHEAD, entries[n].count // 16))
            for n in batch
        ]
        for number, (old, run) in zip(batch, _read(spans), strict=True):
            start, layout = dealt % length, bearers[number]
            size = min(length - start, len(old) - frame.OVERHEAD)
            # The directory holds a bare block's tag, so that block cannot also hold the directory.
            circular = any(run.start // layout.block <= block <= run.stop // layout.block for block in layout.bare)
            if size > 0 and dealt < REPLICAS * length and not circular:
                pieces[number], displaced[number] = range(start, start + size), old[: size + frame.OVERHEAD]
                dealt += size
    return (pieces, displaced) if dealt >= length else None


def build(entries: Sequence[Entry], key: Key, pieces: Pieces, copy_id: int, directory: bytes) -> Frames:
    return {n: frame.to_bytes(key, entries[n].count, copy_id, directory, piece) for n, piece in pieces.items()}


def write(tensors: Tensors, grids: Mapping[int, Format], key: Key, frames: Frames) -> None:
    present = {number: data for number, data in frames.items() if number in tensors}
    spans = [_span(tensors[number], grids[number], key, len(data)) for number, data in present.items()]
    exchange_low_bits(spans, _ODD, np.unpackbits(np.frombuffer(b"".join(present.values()), np.uint8)))


def read(entries: Sequence[Entry], key: Key, holders: Sequence[Window] = ()) -> tuple[list[bytes], int]:
    """Each directory that can be put together from authentic frames, and how many places were tried."""
    probes = [_span(e, grid, key, frame.PROBE_BYTES) for e in entries if is_large(e) for grid in e.format.grids()]
    framed = []
    for span, (probe, _) in zip(probes, _read(probes), strict=True):
        if length := frame.length_of(key, span.entry.count, probe):
            framed.append(replace(span, bits=8 * length))
    lodged = lodging.read(entries, key, holders)
    return frame.directories_in(key, [*(data for data, _ in _read(framed)), *lodged.values()]), len(probes) + len(
        holders
    )


def _read(spans: Sequence[Span]) -> list[tuple[bytes, range]]:
    """The whole bytes that each span's carriers hold, and the elements among which they lie."""
    bits, runs = exchange_low_bits(spans, _ODD)
    data, start, found = np.packbits(bits).tobytes(), 0, []
    for span, (first, stop, count) in zip(spans, runs.tolist(), strict=True):
        found.append((data[start : start + count // 8], range(first, stop)))
        start += span.bits // 8
    return found


def _span(entry: Entry, grid: Format, key: Key, length: int) -> Span:
    seed = key.seed("frame place", b"%d" % entry.count)
    return Span(entry, grid, seed, tile_bytes=entry.nbytes, bits=8 * length)
