"""Applies the marks in order: edits, digits, fingerprint, low-rank pattern, scale pattern, record, seal."""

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
from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.marks.low_rank import pattern as low_rank
from srdw_fast.marks.scales import pattern as scales
from srdw_fast.marks.seal import sealing
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.transfers import fill
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.progress import Step
from srdw_fast.protection.applying import interrupts
from srdw_fast.protection.applying.edits import Edit
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import Original, refuse_idle_base, refuse_restorable, renumbering, study
from srdw_fast.protection.applying.quantised import NO_SCALE_PATTERN
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.receipt import Receipt, named_bytes
from srdw_fast.protection.verifying import examine
from srdw_fast.stored import packing
from srdw_fast.stored.directory import LOW_RANK_VERSION, PAYLOAD_VERSION, SCALES_VERSION
from srdw_fast.stored.inventory import Inventory
from srdw_fast.stored.plan import Places, Plan
from srdw_fast.stored.receipt import fields_of, with_projections
from srdw_fast.stored.record import Patch, Patches, Record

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
    max_change: float | None = None,
    min_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    base: Any = None,
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
) -> Receipt:
    """`sf.protect` for a model in memory."""
    options = Options().updated(max_change, payload, seal, exclude, base, min_change)
    weights, text = Weights.of(model), encoded(message)
    extras = named_bytes(notes), named_bytes(attachments)
    with interrupts.deferred() as safe_point, weights.writing() as entries, ExitStack() as undo:
        options.check_names({"": entries})
        original = study(entries, checked(key), options, edits)
        refuse_restorable(original)
        refuse_idle_base(base, original)
        receipt = mark(original, key, text, *extras, undo=undo, step=lambda _: safe_point())
        if lack := weakness(original, read_back(original, key, receipt)):  # inside the block: warnings may be errors
            warnings.warn(f"this model {lack}", NoFingerprintWarning, stacklevel=_CALLER)
        if receipt.required:
            advice = "this model has no room to hide its record: keep the receipt, which alone can restore the original"
            warnings.warn(advice, ReceiptRequiredWarning, stacklevel=_CALLER)
        safe_point()
        undo.pop_all()
    return receipt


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
    options = original.options
    undo.callback(_fill_copies, original)

    def overwrite(new: Patches) -> Patches:
        old = patches.read(tensors, patches.places_of(new))
        undo.callback(patches.write, tensors, old)
        patches.write(tensors, new)
        return old

    step("fingerprint")
    old_edits, new_digits, plan = overwrite(original.edits), {}, None
    limits = options.payload, options.max_change, original.has_fingerprint, options.min_change
    # The scale pattern takes the fingerprint's place, unless that has a payload to carry.
    replaced = original.scales and not options.payload
    aim = None if replaced else planning.aim(_readings(original, key), bearers, key, message, *limits)
    if original.earlier or not (
        replaced or (aim and aim.strength == 1)
    ):  # earlier digits must not outlast the new marks
        new_digits = _without(digits.plan(entries, bearers, key, message), original.edits)
    old_digits = overwrite(new_digits)
    places = patches.union(patches.places_of(old_edits), patches.places_of(old_digits))
    if aim:
        plan = aim.plan(partial(_measure, original, key, places))
        plan = pattern.sparing_edges(plan, tensors, original.edges)
        pattern.shift(tensors, key, plan, places)
        undo.callback(pattern.shift, tensors, key, plan, places, undo=True)
    unpushed = low_rank.apply(tensors, key, original.pushes, message, places, undo)
    shift = None
    if original.scales:
        shift = scales.apply(tensors, key, original.scales.shift(tensors, key, message, options.max_change))
        undo.callback(scales.undo, tensors, key, shift)

    step("record")
    chunks = sorted(options.seal.chunks.items())
    identity = [original.digest, message, list(original.edits.items()), notes, options.seal.block_bytes, chunks]
    identity += [[entry.names for entry in original.everything], *original.choices]
    copy_id = int.from_bytes(key.derive("copy id", packing.plain(identity))[:8], "little")
    seal = sealing.plan(
        entries, original.copies, bearers, key, copy_id, message, options.seal, inventory, original.holders
    )
    if options.payload or original.pushes or shift:
        version = SCALES_VERSION if shift else LOW_RANK_VERSION if original.pushes else PAYLOAD_VERSION
        seal = replace(seal, directory=replace(seal.directory, version=max(version, seal.directory.version)))
    record = Record(
        original.digest,
        old_edits,
        old_digits,
        plan,
        seal.displaced,
        notes,
        options.max_change,
        options.payload,
        original.excluded,
        original.pushes,
        unpushed,
        shift,
        options.min_change,
    ).to_bytes()
    location, moves = hiding.plan(entries, bearers, patches.read(tensors, places), key, record) or (None, {})
    hiding.move(tensors, moves)
    undo.callback(hiding.move, tensors, moves, undo=True)

    step("seal")
    undo.callback(sealing.undo, tensors, key, seal.directory, seal.displaced)
    directory = sealing.write(entries, key, seal, location)
    _fill_copies(original)
    known = original.quantised and original.quantised.known
    fields = fields_of(
        directory, record, attachments, *known or (original.sketches if plan else (), original.reading.sums)
    )
    return Receipt.seal(key, with_projections(fields, original.projections), required=location is None)


@collector.paused()
def read_back(original: Original, key: Key, receipt: Receipt) -> Record:
    """Checks, as a verifier with the key alone would, that the marks are there. It gives their record."""
    findings, contents = examine(original.everything, key), receipt.open(key)
    plan = contents.record.fingerprint
    if not findings.report.intact or findings.report.message != contents.message:
        raise InputError("the seal did not read back: is something else writing to the model?")
    if plan and plan.has_message and findings.held != codes.summary(key, contents.directory.message):
        raise NoRoomError("the fingerprint did not read back: too few of the large matrices' weights can be moved")
    if original.options.payload and payloads.read(original.everything, key) != original.options.payload:
        raise NoRoomError("the payload did not read back: raise max_change, or shorten the payload")
    if original.scales:
        held = codes.decode(key, original.scales.read(key)[pattern.MESSAGE])
        if held != codes.summary(key, contents.directory.message):
            raise NoRoomError(
                "the scale pattern did not read back: too few of the groups can be moved; raise max_change"
            )
    return contents.record


def weakness(original: Original, record: Record) -> str | None:
    """Why the marks may not outlast a change to the model, if that is so."""
    if original.quantised and not record.scales and original.options.max_change:
        return NO_SCALE_PATTERN
    return None if record.fingerprint or record.pushes or record.scales else NO_FINGERPRINT


def _read(original: Original, key: Key, layers: range) -> list[pattern.Reading]:
    """Those patterns as a verifier would read them now."""
    if not layers:
        return []
    everything, numbers = original.everything, renumbering(original.everything, original.entries)
    slots = pattern.slots(everything), payloads.slots(everything) if original.options.payload else {}
    return [pattern.read(everything, key, slots[layer > 0], layer).renumbered(numbers) for layer in layers]


def _readings(original: Original, key: Key) -> list[pattern.Reading]:
    """Each pattern's reading before the marks. The first call must come once the edits are made."""
    if not original.readings:
        count = 1 + (payloads.layers(len(original.options.payload)) if original.options.payload else 0)
        known = [] if original.edits else [original.reading]
        original.readings.extend(known + _read(original, key, range(len(known), count)))
    return original.readings


def _measure(original: Original, key: Key, kept: Places, plan: Plan) -> list[np.ndarray]:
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
