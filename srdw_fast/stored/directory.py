"""The seal's directory: the list of a marked model's tensors, and the tags of the blocks that cannot hold their own."""

import math
import struct
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.ops.tensors.formats import FORMATS, Format
from srdw_fast.stored import packing
from srdw_fast.stored.inventory import Inventory
from srdw_fast.stored.schema import COUNT, fits, insist

VERSION, PAYLOAD_VERSION = 1, 2  # they differ only in the record, which then has a payload to undo
INVENTORY_VERSION = 3  # the listing ends with an inventory, and the record may have a payload
LOW_RANK_VERSION = 4  # the record has a low-rank pattern to undo, and the listing may end with an inventory
SCALES_VERSION = 5  # the record may also have a scale pattern to undo, and the frames may lie in scales
STACKS_VERSION = 6  # a stack of very large matrices has their rows, where it had one for each matrix
_HEAD = struct.Struct("<BQII")  # version, copy id, length of the listing, length of the hidden record
_ROW = [str], bool, str, [COUNT], COUNT[1:], str | None, [COUNT]
GRIDS = {name: [grid.name for grid in stored.grids()] for name, stored in FORMATS.items()}
_MAX_DIMENSIONS = 1024
_MAX_BEARER_BLOCKS = packing.MAX_BYTES // 8  # the record holds the 64 bits that each one's tag displaced


@dataclass(frozen=True)
class Location:
    length: int  # bytes hidden
    tops: dict[int, int]  # the top of each bearer's window, as an exponent field


@dataclass(frozen=True)
class Layout:
    """How a tensor is cut into blocks, and where their tags are."""

    dtype: str
    shape: tuple[int, ...]
    block: int  # elements
    grid: str | None  # None if the tensor is no bearer
    bare: tuple[int, ...] = ()  # a bearer's blocks that have too few carriers

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks(self) -> int:
        return -(-self.count // self.block)

    @property
    def listed(self) -> int:
        """How many of its tags are in the directory."""
        return len(self.bare) if self.grid else self.blocks


@dataclass(frozen=True)
class Listing:
    names: tuple[str, ...]
    tied: bool  # any one of the names will do; otherwise each names an equal copy
    layout: Layout

    def to_row(self) -> tuple[Any, ...]:
        layout = self.layout
        return self.names, self.tied, layout.dtype, layout.shape, layout.block, layout.grid, layout.bare

    @classmethod
    def from_rows(cls, rows: Any) -> list["Listing"]:
        insist(fits(rows, [_ROW]), "the list of tensors")
        listings = []
        for names, tied, dtype, shape, block, grid, bare in rows:
            layout = Layout(dtype, tuple(shape), block, grid, tuple(bare))
            sound = names and len(shape) <= _MAX_DIMENSIONS
            if sound and (grid is not None or bare):
                in_order = not bare or all(left < right for left, right in pairwise([*bare, layout.blocks]))
                sound = grid in GRIDS.get(dtype, ()) and in_order and block % 2 == 0 and 0 not in shape
            insist(sound, "the list of tensors")
            listings.append(cls(tuple(names), tied, layout))
        aliases = [name for listing in listings for name in listing.names]
        insist(len(set(aliases)) == len(aliases), "the list of tensors")
        return listings


@dataclass(frozen=True)
class Directory:
    """Its size depends on the message and the listings alone, so room for it is set aside before the rest is known."""

    copy_id: int
    message: bytes
    listings: list[Listing]
    tags: np.ndarray
    record: Location | None = None
    version: int = VERSION
    inventory: Inventory | None = None

    @cached_property
    def grids(self) -> dict[int, Format]:
        return {number: FORMATS[grid] for number, item in enumerate(self.listings) if (grid := item.layout.grid)}

    @cached_property
    def derived(self) -> WeakKeyDictionary[Any, Any]:
        """What a reader has worked out from it under each key, for as long as that key is in use."""
        return WeakKeyDictionary()

    @cached_property
    def _packed_listings(self) -> bytes:
        inventory = [self.inventory.to_row()] if self.inventory else []
        return packing.pack([self.message, [listing.to_row() for listing in self.listings], *inventory])

    def completed(self, tags: np.ndarray, record: Location | None) -> "Directory":
        directory = replace(self, tags=tags, record=record)
        directory.__dict__["_packed_listings"] = self._packed_listings
        return directory

    def to_bytes(self) -> bytes:
        record = self.record or Location(0, {})
        tops = np.array([record.tops.get(number, 0) for number in self.grids], "<u2")
        version = max(self.version, INVENTORY_VERSION) if self.inventory else self.version
        head = _HEAD.pack(version, self.copy_id, len(self._packed_listings), record.length)
        return head + self._packed_listings + tops.tobytes() + self.tags.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Directory":
        """Reads bytes that have passed authentication."""
        insist(len(data) >= _HEAD.size, "the seal's directory")
        if not VERSION <= data[0] <= STACKS_VERSION:
            raise InputError(f"this model's marks are of format version {data[0]}: upgrade srdw_fast to read them")
        _, copy_id, length, hidden = _HEAD.unpack_from(data)
        listing = packing.unpack(packed_listing(data))
        bare = data[0] != INVENTORY_VERSION and fits(listing, (bytes, list))
        insist(bare or (data[0] >= INVENTORY_VERSION and fits(listing, (bytes, list, list))), "the seal's directory")
        message, rows, *rest = listing
        inventory = Inventory.from_row(*rest) if rest else None
        listings = Listing.from_rows(rows)
        bearers = [number for number, listing in enumerate(listings) if listing.layout.grid]
        size = _HEAD.size + length + 2 * len(bearers) + 8 * sum(listing.layout.listed for listing in listings)
        layouts = [listings[number].layout for number in bearers]
        roomy = hidden <= sum(one.count for one in layouts) and sum(one.blocks for one in layouts) <= _MAX_BEARER_BLOCKS
        insist(
            len(data) == size and roomy and message.decode(errors="replace").encode() == message, "the seal's directory"
        )
        tops = np.frombuffer(data, "<u2", len(bearers), _HEAD.size + length)
        record = Location(hidden, {number: top for number, top in zip(bearers, tops.tolist(), strict=True) if top})
        tags = np.frombuffer(data[_HEAD.size + length + tops.nbytes :], "<u8")
        directory = cls(copy_id, message, listings, tags, record if hidden else None, data[0], inventory)
        directory.__dict__["_packed_listings"] = packed_listing(data)  # another zlib would give other bytes
        return directory


def packed_listing(directory: bytes) -> bytes:
    """The piece of a stored directory that is compressed."""
    return directory[_HEAD.size : _HEAD.size + _HEAD.unpack_from(directory)[2]]
