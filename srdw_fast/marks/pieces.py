"""Pieces of a copy, which are made a few at a time where the whole is not wanted in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks.bearers import masks
from srdw_fast.marks.bearers.choosing import Bearers
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.ops.fingerprint import BINS, from_row, read_fingerprint
from srdw_fast.ops.pressing import Sheet, press
from srdw_fast.ops.shifts import NOTHING, Shift, Sparse
from srdw_fast.ops.tensors import pages
from srdw_fast.ops.tensors.entry import HOST, Entry
from srdw_fast.ops.tensors.formats import Format
from srdw_fast.ops.tensors.table import TILE_BYTES, Span
from srdw_fast.ops.tensors.transfers import blank
from srdw_fast.stored.plan import Slot

LOT_BYTES, _GPU_LOT_BYTES = 1 << 22, 1 << 27

Rows = tuple[int, int, tuple[int, int]]  # a tensor's number, the index of an element, and a shape from there on


class Piece(NamedTuple):
    number: int  # of the tensor
    start: int  # the index of its first element there
    entry: Entry  # the memory that takes it


class Cut(NamedTuple):
    """How a tensor is cut into tiles."""

    grid: Format
    block: int  # elements
    first: int = 0  # the number of its first block in the seal


def sheet_of(pieces: Sequence[Piece], sources: Sequence[Entry], cuts: Mapping[int, Cut]) -> Sheet:
    spans = [Span(entry, cuts[n].grid, tile_bytes=cuts[n].block * entry.itemsize) for n, _, entry in pieces]
    blocks = [cuts[number].first + start // cuts[number].block for number, start, _ in pieces]
    return Sheet(spans, [sources[piece.number] for piece in pieces], [piece.start for piece in pieces], blocks)


def were_read(pieces: Iterable[Piece], sources: Sequence[Entry]) -> None:
    """Lets a mapped file's pages go as these pieces of it are done with."""
    for number, start, entry in pieces:
        if isinstance(memory := sources[number].memory, np.ndarray):
            pages.was_read(memory.reshape(-1).view(np.uint8)[start * entry.itemsize :][: entry.nbytes])


@dataclass(frozen=True)
class Proof:
    """A copy without its seal, of which any rows can be looked at."""

    sources: Sequence[Entry]
    bearers: Bearers
    shift: Shift
    moves: Sparse | None = None

    def lots(self, wanted: Iterable[Rows]) -> Iterator[list[Piece]]:
        """Makes those rows in new memory, in order, and a few megabytes at a time."""
        lot, size = list[Piece](), 0
        for number, start, shape in wanted:
            lot.append(Piece(number, start, blank(self.sources[number], shape)))
            if (size := size + lot[-1].entry.nbytes) >= _lot_bytes(lot[-1].entry):
                yield self._made(lot)
                lot, size = [], 0
        if lot:
            yield self._made(lot)

    def sums(self, key: Key, layers: Sequence[Sequence[tuple[int, Slot]]]) -> list[np.ndarray]:
        """Each pattern's bins, given the number and the slot of each of its matrices."""
        placed: dict[int, list[tuple[int, Slot]]] = {}
        for layer, slots in enumerate(layers):
            for number, slot in slots:
                placed.setdefault(number, []).append((layer, slot))
        sums = np.zeros((len(layers), BINS), np.int64)
        wanted = (rows for n, own in placed.items() for rows in self._rows(n, any(slot.mask for _, slot in own)))
        for lot in self.lots(wanted):
            spans: list[list[Span]] = [[] for _ in layers]
            for number, start, entry in lot:
                matrix = self.sources[number].matrix
                for layer, slot in placed[number]:
                    seed = from_row(pattern.seed(matrix, key, slot, layer), start // matrix[1])
                    values = masks.applied(entry, slot.mask) if slot.mask else entry
                    spans[layer].append(Span(values, seed=seed, setting=slot.weight))
            sums += [read_fingerprint(own)[0] for own in spans]
        return list(sums)

    def _rows(self, number: int, whole: bool) -> Iterator[Rows]:
        entry = self.sources[number]
        height, width = entry.matrix
        step = height if whole else max(1, _lot_bytes(entry) // (width * entry.itemsize))
        return ((number, top * width, (min(step, height - top), width)) for top in range(0, height, step))

    def _made(self, lot: list[Piece]) -> list[Piece]:
        grids = {n: self.bearers[n].grid if n in self.bearers else entry.format for n, _, entry in lot}
        cuts = {number: Cut(grid, TILE_BYTES // self.sources[number].itemsize) for number, grid in grids.items()}
        press(sheet_of(lot, self.sources, cuts), self.shift.of([piece.number for piece in lot]), self.moves or NOTHING)
        were_read(lot, self.sources)
        return lot


def _lot_bytes(entry: Entry) -> int:
    return LOT_BYTES if entry.device == HOST else _GPU_LOT_BYTES
