"""Applies the marks in order: edits, digits, fingerprint, record, seal."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from srdw_fast.errors import InputError, ReceiptRequiredWarning
from srdw_fast.keys import Key, checked
from srdw_fast.marks import codes, digits, fingerprint, names, packing, patches
from srdw_fast.marks import record as hiding
from srdw_fast.marks import seal as sealing
from srdw_fast.marks.hosts import MIN_ELEMENTS, Hosts, find_hosts, is_large
from srdw_fast.marks.patches import Patch, Patches, Places
from srdw_fast.marks.seal import SealSettings
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.transfers import fill
from srdw_fast.ops.weights import Weights
from srdw_fast.progress import Step
from srdw_fast.protection import interrupts
from srdw_fast.protection.edits import Edit, to_patches
from srdw_fast.protection.receipt import Receipt, named_bytes
from srdw_fast.protection.recognition import Known, sketched
from srdw_fast.protection.record import Record, model_digest, tensor_digests
from srdw_fast.protection.verifying import examine

MAX_MESSAGE_BYTES = 1024


def protect(
    model: Any,
    key: Key,
    message: str,
    *,
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    seal: SealSettings | None = None,
) -> Receipt:
    """Marks a module, a mapping of tensors or a `Weights` in place, on CPU or CUDA, and reads the marks back.

    A message of up to 24 bytes survives changes to the model; a longer one is then recognised by its receipt.
    If anything fails or is interrupted, the model is left as it was. Pipelines pass `edits` to be made first, small
    `notes` to be kept in the record, and `attachments` for the receipt alone.
    """
    weights, text = Weights.of(model), encoded(message)
    extras = named_bytes(notes), named_bytes(attachments)
    with interrupts.deferred() as safe_point, weights.writing() as entries, ExitStack() as undo:
        original = study(entries, checked(key), edits, seal)
        receipt = mark(original, key, text, *extras, undo=undo, step=lambda _: safe_point())
        read_back(original, key, receipt)
        if receipt.required:  # inside the block, in case warnings are errors
            advice = "this model has no room to hide its record: keep the receipt, which alone can restore the original"
            warnings.warn(advice, ReceiptRequiredWarning, stacklevel=2)
        safe_point()
        undo.pop_all()
    return receipt


def encoded(message: str) -> bytes:
    if not isinstance(message, str):
        raise InputError(f"message must be text, not {type(message).__name__}")
    try:
        data = message.encode()
    except UnicodeError:
        raise InputError(f"message {message!r} is not valid Unicode") from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise InputError(f"message has {len(data):,} bytes in UTF-8; the limit is {MAX_MESSAGE_BYTES:,}")
    return data


@dataclass(frozen=True)
class Original:
    """What all marked copies of one model have in common."""

    everything: list[Entry]  # in natural order
    entries: list[Entry]  # the same, less the copies; their places here are their numbers
    copies: dict[int, list[Entry]]
    hosts: Hosts
    digest: bytes
    reading: fingerprint.Reading
    sketches: list[Known]
    edits: Patches
    settings: SealSettings
    edges: dict[int, Places] = field(default_factory=dict)


def study(
    source: Sequence[Entry], key: Key, edits: Sequence[Edit] = (), settings: SealSettings | None = None
) -> Original:
    """Reads the unmarked model, and refuses one that cannot or must not be marked."""
    everything, given = names.in_order(source)
    settings = settings or SealSettings()
    if unknown := settings.chunks.keys() - given.values():
        raise InputError(f"the seal's settings name {min(unknown)!r}, but the model has no such tensor")
    settings = settings.for_plain_names(given)
    findings = examine(everything, key)
    if findings.report.owned:
        raise InputError("this model already bears this key's mark: restore it first, or protect the original")
    # Equal large tensors are a tie that saving has undone. They get the same marks, so that it can be tied again.
    edited, digests = {everything[n] for n in to_patches(edits, everything, given)}, tensor_digests(everything, key)
    entries: list[Entry] = []
    kept, copies, seen = [], defaultdict(list), dict[object, int]()
    for entry, digest in zip(everything, digests, strict=True):
        identity = (entry.dtype, entry.shape, digest) if is_large(entry) and entry not in edited else entry
        if identity in seen:
            copies[seen[identity]].append(entry)
        else:
            seen[identity] = len(entries)
            entries.append(entry)
            kept.append(digest)
    hosts = find_hosts(entries)
    if not hosts:
        raise InputError(
            f"the model is too small to mark: it needs a floating-point tensor of {MIN_ELEMENTS:,} or more trained, "
            "unquantised weights"
        )
    numbers = {entry: number for number, entry in enumerate(entries)}
    reading = findings.recognition.blind.renumbered({n: numbers[e] for n, e in enumerate(everything) if e in numbers})
    sketches = list(sketched(entries, {n: slot for n, slot in reading.slots.items() if n in hosts}).values())
    new_values = to_patches(edits, entries, given)
    return Original(
        everything, entries, dict(copies), hosts, model_digest(kept), reading, sketches, new_values, settings
    )


def mark(
    original: Original,
    key: Key,
    message: bytes,
    notes: dict[str, bytes],
    attachments: dict[str, bytes],
    undo: ExitStack,
    step: Step,
) -> Receipt:
    """Marks the original's own memory. Closing `undo` takes the marks off again. `step` is called between marks."""
    entries, hosts, tensors = original.entries, original.hosts, dict(enumerate(original.entries))
    undo.callback(_fill_copies, original)

    def overwrite(new: Patches) -> Patches:
        old = patches.read(tensors, patches.places_of(new))
        undo.callback(patches.write, tensors, old)
        patches.write(tensors, new)
        return old

    step("fingerprint")
    old_edits, reading = overwrite(original.edits), original.reading
    if old_edits:
        whole = fingerprint.read(original.everything, key, fingerprint.slots(original.everything))
        reading = fingerprint.Reading(reading.slots, whole.sums, reading.masses)
    plan, new_digits = fingerprint.plan(reading, hosts, key, message), {}
    if not (plan and plan.has_message):
        new_digits = _without(digits.plan(entries, hosts, key, message), original.edits)
    old_digits = overwrite(new_digits)
    places = patches.union(patches.places_of(old_edits), patches.places_of(old_digits))
    if plan:
        plan = fingerprint.sparing_edges(plan, tensors, original.edges)
        fingerprint.shift(tensors, key, plan, places)
        undo.callback(fingerprint.shift, tensors, key, plan, places, undo=True)

    step("record")
    chunks = sorted(original.settings.chunks.items())
    identity = [original.digest, message, list(original.edits.items()), notes, original.settings.block_bytes, chunks]
    copy_id = key.seed("copy id", packing.plain([*identity, [entry.names for entry in original.everything]]))
    seal = sealing.plan(entries, original.copies, hosts, key, copy_id, message, original.settings)
    record = Record(original.digest, old_edits, old_digits, plan, seal.displaced, notes).to_bytes()
    location, moves = hiding.plan(entries, hosts, patches.read(tensors, places), key, record) or (None, {})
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


def read_back(original: Original, key: Key, receipt: Receipt) -> None:
    """Checks, as a verifier with the key alone would, that the marks are there."""
    findings, contents = examine(original.everything, key), receipt.open(key)
    plan = contents.record.fingerprint
    if not findings.report.intact or findings.report.message != contents.message:
        raise InputError("the seal did not read back: is something else writing to the model?")
    if plan and plan.has_message and findings.held != codes.summary(key, contents.directory.message):
        raise InputError("the fingerprint did not read back: too few of the large matrices' weights can be moved")


def _fill_copies(original: Original) -> None:
    for number, copies in original.copies.items():
        for copy in copies:
            fill(copy, original.entries[number])


def _without(found: Patches, taken: Patches) -> Patches:
    free = {n: ~np.isin(patch.indices, taken[n].indices if n in taken else ()) for n, patch in found.items()}
    return {n: Patch(patch.indices[free[n]], patch.patterns[free[n]]) for n, patch in found.items() if free[n].any()}
