"""Marks a model in its own memory."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from srdw_fast.errors import InputError, NoFingerprintWarning, ReceiptRequiredWarning
from srdw_fast.keys import Key, checked
from srdw_fast.marks.fingerprint import payloads, planning
from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.progress import Step
from srdw_fast.protection.applying import interrupts
from srdw_fast.protection.applying.edits import Edit
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import Original, refuse_idle_base, refuse_restorable, study
from srdw_fast.protection.applying.plate import Draft, Extras, Plate
from srdw_fast.protection.applying.quantised import NO_SCALE_PATTERN
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.receipt import Receipt, named_bytes
from srdw_fast.stored.inventory import Inventory
from srdw_fast.stored.record import Record

NO_FINGERPRINT = (
    "is too small for a fingerprint, so its marks will not survive fine-tuning; a larger max_change may help"
)
_CALLER = 5  # of `sf.protect`, past both functions and their decorators


@collector.paused()
def protect(
    model: Any,
    key: Key,
    message: str,
    *,
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    **chosen: Any,
) -> Receipt:
    """`sf.protect` for a model in memory. `chosen` are the arguments of `Options.updated`."""
    options = Options().updated(**chosen)
    weights, text = Weights.of(model), encoded(message)
    extras = named_bytes(notes), named_bytes(attachments)
    with interrupts.deferred() as safe_point, weights.writing() as entries, ExitStack() as undo:
        options.check_names({"": entries})
        original = study(entries, checked(key), options, edits)
        refuse_restorable(original)
        refuse_idle_base(chosen.get("base"), original)
        draft = mark(Plate(original, key), text, undo, extras, step=lambda _: safe_point())
        if lack := weakness(original, draft.record):  # inside the block: warnings may be errors
            warnings.warn(f"this model {lack}", NoFingerprintWarning, stacklevel=_CALLER)
        if draft.receipt.required:
            advice = "this model has no room to hide its record: keep the receipt, which alone can restore the original"
            warnings.warn(advice, ReceiptRequiredWarning, stacklevel=_CALLER)
        safe_point()
        undo.pop_all()
    return draft.receipt


@collector.paused()
def fingerprint_cost(model: Any, key: Key, payload_bytes: int = 0, exclude: Patterns = ()) -> Cost:
    """`sf.fingerprint_cost` for a model in memory."""
    if not isinstance(payload_bytes, int) or not 0 <= payload_bytes <= payloads.MAX_BYTES:
        raise InputError(f"payload_bytes must be from 0 to {payloads.MAX_BYTES:,}, not {payload_bytes!r}")
    entries, options = Weights.of(model).read(), Options().updated(None, bytes(payload_bytes) or None, None, exclude)
    options.check_names({"": entries})
    original = study(entries, checked(key), options)
    refuse_restorable(original)
    if original.scales and not options.payload:
        return original.scales.allowances
    return planning.cost(Plate(original, key).readings, original.bearers)


def mark(
    plate: Plate,
    message: bytes,
    undo: ExitStack,
    extras: Extras,
    inventory: Inventory | None = None,
    step: Step = lambda _: None,
) -> Draft:
    """Marks the original's own memory, and reads the marks back. Closing `undo` takes them off again."""
    draft = plate.draft(message, undo, extras, inventory, step)
    plate.print_whole(draft, undo)
    step("read back")
    plate.read_back(draft, printed=True)
    return draft


def weakness(original: Original, record: Record) -> str | None:
    """Why the marks may not outlast a change to the model, if that is so."""
    if original.quantised and not record.scales and original.options.max_change:
        return NO_SCALE_PATTERN
    return None if record.fingerprint or record.pushes or record.scales else NO_FINGERPRINT
