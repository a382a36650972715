"""Many marked copies of one model. What they have in common is worked out once."""

import glob
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from srdw_fast.errors import InputError, NoFingerprintWarning, first_line
from srdw_fast.keys import Key, checked
from srdw_fast.marks import names
from srdw_fast.marks.low_rank.planning import Plan
from srdw_fast.marks.seal import frames
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops.tensors.entry import HOST, Entry
from srdw_fast.ops.tensors.transfers import fill, to_tensor
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.applying import interrupts
from srdw_fast.protection.applying.edits import Edit, from_patch
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import Original, refuse_idle_base, refuse_restorable, study
from srdw_fast.protection.applying.plate import Draft, Extras, Plate
from srdw_fast.protection.applying.protecting import weakness
from srdw_fast.protection.dequantising import holders
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.readers.seal import check_seal
from srdw_fast.protection.receipt import Contents, Receipt
from srdw_fast.protection.restoring import Restoration
from srdw_fast.stored.inventory import Inventory

_MOST_SPARE = 1 << 31  # bytes of the host's memory


def marked_copies(
    model: Any,
    key: Key,
    messages: Iterable[str],
    *,
    max_change: float | None = None,
    min_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    base: Any = None,
) -> Generator[tuple[str, Receipt], None, None]:
    """Yields each message with its receipt while the model bears it, exactly as `protect` would have marked it.

    Save or send the model inside the loop, but do not change it. Afterwards it is the original again. Meanwhile a spare
    copy of the weights is kept, from which each is made, if that takes at most 2 GiB of the host's memory or half of
    what a GPU has free. `open_copy` and `issue` serve a model on disk.

        for name, receipt in sf.marked_copies(model, key, names):
            upload(name, model.state_dict())
    """
    if isinstance(model, str | os.PathLike):
        raise InputError(
            f"{model} is never changed where it lies: load it, or make its copies with `open_copy` or `issue`"
        )
    weights, options = Weights.of(model), Options().updated(max_change, payload, seal, exclude, base, min_change)
    options.check_names({"": weights.entries})
    copier = Copier(weights, checked(key), options)
    refuse_restorable(copier.original)
    refuse_idle_base(base, copier.original)
    with closing(copier):
        for number, message in enumerate(messages):
            with copier.marked(message) as receipt:
                if not number and (lack := weakness(copier.original, receipt.open(key).record)):
                    warnings.warn(f"this model {lack}", NoFingerprintWarning, stacklevel=2)
                yield message, receipt


class Copier:
    """Makes one copy after another in the same memory: from a spare of the original, or by taking the marks off."""

    def __init__(
        self,
        weights: Weights,
        key: Key,
        options: Options,
        edits: Sequence[Edit] = (),
        notes: dict[str, bytes] | None = None,
        device: str | None = None,
        part: str = "",
    ) -> None:
        """With `device`, the marks are made on a mirror of the weights there, and copied back."""
        self._weights, self._checked, self._is_marked = weights, False, False
        self._extras: Extras = notes or {}, {}
        self._mirror = None if device is None else [_mirrored(entry, device) for entry in weights.read()]
        self.original = study(self._mirror or weights.read(), key, options, edits, part)
        self._spare = _spare_of(self.original)
        self.plate = Plate(self.original, key, self._spare)

    @classmethod
    def of_scratch(
        cls,
        weights: Weights,
        key: Key,
        receipt: Contents | None,
        chosen: Callable[[Options], Options],
        device: str | None,
        part: str,
    ) -> "Copier":
        """For a temporary copy. An intact marked one is restored first, and all but its message is carried over.

        `chosen` updates the options that it was marked with, or the defaults.
        """
        entries, given = names.in_order(weights.read())
        if not _is_restorable(entries, key, receipt):
            return cls(weights, key, chosen(Options()), device=device, part=part)
        with weights.writing() as source:
            restoration = Restoration(source, key, receipt)
            dtypes = {entry.name: entry.dtype for entry in entries}
            edits = [from_patch(given[name], dtypes[name], new) for name, new in restoration.edited_values().items()]
            restoration.apply_and_check()
        record = restoration.record
        excluded = tuple(glob.escape(restoration.entries[number].name) for number in record.excluded)
        pushes = {restoration.entries[number].name: push for number, push in record.pushes.items()}
        low_rank = Plan(pushes, receipt.projections if receipt else ())
        earlier = Options(record.max_change, record.payload, exclude=excluded, low_rank=low_rank)
        options = chosen(replace(earlier, min_change=record.min_change))
        return cls(weights, key, options, edits, record.notes, device, part)

    def drafted(self, message: str, inventory: Inventory | None = None) -> Draft:
        """A copy that is not written, for `plate.print`. The original must be one that is only read."""
        draft = self.plate.draft(encoded(message), ExitStack(), self._extras, inventory)
        self._check(draft, printed=False)
        return draft

    @contextmanager
    def marked(self, message: str, inventory: Inventory | None = None) -> Iterator[Receipt]:
        """In the block, the weights are this copy. They may stay so until the next one, or until `close`."""
        text, undo = encoded(message), None
        try:
            with interrupts.deferred(), self._weights.writing() as entries, ExitStack() as marks:
                draft = self.plate.draft(text, marks, self._extras, inventory)
                self._is_marked = bool(self._spare)
                self.plate.print_whole(draft, marks)
                for entry, mirror in zip(entries, self._mirror or (), strict=False):
                    fill(entry, mirror)
                undo = None if self._spare else marks.pop_all()
            self._check(draft, printed=True)
            yield draft.receipt
        finally:
            if undo:
                with interrupts.deferred(), self._weights.writing():
                    undo.close()

    def close(self) -> None:
        """Gives the weights the original's values again."""
        if self._is_marked and not sys.is_finalizing():
            with interrupts.deferred(), self._weights.writing():
                self.plate.put_back()
            self._is_marked = False

    def _check(self, draft: Draft, printed: bool) -> None:
        if not self._checked:  # later copies differ only in their codes
            self.plate.read_back(draft, printed)
            self._checked = True


def _is_restorable(entries: Sequence[Entry], key: Key, receipt: Contents | None) -> bool:
    sealed = receipt or frames.read(entries, key, holders(entries))[0]
    return bool(sealed) and check_seal(entries, key, receipt.directory if receipt else None, None).restorable


def _spare_of(original: Original) -> list[Entry] | None:
    """Its tensors with a copy in each bearer's place, if they are no file's, are only read, and there is room."""
    entries, sizes = original.entries, Counter[int]()
    if original.is_written or isinstance(entries[0].memory, np.ndarray):
        return None
    for number in original.bearers:
        sizes[entries[number].device] += entries[number].nbytes
    for device, size in sizes.items():
        if size > (_MOST_SPARE if device == HOST else sys.modules["torch"].cuda.mem_get_info(device)[0] // 2):
            return None
    return [entry.copy() if number in original.bearers else entry for number, entry in enumerate(entries)]


def _mirrored(entry: Entry, device: str) -> Entry:
    try:
        tensor = to_tensor(entry, device)
    except RuntimeError as error:  # such as too little memory
        raise InputError(f"cannot mark on device {device!r}: {first_line(error, limit=None)}") from None
    return replace(Weights({entry.name: tensor}).entries[0], names=entry.names, packing=entry.packing)
