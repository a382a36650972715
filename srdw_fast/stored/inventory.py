"""What a set of weights was shipped with. The seal's directory holds it, so that the key alone can check all of it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from srdw_fast.keys import Key
from srdw_fast.stored import packing
from srdw_fast.stored.schema import fits, insist

_TAG_BYTES = 8
_MAX_LISTED_BYTES = 1 << 16  # about 2,000 files; of more, only the digest is kept
_ROW = bytes, str, str, [str], bytes, dict | None


@dataclass(frozen=True)
class Inventory:
    """Items are a folder's other files, and the settings inside its weight files, such as a pickle's other entries."""

    model: bytes  # the start of the ledger's digest of the model, which binds the parts to each other
    part: str  # the one that bears this inventory
    file: str  # that holds this part, or "" if the checkpoint was a single file
    parts: tuple[str, ...]
    digest: bytes  # of all the items' tags
    tags: dict[str, bytes] | None  # they say which item changed; only the first part has them, if there is room

    @classmethod
    def for_parts(
        cls, key: Key, model: bytes, files: Mapping[str, str], items: Mapping[str, bytes]
    ) -> dict[str, "Inventory"]:
        """`files` has each part's file, and `items` their digests."""
        tags = tags_of(key, items)
        listed = tags if len(packing.plain(tags)) <= _MAX_LISTED_BYTES else None
        return {
            part: cls(model[:_TAG_BYTES], part, file, tuple(files), digest_of(tags), None if at else listed)
            for at, (part, file) in enumerate(files.items())
        }

    @property
    def others(self) -> list[str]:
        """All that it covers besides its own part."""
        items = self.tags if self.tags is not None else ["the files that were shipped with it"]
        return [*(part for part in self.parts if part != self.part), *items]

    def belongs_with(self, other: "Inventory") -> bool:
        return (self.model, self.parts, self.digest) == (other.model, other.parts, other.digest)

    def to_row(self) -> tuple[Any, ...]:
        return self.model, self.part, self.file, self.parts, self.digest, self.tags

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> "Inventory":
        insist(fits(row, _ROW) and fits(row[-1] or {}, {str: bytes}) and row[1] in row[3], "the seal's inventory")
        model, part, file, parts, digest, tags = row
        return cls(model, part, file, tuple(parts), digest, tags)


def tags_of(key: Key, items: Mapping[str, bytes]) -> dict[str, bytes]:
    """Keyed, so that nobody else can search for other contents with the same tag."""
    return {name: key.derive("inventory", items[name])[:_TAG_BYTES] for name in sorted(items)}


def digest_of(tags: Mapping[str, bytes]) -> bytes:
    return hashlib.sha256(packing.plain(sorted(tags.items()))).digest()[:_TAG_BYTES]
