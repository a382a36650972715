"""A licensee's copy as a stream, which is made as it is read."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from srdw_fast.checkpoints import is_stored, locate, on_disk, origin_notes
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import refuse_idle_base, refuse_restorable
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.receipt import Receipt
from srdw_fast.release import signing
from srdw_fast.release.copies.editions import Copy, Edition
from srdw_fast.release.copies.streams import Stream
from srdw_fast.release.marking import notes_on_marks
from srdw_fast.release.parts import as_marked
from srdw_fast.release.shipping import shipment
from srdw_fast.stored.manifest import Terms

_NAMED = 8  # files, in an error


class CopyStream(Stream):
    """What `open_copy` gives: a readable, seekable binary file, with the copy's receipt and signature."""

    def __init__(
        self, copy: Copy, file: str, signed: tuple[str, Terms], notes: tuple[str, ...], temporary: ExitStack | None
    ) -> None:
        self._copy, self._signed, self._notes, self._temporary = copy, signed, notes, temporary
        self._signature: bytes | None = None
        super().__init__(*copy.contents(file))

    @property
    def receipt(self) -> Receipt:
        """The owner's receipt for this copy. It is known from the start."""
        return self._copy.receipt

    @property
    def signature(self) -> bytes:
        """The contents of the customer's .sig file. Weights that have not been read yet are made for it."""
        if self._signature is None:
            if self.closed and self._temporary:
                raise InputError("this stream was closed before its end: ask for the signature before closing it")
            self._signature = self._copy.signature(*self._signed)
        return self._signature

    @property
    def notes(self) -> tuple[str, ...]:
        """What the owner should know of the copy, such as files that it leaves out."""
        return self._notes

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(super().close)
            if self._temporary and not self.closed:
                closing.push(self._temporary)
                if self._has_ended:
                    self._signature = self.signature


def open_copy(
    model: Any,
    key: Key,
    licensee: str,
    *,
    file: str | None = None,
    name: str | None = None,
    max_change: float | None = None,
    min_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    base: Any = None,
    include: Iterable[PathLike] = (),
    product: str | None = None,
) -> CopyStream:
    """Opens the bytes that `protect` would write for this licensee, as a binary file that is made as it is read.

    Of a folder or a hub id, `file` names the file to read; the receipt and the signature cover the whole copy. `name`
    is what the signature calls the copy, by default the model's own name. The other options are those of
    `protect_checkpoint`. Unquantised safetensors need no temporary file, and little memory at any size.

        with sf.open_copy("model.safetensors", key, "Acme") as stream:
            upload(stream)
        stream.receipt.save("acme.receipt")
    """
    encoded(licensee)
    options = Options().updated(max_change, payload, seal, exclude, base, min_change)
    terms = Terms(licensee, signing.product_of(model, product), signing.today())
    with ExitStack() as stack:
        stage = cache(lambda: Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="srdw-fast-"))))
        name = name or (Path(signing.product_of(model, None)).name if is_stored(model) else "model.safetensors")
        root = locate(model) if is_stored(model) else stack.enter_context(on_disk(model, stage() / Path(name).name))
        options, on_base = options.with_named_base(root)
        shipped = shipment(as_marked(root, checked(key), ()), include, (), key)
        _check_file(root, file, [*shipped.marked, *shipped.unchanged])
        options.check_names({part: weights.entries for part, weights in shipped.source.parts.items()})
        edition = Edition(shipped, key, stage, lambda _, first: options if first else replace(options, payload=None))
        refuse_restorable(*edition.originals.values())
        refuse_idle_base(base, *edition.originals.values())
        copy = stack.enter_context(edition.copy(licensee))
        remarks = notes_on_marks(edition.originals, copy.receipt.open_parts(key))
        notes = (*origin_notes(model, root), *on_base, *remarks, *shipped.notes)
        return CopyStream(
            copy, file or "", (name, terms), notes, stack.pop_all() if stage.cache_info().currsize else None
        )


def _check_file(root: Path, file: str | None, files: list[str]) -> None:
    if not root.is_dir() and file:
        raise InputError(f"{root} is a single file, so `file` has nothing to choose from: leave it out")
    if root.is_dir() and file not in files:
        listed = ", ".join(files[:_NAMED]) + (f" and {len(files) - _NAMED:,} more" if len(files) > _NAMED else "")
        lack = f"a copy of {root} has no file {file!r}" if file else f"{root} is a folder, and a stream is one file"
        raise InputError(f"{lack}: give `file` as one of {listed}")
