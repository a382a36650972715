"""Keeps replicas of the seal's directory in the low bits of odd elements, one encrypted frame to a bearer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.seal import lodging
from srdw_fast.ops.elements import gather
from srdw_fast.ops.low_bits import exchange_low_bits
from srdw_fast.ops.shifts import POSITION, Shift
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS, Format
from srdw_fast.ops.tensors.table import Span
from srdw_fast.stored import frame
from srdw_fast.stored.directory import Layout
from srdw_fast.stored.scales import Window

REPLICAS = 3
_ODD = 1
_SPARE = 1 << 14  # elements past a frame's end, for the longer messages of later copies

Pieces = dict[int, range]  # the bytes of the directory that each bearer holds
Frames = dict[int, bytes]


class Places:
    """Finds room for frames in the copies of one model. No pattern changes which weights are carriers."""

    def __init__(self, entries: Sequence[Entry], bearers: Mapping[int, Layout], key: Key) -> None:
        self._entries, self._bearers, self._key = entries, bearers, key
        self._tried = 0  # so many bearers have been needed, and are now read together
        self._known: dict[int, np.ndarray] = {}  # the positions of some bearers' first carriers

    def plan(self, shift: Shift, length: int) -> tuple[Pieces, Frames, np.ndarray] | None:
        """Deals the replicas out to the bearers in their order; None if one will not fit.

        It also gives the shifted bits that they displace, and those carriers' positions.
        """
        pieces: Pieces = {}
        displaced, carriers, dealt, tried, waiting = {}, {}, 0, 0, iter(self._bearers)
        while dealt < REPLICAS * length and (batch := list(islice(waiting, max(self._tried, REPLICAS + len(pieces))))):
            spans = [self._span(number, length) for number in batch]
            for number, span, (old, run) in zip(batch, spans, _read(spans, shift.of(batch))(), strict=True):
                start, layout = dealt % length, self._bearers[number]
                size = min(length - start, len(old) - frame.OVERHEAD)
                # The directory holds a bare block's tag, so that block cannot also hold the directory.
                circular = any(run.start // layout.block <= block <= run.stop // layout.block for block in layout.bare)
                if size > 0 and dealt < REPLICAS * length and not circular:
                    pieces[number], displaced[number] = range(start, start + size), old[: size + frame.OVERHEAD]
                    known = self._carriers(number, span, run, 8 * len(old), int(shift.origins[number, POSITION]))
                    carriers[number] = known[: 8 * len(displaced[number])]
                    dealt += size
            tried += len(batch)
        self._tried = tried
        return (pieces, displaced, np.concatenate([carriers[n] for n in sorted(carriers)])) if dealt >= length else None

    def _span(self, number: int, length: int) -> Span:
        entry, grid = self._entries[number], FORMATS[self._bearers[number].grid or ""]
        return _span(entry, grid, self._key, min(length + frame.OVERHEAD, entry.count // 16))

    def _carriers(self, number: int, span: Span, run: range, count: int, position: int) -> np.ndarray:
        """The positions of at least so many, which lie in that run of the tensor at that position."""
        if len(self._known.get(number, ())) < count:
            stored, stop = span.entry.format, min(span.entry.count, run.stop + _SPARE)
            if len(run) < 2 * count:
                self._known[number] = np.arange(position + run.start, position + run.stop, 2)
            else:
                indices = np.arange(run.start, stop, 2)
                carrying = stored.carries(gather([span.entry], indices), span.grid or stored)
                self._known[number] = position + indices[carrying]
        return self._known[number]


def build(entries: Sequence[Entry], key: Key, pieces: Pieces, copy_id: int, directory: bytes) -> Frames:
    return {n: frame.to_bytes(key, entries[n].count, copy_id, directory, piece) for n, piece in pieces.items()}


def write(tensors: Tensors, grids: Mapping[int, Format], key: Key, frames: Frames) -> None:
    present = {number: data for number, data in frames.items() if number in tensors}
    spans = [_span(tensors[number], grids[number], key, len(data)) for number, data in present.items()]
    exchange_low_bits(spans, _ODD, np.unpackbits(np.frombuffer(b"".join(present.values()), np.uint8)))


def bits_of(frames: Frames) -> np.ndarray:
    """In the order of the carriers that `Places.plan` gives."""
    return np.unpackbits(np.frombuffer(b"".join(frames[number] for number in sorted(frames)), np.uint8))


def read(entries: Sequence[Entry], key: Key, holders: Sequence[Window] = ()) -> tuple[list[bytes], int]:
    """Each directory that can be put together from authentic frames, and how many places were tried."""
    probes = _probes(entries, key)
    framed, lodged = _framed(key, probes, _read(probes)), lodging.read(entries, key, holders)
    found = frame.directories_in(key, [*(data for data, _ in _read(framed)()), *lodged.values()])
    return found, len(probes) + len(holders)


def seek_later(entries: Sequence[Entry], key: Key) -> Callable[[], bool]:
    """For a `traffic.together` block: gives a function that says after it whether a frame seems to start anywhere."""
    probes = _probes(entries, key)
    heads = _read(probes)
    return lambda: bool(_framed(key, probes, heads))


def _probes(entries: Sequence[Entry], key: Key) -> list[Span]:
    return [_span(e, grid, key, frame.PROBE_BYTES) for e in entries if is_large(e) for grid in e.format.grids()]


def _framed(key: Key, probes: Sequence[Span], heads: Callable[[], list[tuple[bytes, range]]]) -> list[Span]:
    lengths = (frame.length_of(key, span.entry.count, head) for span, (head, _) in zip(probes, heads(), strict=True))
    return [replace(span, bits=8 * length) for span, length in zip(probes, lengths, strict=True) if length]


def _read(spans: Sequence[Span], shift: Shift | None = None) -> Callable[[], list[tuple[bytes, range]]]:
    """Gives a function for the whole bytes that each span's carriers hold, and the elements among which they lie."""
    bits, runs = exchange_low_bits(spans, _ODD, shift=shift)

    def found() -> list[tuple[bytes, range]]:
        data, starts = np.packbits(bits).tobytes(), accumulate((span.bits // 8 for span in spans), initial=0)
        places = zip(starts, runs.tolist(), strict=False)
        return [(data[start : start + count // 8], range(first, stop)) for start, (first, stop, count) in places]

    return found


def _span(entry: Entry, grid: Format, key: Key, length: int) -> Span:
    seed = key.seed("frame place", b"%d" % entry.count)
    return Span(entry, grid, seed, tile_bytes=entry.nbytes, bits=8 * length)
