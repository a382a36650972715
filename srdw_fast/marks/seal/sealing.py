"""The seal: works out the block tags and the directory, and puts back the bits that they displaced."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.marks.bearers.choosing import Bearers
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.pieces import Cut, Proof
from srdw_fast.marks.seal import frames, lodging, tags
from srdw_fast.ops.hashing import MAX_BLOCK_BYTES, hash_tiles
from srdw_fast.ops.low_bits import exchange_low_bits
from srdw_fast.ops.pressing import Tagging
from srdw_fast.ops.shifts import NOTHING, Shift, Sparse
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import Format
from srdw_fast.ops.tensors.table import Span, Spans
from srdw_fast.stored.directory import SCALES_VERSION, Directory, Layout, Listing, Location
from srdw_fast.stored.inventory import Inventory
from srdw_fast.stored.record import Displaced
from srdw_fast.stored.scales import Window

MIN_BLOCK_BYTES = 2048  # a shorter block of float64 could not hold its tag
_PROBED = 4  # blocks
_NO_WORDS = np.empty(0, np.uint64)
UNSEALED = Displaced({}, {})


@dataclass(frozen=True)
class SealSettings:
    """How finely tampering is located."""

    block_bytes: int = 65536  # the size of the blocks that are tagged, and reported if they change
    chunks: Mapping[str, int] = field(default_factory=dict)  # tensors to cut into so many near-equal blocks instead

    def __post_init__(self) -> None:
        if not isinstance(self.block_bytes, int) or not MIN_BLOCK_BYTES <= self.block_bytes <= MAX_BLOCK_BYTES:
            raise InputError(f"block_bytes must be from {MIN_BLOCK_BYTES} to 2^40, not {self.block_bytes!r}")
        for name, count in self.chunks.items():
            if not isinstance(count, int) or count < 1:
                raise InputError(f"tensor {name!r} must have 1 chunk or more, not {count!r}")

    def for_plain_names(self, given: Mapping[str, str]) -> "SealSettings":
        """`given` has the model's own name for each plain one."""
        return replace(self, chunks={plain: self.chunks[name] for plain, name in given.items() if name in self.chunks})

    def layouts(self, entries: Sequence[Entry], grids: Mapping[int, Format]) -> list[Layout]:
        """How each tensor is cut into blocks, given the bearers' grids by number."""
        layouts, known = [], dict[object, Layout]()
        for number, entry in enumerate(entries):
            grid = grids.get(number)
            kind = number if self.chunks else (entry.dtype, entry.shape, grid and grid.name)
            layouts.append(known.get(kind) or known.setdefault(kind, self.layout(entry, grid)))
        return layouts

    def layout(self, entry: Entry, grid: Format | None) -> Layout:
        """How one tensor is cut into blocks. Only a bearer has a grid."""
        chunks = next((self.chunks[name] for name in entry.names if name in self.chunks), 0) if self.chunks else 0
        block = max(1, -(-entry.count // chunks)) if chunks else self.block_bytes // entry.itemsize
        if grid:
            block += block % 2  # so that each block's even elements, which hold its tag, are the tensor's too
        return Layout(entry.dtype, entry.shape, block, grid.name if grid else None)


@dataclass(frozen=True)
class Plan:
    directory: Directory  # without its tags yet
    displaced: Displaced
    pieces: frames.Pieces
    carriers: np.ndarray  # the positions of those pieces' frames
    lodged: lodging.Pieces = field(default_factory=dict)  # in place of `pieces`


class Bed:
    """Where the seal lies in the copies of one model, which differ only in the bearers' normal weights."""

    def __init__(
        self,
        entries: Sequence[Entry],
        copies: Mapping[int, Sequence[Entry]],
        bearers: Bearers,
        key: Key,
        settings: SealSettings,
    ) -> None:
        """`copies` has the further tensors, equal to a numbered one, that will be given its marks."""
        self._entries, self._key, self._numbers = entries, key, np.array(list(bearers), np.int64)
        layouts = settings.layouts(entries, {number: found.grid for number, found in bearers.items()})
        self._blocks = tags.Blocks([(entries[number], layouts[number]) for number in bearers], key)
        self._others = Spans(_blocks_of(entries[n], layout) for n, layout in enumerate(layouts) if not layout.grid)
        with traffic.together():
            carriers, self._digests = self._blocks.carriers_later(), hash_tiles(self._others, key.derive("seal"))
        firsts, self._runs = self._blocks.firsts, carriers().runs
        self.cuts = {
            n: Cut(bearers[n].grid, layouts[n].block, first) for n, first in zip(bearers, firsts, strict=False)
        }
        bare = np.flatnonzero(self._runs[:, 2] < tags.BITS)
        for index in np.unique(np.searchsorted(firsts, bare, "right") - 1).tolist():
            number, own = self._numbers[index], bare[slice(*bare.searchsorted(firsts[index : index + 2]))]
            layouts[number] = replace(layouts[number], bare=tuple((own - firsts[index]).tolist()))
        self._pads = np.concatenate([_NO_WORDS, *(tags.pads(key, entries[n].name, layouts[n]) for n in bearers)])
        self._frames = frames.Places(entries, {number: layouts[number] for number in bearers}, key)
        self._listings = [Listing(tuple(entry.names), True, own) for entry, own in zip(entries, layouts, strict=True)]
        for number, equal in copies.items():
            names = tuple(name for entry in (entries[number], *equal) for name in entry.names)
            self._listings[number] = Listing(names, False, layouts[number])
        self._is_bare = np.repeat([bool(own.grid) for own in layouts], [own.listed for own in layouts])
        self._bare = [
            (number, block * own.block, (1, min(own.block, own.count - block * own.block)))
            for number, own in enumerate(layouts)
            for block in own.bare
        ]

    def plan(
        self, shift: Shift, copy_id: int, message: bytes, inventory: Inventory | None, holders: Sequence[Window]
    ) -> Plan:
        """For the shifted weights. `holders` are scales, which take the directory if the bearers have no room."""
        with traffic.together():
            carriers = self._blocks.carriers_later(shift.of(self._numbers))
            with traffic.at_once():
                plan = self._framed(shift, copy_id, message, inventory, holders)
        words, firsts = carriers().words.tobytes(), self._blocks.firsts
        old = {n: words[8 * first : 8 * stop] for n, first, stop in zip(self.cuts, firsts, firsts[1:], strict=False)}
        return replace(plan, displaced=replace(plan.displaced, tags=old))

    def complete(
        self, plan: Plan, proof: Proof, record: Location | None, undo: ExitStack
    ) -> tuple[Directory, Sparse, Tagging]:
        """The directory, with the tags that it lists, and what the press needs for its frames and the other tags.

        Frames in scales are written at once, and closing `undo` takes them out.
        """
        key, tensors, copy_id = self._key, dict(enumerate(self._entries)) if plan.lodged else {}, plan.directory.copy_id
        digests, secret, listed = self._digests, key.derive("seal"), np.empty(len(self._is_bare), np.uint64)
        if plan.lodged:
            undo.callback(lodging.write, tensors, plan.displaced.lodged)
            lodging.write(tensors, lodging.build(key, plan.lodged, copy_id, bytes(len(plan.directory.to_bytes()))))
            digests = hash_tiles(self._others, secret)
        lots = ([Span(piece.entry, tile_bytes=piece.entry.nbytes) for piece in lot] for lot in proof.lots(self._bare))
        listed[self._is_bare] = np.concatenate([_NO_WORDS, *(_listed(hash_tiles(lot, secret)) for lot in lots)])
        listed[~self._is_bare] = _listed(digests)
        directory = plan.directory.completed(listed, record)
        data = directory.to_bytes()
        lodging.write(tensors, lodging.build(key, plan.lodged, copy_id, data))
        bits = frames.bits_of(frames.build(self._entries, key, plan.pieces, copy_id, data))
        return directory, Sparse(plan.carriers, bits), Tagging(secret, self._runs, self._pads, copy_id)

    def probe_later(self, marked: Sequence[Entry], copy_id: int) -> Callable[[], bool]:
        """Whether the first few blocks of the largest bearer hold their tags. To check all would take another hash.

        It serves a `traffic.together` block, and gives a function to call after that.
        """
        if not self.cuts:
            return lambda: True
        span, count = self._blocks.spans[0], min(_PROBED, self._blocks.firsts[1])
        number = int(self._numbers[0])
        heads, runs = [replace(span, entry=marked[number].head(count * self.cuts[number].block))], self._runs[:count]
        (bits, _), digests = exchange_low_bits(heads, 0), hash_tiles(heads, self._key.derive("seal"), runs)

        def holds() -> bool:
            values = tags.values_of(np.packbits(bits).view(np.uint64), digests) - self._pads[:count]
            return bool((values == copy_id)[runs[:, 2] == tags.BITS].all())

        return holds

    def _framed(
        self, shift: Shift, copy_id: int, message: bytes, inventory: Inventory | None, holders: Sequence[Window]
    ) -> Plan:
        listed = np.zeros(len(self._is_bare), np.uint64)
        for held in [inventory, replace(inventory, tags=None)] if inventory else [None]:
            directory = Directory(copy_id, message, self._listings, listed, inventory=held)
            length = len(directory.to_bytes())
            if dealt := self._frames.plan(shift, length):
                return Plan(directory, Displaced({}, dealt[1]), dealt[0], dealt[2])
            if lodged := lodging.plan(self._entries, holders, length, frames.REPLICAS):
                directory = replace(directory, version=SCALES_VERSION)
                return Plan(directory, Displaced({}, {}, lodged[1]), {}, NOTHING.positions, lodged[0])
        raise InputError(
            f"the model is too small to mark: its weights cannot hold the {length:,} bytes that list its "
            f"{len(self._entries):,} tensors and the message"
        )


def _blocks_of(entry: Entry, layout: Layout) -> Span:
    return Span(entry, tile_bytes=layout.block * entry.itemsize)


def _listed(digests: np.ndarray) -> np.ndarray:
    """The tags of blocks that do not hold their own."""
    return digests.view(np.uint64)[:, 0]


def undo(tensors: Tensors, key: Key, directory: Directory, displaced: Displaced) -> None:
    present = [number for number in displaced.tags if number in tensors]
    bearers = tags.Blocks([(tensors[number], directory.listings[number].layout) for number in present], key)
    bearers.write(np.frombuffer(b"".join(displaced.tags[number] for number in present), np.uint64))
    frames.write(tensors, directory.grids, key, displaced.frames)
    lodging.write(tensors, displaced.lodged)
