"""Keeps replicas of the seal's directory in the low bits of odd elements, one encrypted frame to a bearer."""

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.patches import Tensors
from srdw_fast.ops.low_bits import exchange_low_bits
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS, Format
from srdw_fast.ops.tensors.table import Span
from srdw_fast.stored.directory import Layout

REPLICAS = 3
_ODD = 1
_PROBE_BYTES = 8  # the length of the rest, masked; its high half is zero, which tells a frame from noise
_PIECE = struct.Struct("<QII")  # copy id, length of the directory, offset of this piece
_OVERHEAD = _PROBE_BYTES + ENCRYPTION_OVERHEAD + _PIECE.size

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
            _span(entries[n], FORMATS[bearers[n].grid or ""], key, min(length + _OVERHEAD, entries[n].count // 16))
            for n in batch
        ]
        for number, (old, run) in zip(batch, _read(spans), strict=True):
            start, layout = dealt % length, bearers[number]
            size = min(length - start, len(old) - _OVERHEAD)
            # The directory holds a bare block's tag, so that block cannot also hold the directory.
            circular = any(run.start // layout.block <= block <= run.stop // layout.block for block in layout.bare)
            if size > 0 and dealt < REPLICAS * length and not circular:
                pieces[number], displaced[number] = range(start, start + size), old[: size + _OVERHEAD]
                dealt += size
    return (pieces, displaced) if dealt >= length else None


def build(entries: Sequence[Entry], key: Key, pieces: Pieces, copy_id: int, directory: bytes) -> Frames:
    frames = {}
    for number, piece in pieces.items():
        plain = _PIECE.pack(copy_id, len(directory), piece.start) + directory[piece.start : piece.stop]
        sealed = key.encrypt("frame", plain)
        frames[number] = (len(sealed) ^ _mask(entries[number], key)).to_bytes(_PROBE_BYTES, "little") + sealed
    return frames


def write(tensors: Tensors, grids: Mapping[int, Format], key: Key, frames: Frames) -> None:
    present = {number: frame for number, frame in frames.items() if number in tensors}
    spans = [_span(tensors[number], grids[number], key, len(frame)) for number, frame in present.items()]
    exchange_low_bits(spans, _ODD, np.unpackbits(np.frombuffer(b"".join(present.values()), np.uint8)))


def read(entries: Sequence[Entry], key: Key) -> tuple[list[bytes], int]:
    """Each directory that can be put together from authentic frames, and how many places were tried."""
    probes = [_span(e, grid, key, _PROBE_BYTES) for e in entries if is_large(e) for grid in e.format.grids()]
    framed = []
    for span, (probe, _) in zip(probes, _read(probes), strict=True):
        length = int.from_bytes(probe, "little") ^ _mask(span.entry, key)
        if _OVERHEAD < _PROBE_BYTES + length <= span.entry.count // 16:
            framed.append(replace(span, bits=8 * (_PROBE_BYTES + length)))
    copies = defaultdict(list)
    for frame, _ in _read(framed):
        if (plain := key.decrypt("frame", frame[_PROBE_BYTES:])) and len(plain) >= _PIECE.size:
            copy_id, length, start = _PIECE.unpack_from(plain)
            copies[copy_id, length].append((start, plain[_PIECE.size :]))
    directories = []
    for (_, length), pieces in copies.items():
        joined = bytearray()
        for start, piece in sorted(pieces):
            if start <= len(joined):
                joined += piece[len(joined) - start :]
        if len(joined) == length:
            directories.append(bytes(joined))
    return directories, len(probes)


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


def _mask(entry: Entry, key: Key) -> int:
    return key.seed("frame mask", b"%d" % entry.count)
