"""Applies the marks in order: edits, digits, fingerprint, record, seal."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from srdw_fast.errors import InputError, NoFingerprintWarning, NoRoomError, ReceiptRequiredWarning
from srdw_fast.keys import Key, checked
from srdw_fast.marks import codes, digits, hiding, patches
from srdw_fast.marks.fingerprint import pattern, payloads, planning
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE, Cost
from srdw_fast.marks.patches import Patch, Patches, Places
from srdw_fast.marks.seal import sealing
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.transfers import fill
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.progress import Step
from srdw_fast.protection import interrupts
from srdw_fast.protection.edits import Edit
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.original import Original, refuse_restorable, renumbering, study
from srdw_fast.protection.receipt import Receipt, named_bytes
from srdw_fast.protection.record import Record
from srdw_fast.protection.verifying import examine
from srdw_fast.stored import packing
from srdw_fast.stored.directory import PAYLOAD_VERSION
from srdw_fast.stored.inventory import Inventory

NO_FINGERPRINT = (
    "is too small for a fingerprint, so its marks will not survive fine-tuning; a larger max_change may help"
)


@collector.paused()
def protect(
    model: Any,
    key: Key,
    message: str,
    *,
    max_change: float = MAX_CHANGE,
    payload: bytes | None = None,
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    seal: SealSettings | None = None,
) -> Receipt:
    """Marks a module, a mapping of tensors or a `Weights` in place, on CPU or CUDA, and reads the marks back.

    A message of up to 24 bytes survives changes to the model; a longer one is then recognised by its receipt.
    `max_change` is the relative RMS change of the largest matrices that the fingerprint may cost: more lets a smaller
    model hold the message. `payload` is up to 4,096 further bytes within that allowance, for `read_payload`.
    If anything fails or is interrupted, the model is left as it was. Pipelines pass `edits` to be made first, small
    `notes` to be kept in the record, and `attachments` for the receipt alone.
    """
    weights, text = Weights.of(model), encoded(message)
    extras = named_bytes(notes), named_bytes(attachments)
    with interrupts.deferred() as safe_point, weights.writing() as entries, ExitStack() as undo:
        original = study(entries, checked(key), edits, seal, max_change, payload)
        refuse_restorable(original)
        receipt = mark(original, key, text, *extras, undo=undo, step=lambda _: safe_point())
        if not read_back(original, key, receipt):  # inside the block, in case warnings are errors
            warnings.warn(f"this model {NO_FINGERPRINT}", NoFingerprintWarning, stacklevel=2)
        if receipt.required:
            advice = "this model has no room to hide its record: keep the receipt, which alone can restore the original"
            warnings.warn(advice, ReceiptRequiredWarning, stacklevel=2)
        safe_point()
        undo.pop_all()
    return receipt


@collector.paused()
def fingerprint_cost(model: Any, key: Key, payload_bytes: int = 0) -> Cost:
    """The `max_change` that an unmarked model needs for the message, and a payload of that length. It only reads."""
    if not isinstance(payload_bytes, int) or not 0 <= payload_bytes <= payloads.MAX_BYTES:
        raise InputError(f"payload_bytes must be from 0 to {payloads.MAX_BYTES:,}, not {payload_bytes!r}")
    original = study(Weights.of(model).read(), checked(key), payload=bytes(payload_bytes) or None)
    refuse_restorable(original)
    return planning.cost(_readings(original, key), original.bearers)


@collector.paused()
def mark(
    original: Original,
    key: Key,
    message: bytes,
    notes: dict[str, bytes],
    attachments: dict[str, bytes],
    undo: ExitStack,
    step: Step,
    inventory: Inventory | None = None,
) -> Receipt:
    """Marks the original's own memory. Closing `undo` takes the marks off again. `step` is called between marks."""
    entries, bearers, tensors = original.entries, original.bearers, dict(enumerate(original.entries))
    undo.callback(_fill_copies, original)

    def overwrite(new: Patches) -> Patches:
        old = patches.read(tensors, patches.places_of(new))
        undo.callback(patches.write, tensors, old)
        patches.write(tensors, new)
        return old

    step("fingerprint")
    old_edits, new_digits, plan = overwrite(original.edits), {}, None
    limits = original.payload, original.max_change, original.has_fingerprint
    aim = planning.aim(_readings(original, key), bearers, key, message, *limits)
    if original.earlier or not (aim and aim.strength == 1):  # earlier digits must not outlast the new fingerprint
        new_digits = _without(digits.plan(entries, bearers, key, message), original.edits)
    old_digits = overwrite(new_digits)
    places = patches.union(patches.places_of(old_edits), patches.places_of(old_digits))
    if aim:
        plan = aim.plan(partial(_measure, original, key, places))
        plan = pattern.sparing_edges(plan, tensors, original.edges)
        pattern.shift(tensors, key, plan, places)
        undo.callback(pattern.shift, tensors, key, plan, places, undo=True)

    step("record")
    chunks = sorted(original.settings.chunks.items())
    identity = [original.digest, message, list(original.edits.items()), notes, original.settings.block_bytes, chunks]
    identity += [[entry.names for entry in original.everything], *original.options]
    copy_id = key.seed("copy id", packing.plain(identity))
    seal = sealing.plan(entries, original.copies, bearers, key, copy_id, message, original.settings, inventory)
    if original.payload:
        seal = replace(seal, directory=replace(seal.directory, version=PAYLOAD_VERSION))
    record = Record(
        original.digest, old_edits, old_digits, plan, seal.displaced, notes, original.max_change, original.payload
    ).to_bytes()
    location, moves = hiding.plan(entries, bearers, patches.read(tensors, places), key, record) or (None, {})
    hiding.move(tensors, moves)
    undo.callback(hiding.move, tensors, moves, undo=True)

    step("seal")
    undo.callback(sealing.undo, tensors, key, seal.directory, seal.displaced)
    directory = sealing.write(entries, key, seal, location)
    _fill_copies(original)
    fields: dict[str, Any] = {"directory": directory.to_bytes(), "record": record, "attachments": attachments}
    fields["sketches"] = [known.to_row() for known in original.sketches] if plan else []
    fields["unmarked"] = np.packbits(original.reading.sums < 0).tobytes()
    return Receipt.seal(key, fields, required=location is None)


