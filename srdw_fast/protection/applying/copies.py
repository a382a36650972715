"""Many marked copies of one model. What they have in common is worked out once."""

import glob
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from srdw_fast.errors import InputError, NoFingerprintWarning, first_line
from srdw_fast.keys import Key, checked
from srdw_fast.marks import names
from srdw_fast.marks.low_rank.planning import Plan
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import fill, to_tensor
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.applying import interrupts
from srdw_fast.protection.applying.edits import Edit, from_patch
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import refuse_idle_base, refuse_restorable, study
from srdw_fast.protection.applying.protecting import mark, read_back, weakness
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.readers.seal import check_seal
from srdw_fast.protection.receipt import Contents, Receipt
from srdw_fast.protection.restoring import Restoration
from srdw_fast.stored.inventory import Inventory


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
) -> Iterator[tuple[str, Receipt]]:
    """Yields each message with its receipt while the model bears it, exactly as `protect` would have marked it.

    Save or send the model inside the loop, but do not change it. Afterwards it is the original again.

        for name, receipt in sf.marked_copies(model, key, names):
            upload(name, model.state_dict())
    """
    if isinstance(model, str | os.PathLike):
        raise InputError(f"{model} is never changed where it lies: load it, or let `issue` write its copies")
    weights, options = Weights.of(model), Options().updated(max_change, payload, seal, exclude, base, min_change)
    options.check_names({"": weights.entries})
    copier = Copier(weights, checked(key), options)
    refuse_restorable(copier.original)
    refuse_idle_base(base, copier.original)
    for number, message in enumerate(messages):
        with copier.marked(message) as receipt:
            if not number and (lack := weakness(copier.original, receipt.open(key).record)):
                warnings.warn(f"this model {lack}", NoFingerprintWarning, stacklevel=2)
            yield message, receipt


class Copier:
    """Marks weights in place, and takes the marks off again, so memory does not grow with the count."""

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
        self._weights, self._key, self._notes, self._checked = weights, key, notes or {}, False
        self._mirror = None if device is None else [_mirrored(entry, device) for entry in weights.read()]
        self.original = study(self._mirror or weights.read(), key, options, edits, part)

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
        with weights.writing() as source:
            entries, given = names.in_order(source)
            if not check_seal(entries, key, receipt.directory if receipt else None, None).restorable:
                return cls(weights, key, chosen(Options()), device=device, part=part)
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

    @contextmanager
    def marked(self, message: str, inventory: Inventory | None = None) -> Iterator[Receipt]:
        text, undo = encoded(message), ExitStack()
        try:
            with interrupts.deferred(), self._weights.writing() as entries, ExitStack() as marks:
                receipt = mark(self.original, self._key, text, self._notes, {}, marks, lambda _: None, inventory)
                for entry, mirror in zip(entries, self._mirror or (), strict=False):
                    fill(entry, mirror)
                undo = marks.pop_all()
            if not self._checked:  # later copies differ only in their codes
                read_back(self.original, self._key, receipt)
                self._checked = True
            yield receipt
        finally:
            with interrupts.deferred(), self._weights.writing():
                undo.close()


def _mirrored(entry: Entry, device: str) -> Entry:
    try:
        tensor = to_tensor(entry, device)
    except RuntimeError as error:  # such as too little memory
        raise InputError(f"cannot mark on device {device!r}: {first_line(error, limit=None)}") from None
    return replace(Weights({entry.name: tensor}).entries[0], names=entry.names, packing=entry.packing)
