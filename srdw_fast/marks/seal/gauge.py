"""What a directory says that each block must measure, and how blocks are measured.

All that follows from the directory and the key is kept with the directory, so checking a copy again builds nothing.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks.seal import lodging, tags
from srdw_fast.ops.hashing import hash_around_tags, longest_tile
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Table
from srdw_fast.stored.directory import SCALES_VERSION, Directory, Layout
from srdw_fast.stored.scales import Window

Tensors = Sequence[tuple[Entry, Layout]]


class _Cut:
    """The blocks of some tensors. It holds neither their memory nor the key."""

    def __init__(self, tensors: Tensors, key: Key) -> None:
        blocks = tags.Blocks(tensors, key)
        self.own, self.firsts = blocks.own, blocks.firsts
        self._table, self._longest = Table(blocks.spans).template(), longest_tile(blocks.spans)
        self._borne = np.repeat(np.array([span.bits for span in blocks.spans], bool), np.diff(blocks.firsts))

    def values(self, entries: Sequence[Entry], key: Key) -> np.ndarray:
        bits, digests = hash_around_tags(self._table.on(entries), key.derive("seal"), self.own, self._longest)
        words = np.zeros(len(self.own), np.uint64)
        words[self._borne] = np.packbits(bits).view(np.uint64)
        return tags.values_of(words * self.own, digests)


class _Standard:
    """What an intact copy shows."""

    cut: _Cut | None = None  # once a suspect has had just the listed tensors

    def __init__(self, key: Key, directory: Directory) -> None:
        self.layouts = layouts = [listing.layout for listing in directory.listings]
        self.outline = [(list(one.names), one.layout.dtype, one.layout.shape) for one in directory.listings]
        counts = np.array([layout.blocks for layout in layouts], np.int64)
        self.firsts = [0, *counts.cumsum().tolist()]
        self.values, listed = np.empty(self.firsts[-1], np.uint64), np.ones(self.firsts[-1], bool)
        for number in directory.grids:
            own, layout = slice(*self.firsts[number : number + 2]), layouts[number]
            self.values[own], listed[own] = tags.pads(key, directory.listings[number].names[0], layout), False
            if layout.bare:
                listed[own][list(layout.bare)] = True
        self.values += np.uint64(directory.copy_id)
        self.values[listed] = directory.tags


class Gauge:
    """For a suspect's tensors in natural order. `holders` are the scales in which the directory may be lodged."""

    own: np.ndarray  # which of the blocks that were last measured hold their own tag

    def __init__(self, entries: Sequence[Entry], key: Key, directory: Directory, holders: Sequence[Window]) -> None:
        self._entries, self._key, self._directory, self._holders = entries, key, directory, holders
        if not (standard := directory.derived.get(key)):
            standard = directory.derived[key] = _Standard(key, directory)
        self._standard: _Standard = standard
        self.wanted = self._standard.values

    @property
    def expected(self) -> list[np.ndarray]:
        """`wanted`, for each listing apart."""
        return [self.wanted[first:stop] for first, stop in pairwise(self._standard.firsts)]

    @cached_property
    def found(self) -> np.ndarray | None:
        """What every block measures, if the suspect has just the listed names, dtypes and shapes."""
        standard, entries = self._standard, self._entries
        if list(map(attrgetter("names", "dtype", "shape"), entries)) != standard.outline:
            return None
        standard.cut = standard.cut or _Cut(list(zip(entries, standard.layouts, strict=True)), self._key)
        return self._measure(standard.cut, entries, standard.layouts)

    def measure(self, tensors: Tensors) -> np.ndarray:
        entries, layouts = [entry for entry, _ in tensors], [layout for _, layout in tensors]
        return self._measure(_Cut(tensors, self._key), entries, layouts)

    def _measure(self, cut: _Cut, entries: Sequence[Entry], layouts: Sequence[Layout]) -> np.ndarray:
        key, directory = self._key, self._directory
        self.own, values = cut.own, cut.values(entries, key)
        if directory.version >= SCALES_VERSION:
            lodged = lodging.blanked(self._entries, key, self._holders, directory.copy_id, directory.to_bytes())
            for holder, blank in lodged:
                for at, entry in enumerate(entries):
                    if entry.address == holder.address and (entry.device, entry.count) == (holder.device, holder.count):
                        values[slice(*cut.firsts[at : at + 2])] = _Cut([(blank, layouts[at])], key).values([blank], key)
        return values