@collector.paused()
def read_back(original: Original, key: Key, receipt: Receipt) -> bool:
    """Checks, as a verifier with the key alone would, that the marks are there. Says whether a fingerprint is one."""
    findings, contents = examine(original.everything, key), receipt.open(key)
    plan = contents.record.fingerprint
    if not findings.report.intact or findings.report.message != contents.message:
        raise InputError("the seal did not read back: is something else writing to the model?")
    if plan and plan.has_message and findings.held != codes.summary(key, contents.directory.message):
        raise NoRoomError("the fingerprint did not read back: too few of the large matrices' weights can be moved")
    if original.payload and payloads.read(original.everything, key) != original.payload:
        raise NoRoomError("the payload did not read back: raise max_change, or shorten the payload")
    return plan is not None


def _read(original: Original, key: Key, layers: range) -> list[pattern.Reading]:
    """Those patterns as a verifier would read them now."""
    if not layers:
        return []
    everything, numbers = original.everything, renumbering(original.everything, original.entries)
    slots = pattern.slots(everything), payloads.slots(everything) if original.payload else {}
    return [pattern.read(everything, key, slots[layer > 0], layer).renumbered(numbers) for layer in layers]


def _readings(original: Original, key: Key) -> list[pattern.Reading]:
    """Each pattern's reading before the marks. The first call must come once the edits are made."""
    if not original.readings:
        count = 1 + (payloads.layers(len(original.payload)) if original.payload else 0)
        known = [] if original.edits else [original.reading]
        original.readings.extend(known + _read(original, key, range(len(known), count)))
    return original.readings


def _measure(original: Original, key: Key, kept: Places, plan: pattern.Plan) -> list[np.ndarray]:
    """Each pattern's sums under a plan, which is applied and taken off again."""
    tensors = dict(enumerate(original.entries))
    plan = pattern.sparing_edges(plan, tensors, original.edges)
    pattern.shift(tensors, key, plan, kept)
    try:
        _fill_copies(original)
        return [reading.sums for reading in _read(original, key, range(len(plan.layers)))]
    finally:
        pattern.shift(tensors, key, plan, kept, undo=True)


def _fill_copies(original: Original) -> None:
    for number, copies in original.copies.items():
        for copy in copies:
            fill(copy, original.entries[number])


def _without(found: Patches, taken: Patches) -> Patches:
    free = {n: ~np.isin(patch.indices, taken[n].indices if n in taken else ()) for n, patch in found.items()}
    return {n: Patch(patch.indices[free[n]], patch.patterns[free[n]]) for n, patch in found.items() if free[n].any()}
