"""The seal: plans and writes the block tags and the directory, and puts back the bits that they displaced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.marks.bearers.choosing import Bearers
from srdw_fast.marks.patches import Tensors
from srdw_fast.marks.seal import frames, lodging, tags
from srdw_fast.ops.hashing import MAX_BLOCK_BYTES
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import Format
from srdw_fast.stored.directory import SCALES_VERSION, Directory, Layout, Listing, Location
from srdw_fast.stored.inventory import Inventory
from srdw_fast.stored.record import Displaced
from srdw_fast.stored.scales import Window

MIN_BLOCK_BYTES = 2048  # a shorter block of float64 could not hold its tag


@dataclass(frozen=True)
class SealSettings:
    """How finely tampering is located. `chunks` instead cuts the named tensors into that many blocks, near equal."""

    block_bytes: int = 65536
    chunks: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.block_bytes, int) or not MIN_BLOCK_BYTES <= self.block_bytes <= MAX_BLOCK_BYTES:
            raise InputError(f"block_bytes must be from {MIN_BLOCK_BYTES} to 2^40, not {self.block_bytes!r}")
        for name, count in self.chunks.items():
            if not isinstance(count, int) or count < 1:
                raise InputError(f"tensor {name!r} must have 1 chunk or more, not {count!r}")

    def for_plain_names(self, given: Mapping[str, str]) -> "SealSettings":
        """`given` has the model's own name for each plain one."""
        return replace(self, chunks={plain: self.chunks[name] for plain, name in given.items() if name in self.chunks})

    def layout(self, entry: Entry, grid: Format | None) -> Layout:
        chunks = next((self.chunks[name] for name in entry.names if name in self.chunks), 0) if self.chunks else 0
        block = max(1, -(-entry.count // chunks)) if chunks else self.block_bytes // entry.itemsize
        if grid:
            block += block % 2  # so that each block's even elements, which hold its tag, are the tensor's too
        return Layout(entry.dtype, entry.shape, block, grid.name if grid else None)


@dataclass(frozen=True)
class Plan:
    directory: Directory  # without its tags yet
    pieces: frames.Pieces
    displaced: Displaced
    lodged: lodging.Pieces = field(default_factory=dict)  # in place of `pieces`


def plan(
    entries: Sequence[Entry],
    copies: Mapping[int, Sequence[Entry]],
    bearers: Bearers,
    key: Key,
    copy_id: int,
    message: bytes,
    settings: SealSettings,
    inventory: Inventory | None = None,
    holders: Sequence[Window] = (),
) -> Plan:
    """`copies` has the further tensors, equal to a numbered one, that will be given its marks.

    `holders` are scales, which take the directory if the bearers have no room for it.
    """
    layouts = [settings.layout(entry, bearers[n].grid if n in bearers else None) for n, entry in enumerate(entries)]
    blocks = tags.Blocks([(entries[number], layouts[number]) for number in bearers], key)
    carriers, old = blocks.carriers(), {}
    lacking = ~carriers.full
    for index, number in enumerate(bearers):
        layouts[number] = replace(layouts[number], bare=tuple(np.flatnonzero(lacking[blocks.of(index)]).tolist()))
        old[number] = carriers.words[blocks.of(index)].tobytes()
    listings = []
    for number, (entry, layout) in enumerate(zip(entries, layouts, strict=True)):
        names = (*entry.names, *(name for copy in copies.get(number, ()) for name in copy.names))
        listings.append(Listing(names, number not in copies, layout))
    listed = np.zeros(sum(layout.listed for layout in layouts), np.uint64)
    for held in [inventory, replace(inventory, tags=None)] if inventory else [None]:
        directory = Directory(copy_id, message, listings, listed, inventory=held)
        length = len(directory.to_bytes())
        if dealt := frames.plan(entries, {number: layouts[number] for number in bearers}, key, length):
            return Plan(directory, dealt[0], Displaced(old, dealt[1]))
        if lodged := lodging.plan(entries, holders, length, frames.REPLICAS):
            return Plan(replace(directory, version=SCALES_VERSION), {}, Displaced(old, {}, lodged[1]), lodged[0])
    raise InputError(
        f"the model is too small to mark: its weights cannot hold the {length:,} bytes that list its "
        f"{len(entries):,} tensors and the message"
    )


def write(entries: Sequence[Entry], key: Key, plan: Plan, record: Location | None) -> Directory:
    """Seals the model as it is now: first the directory, with the tags that it lists, then the tags over it."""
    tensors = [(entry, listing.layout) for entry, listing in zip(entries, plan.directory.listings, strict=True)]
    numbered, copy_id = dict(enumerate(entries)), plan.directory.copy_id
    if plan.lodged:
        lodging.write(numbered, lodging.build(key, plan.lodged, copy_id, bytes(len(plan.directory.to_bytes()))))
    listed = tags.Blocks([(entry, layout) for entry, layout in tensors if layout.listed], key)
    directory = plan.directory.completed(listed.values(listed.carriers())[~listed.own], record)
    data = directory.to_bytes()
    frames.write(numbered, directory.grids, key, frames.build(entries, key, plan.pieces, copy_id, data))
    lodging.write(numbered, lodging.build(key, plan.lodged, copy_id, data))
    bearers = tags.Blocks([tensors[number] for number in directory.grids], key)
    pads = [tags.pads(key, entries[number].name, tensors[number][1]) for number in directory.grids]
    bearers.write(
        bearers.tags_for(np.concatenate([np.empty(0, np.uint64), *pads]) + np.uint64(copy_id), bearers.carriers())
    )
    return directory


def undo(tensors: Tensors, key: Key, directory: Directory, displaced: Displaced) -> None:
    present = [number for number in displaced.tags if number in tensors]
    bearers = tags.Blocks([(tensors[number], directory.listings[number].layout) for number in present], key)
    bearers.write(np.frombuffer(b"".join(displaced.tags[number] for number in present), np.uint64))
    frames.write(tensors, directory.grids, key, displaced.frames)
    lodging.write(tensors, displaced.lodged)
