"""The owner's encrypted note of one marked copy.

receipt.save("model.receipt")
sf.restore(model, key, sf.Receipt.load("model.receipt"))
"""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited, write_new
from srdw_fast.keys import Key, checked
from srdw_fast.protection.applying.edits import Edit, from_patch
from srdw_fast.protection.recognition import Reference
from srdw_fast.stored import receipt as layout
from srdw_fast.stored.directory import Directory, packed_listing
from srdw_fast.stored.low_rank import Projection
from srdw_fast.stored.record import Record


class Contents:
    """An opened receipt."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.attachments: dict[str, bytes] = fields["attachments"]

    @cached_property
    def directory(self) -> Directory:
        return Directory.from_bytes(self.fields["directory"])

    @cached_property
    def record(self) -> Record:
        return Record.from_bytes(self.fields["record"], self.directory)

    @cached_property
    def reference(self) -> Reference:
        matrices = layout.matrices_of(self.fields, self.directory)
        return Reference(dict(enumerate(matrices)), layout.unmarked_signs(self.fields), projections=self.projections)

    @cached_property
    def projections(self) -> tuple[Projection, ...]:
        return layout.projections_of(self.fields)

    @property
    def copy_id(self) -> int:
        return self.directory.copy_id

    @property
    def packed(self) -> list[bytes]:
        """The compressed pieces that the marked model holds too."""
        return [packed_listing(self.fields["directory"]), self.fields["record"]]

    @property
    def message(self) -> str:
        return self.directory.message.decode()

    @property
    def notes(self) -> dict[str, bytes]:
        return self.record.notes

    @property
    def edits(self) -> list[Edit]:
        """The exact old values of what `protect` was asked to edit, under names without wrappers' prefixes."""
        listings = self.directory.listings
        return [from_patch(listings[n].names[0], listings[n].layout.dtype, old) for n, old in self.record.edits.items()]

    @property
    def marks(self) -> list[str]:
        """The marks that the model bears, in the order in which they were applied."""
        present = {
            "digits": self.record.digits,
            "fingerprint": self.record.fingerprint,
            "payload": self.record.payload,
            "low-rank pattern": self.record.pushes,
            "scale pattern": self.record.scales,
            "record": self.directory.record,
        }
        return [*(mark for mark, found in present.items() if found), "seal"]


@dataclass(frozen=True)
class Receipt:
    """Useless without the key. It pins down every change, and restores a model that had no room for its record."""

    data: bytes = field(repr=False)  # the bytes of a receipt's file, which are encrypted

    def __post_init__(self) -> None:
        layout.check(self.data)

    @classmethod
    def of(cls, source: "Receipt | PathLike") -> "Receipt":
        """The receipt itself, or the one at a path."""
        if not isinstance(source, Receipt | str | os.PathLike):
            raise InputError(f"receipt must be a Receipt or its path, not {type(source).__name__}")
        return source if isinstance(source, Receipt) else cls.load(source)

    @classmethod
    def load(cls, path: PathLike) -> "Receipt":
        """Reads a receipt's file."""
        data = read_limited(path, layout.MAX_BYTES, "a receipt")
        try:
            return cls(data)
        except InputError as error:
            raise InputError(f"{path} is {error}") from None

    @classmethod
    def seal(cls, key: Key, fields: dict[str, Any], required: bool) -> "Receipt":
        """Encrypts a new receipt, as `protect` does."""
        return cls(layout.to_bytes(key, fields, required))

    @classmethod
    def of_parts(cls, key: Key, parts: dict[str, "Receipt"]) -> "Receipt":
        """One receipt for a checkpoint's several sets of weights. It opens as the first one's."""
        first, *rest = parts
        if not rest:
            return parts[first]
        fields = layout.with_parts(parts[first].open(key).fields, first, {name: parts[name].data for name in rest})
        return cls.seal(key, fields, any(receipt.required for receipt in parts.values()))

    def open_parts(self, key: Key) -> dict[str, Contents]:
        """As `open`, for each set of weights in a checkpoint."""
        first = self.open(key)
        own, rest = layout.parts_of(first.fields)
        return {own: first} | {name: Receipt(data).open(key) for name, data in rest.items()}

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Writes the receipt. With `overwrite`, it may replace another receipt."""
        write_new(path, self.data, overwrite, is_receipt=True)

    @property
    def required(self) -> bool:
        """Whether `restore` needs this receipt, because the model had no room for its record."""
        return layout.is_required(self.data)

    def open(self, key: Key) -> Contents:
        """Decrypts it. The result has the copy's `marks` and your `attachments`."""
        return Contents(layout.from_bytes(checked(key), self.data))


def parts_in(receipt: Receipt | PathLike | None, key: Key) -> dict[str, Contents]:
    """What an optional receipt, or its path, holds for each part of a checkpoint."""
    return {} if receipt is None else Receipt.of(receipt).open_parts(key)


def named_bytes(items: Any) -> dict[str, bytes]:
    for name, data in (items := dict(items or {})).items():
        if not isinstance(name, str) or not isinstance(data, bytes):
            raise InputError(f"notes and attachments map text to bytes, but {name!r} holds {type(data).__name__}")
    return dict(sorted(items.items()))
