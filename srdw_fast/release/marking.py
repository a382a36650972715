"""Protects and restores checkpoints. The work is done on a temporary copy, which takes its name last."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from srdw_fast import progress
from srdw_fast.checkpoints import locate, origin_note
from srdw_fast.errors import NoFingerprintWarning
from srdw_fast.files import PathLike, check_new
from srdw_fast.keys import Key, checked
from srdw_fast.marks.fingerprint import payloads
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE, checked_change
from srdw_fast.ops import collector
from srdw_fast.protection.edits import Edit
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.original import Original, refuse_restorable, study
from srdw_fast.protection.protecting import NO_FINGERPRINT, mark, read_back
from srdw_fast.protection.receipt import Contents, Receipt, named_bytes, parts_in
from srdw_fast.protection.restoring import Restoration
from srdw_fast.release import manifest, outputs, surroundings
from srdw_fast.release.parts import as_marked, directory_in, naming, receipts_for
from srdw_fast.release.shipping import shipment, whole_copy
from srdw_fast.staging import exclusive, publish, staging, sync_all


@dataclass(frozen=True)
class Protected:
    output: Path
    receipt: Path  # for the owner
    signature: Path  # for the customer
    marks: tuple[str, ...]  # of the first set of weights
    receipt_required: bool
    notes: tuple[str, ...]


def protect_checkpoint(
    model: PathLike,
    key: Key,
    message: str,
    output: PathLike,
    overwrite: bool = False,
    *,
    max_change: float = MAX_CHANGE,
    payload: bytes | None = None,
    include: Iterable[PathLike] = (),
    inputs: Iterable[PathLike] = (),
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    check: Callable[[Path], None] | None = None,
) -> Protected:
    """Writes a marked copy of a file, a folder or a hub model, and OUTPUT.receipt and OUTPUT.sig beside it.

    `payload`, `edits`, `notes` and `attachments` are as for `protect`, and go to the largest set of weights;
    `max_change` holds for each. `include` names files of the folder to ship that would be held back, and `inputs` your
    own files, which never ship. `check` is given the finished copy's temporary path; if it raises, nothing is written.
    """
    text, root, output = encoded(message), locate(model), Path(output)
    max_change, payload = checked_change(max_change), payloads.checked(payload)
    outputs.check_output(root, output, overwrite)
    shipped = shipment(source := as_marked(root, checked(key), ()), include, map(Path, inputs))
    with staging(output.parent) as stage, progress.steps("protect", 2 + 5 * len(source.parts)) as step:
        step("copy")
        copy, originals, receipts = shipped.working_copy(stage / "model"), dict[str, Original](), dict[str, Receipt]()
        for name, part in copy.parts.items():
            step("study")
            with naming(copy.parts, name), part.writing() as entries:
                own_edits, own_payload = ((), None) if originals else (edits, payload)
                originals[name] = study(entries, checked(key), own_edits, None, max_change, own_payload)
        refuse_restorable(*originals.values())
        files = surroundings.file_digests(copy.root, copy.other_files)
        inventories = surroundings.inventories(copy, key, model_identity(originals.values()), files)
        for name, original in originals.items():
            with naming(copy.parts, name), copy.parts[name].writing():
                extras = ({}, {}) if receipts else (named_bytes(notes), named_bytes(attachments))
                receipts[name] = mark(original, key, text, *extras, ExitStack(), step, inventories[name])
                step("read back")
                read_back(original, key, receipts[name])
        receipt = Receipt.of_parts(key, receipts)
        marked = receipt.open_parts(key)
        remarks = notes_on_marks(originals, marked)
        step("write")
        copy.save(copy.root)
        if check:
            check(copy.root)
        receipt_path, signature_path = Path(f"{output}.receipt"), manifest.signature_path(output)
        beside = {receipt_path: receipt.data, signature_path: manifest.sign(copy, key, lambda: copy.root, files)}
        for path, data in beside.items():
            (stage / path.suffix).write_bytes(data)
        sync_all(stage)
        with exclusive(output) as check_held:
            outputs.check_output(root, output, overwrite)
            for path, data in beside.items():
                outputs.check_apart(path, [root])
                # What a killed run left is exactly what this one would write.
                repeated = path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
                check_new(path, overwrite or repeated, is_receipt=path == receipt_path)
            check_held()
            if not output.is_dir():
                output.unlink(missing_ok=True)  # an older model must not outlast its receipt
            for path in beside:
                publish(stage / path.suffix, path, overwrite=True)
            publish(copy.root, output, overwrite)
    remarks = (*filter(None, [origin_note(model, root)]), *remarks, *shipped.notes)
    marks = tuple(next(iter(marked.values())).marks)
    return Protected(output, receipt_path, signature_path, marks, receipt.required, remarks)


@collector.paused()
def restore_checkpoint(
    model: PathLike, key: Key, output: PathLike, receipt: Receipt | PathLike | None = None, overwrite: bool = False
) -> tuple[str, ...]:
    """Writes the original of an intact checkpoint, and returns notes. Safetensors files come back byte for byte."""
    root, output = locate(model), Path(output)
    known = parts_in(receipt, key)
    inputs = [] if receipt is None or isinstance(receipt, Receipt) else [Path(receipt)]
    outputs.check_output(root, output, overwrite, inputs)
    source = as_marked(root, checked(key), known)
    if len(source.parts) > 1:
        sealed = {name: directory_in(part, key) for name, part in source.parts.items()}
        source = surroundings.networks_of(source, {name: found.inventory for name, found in sealed.items() if found})
    with staging(output.parent) as stage, progress.steps("restore", 2 + len(source.parts)) as step:
        step("copy")
        copy = whole_copy(source, stage / "model")
        for name, contents in receipts_for(copy.parts, known).items():
            step("restore")
            with naming(copy.parts, name), copy.parts[name].writing() as entries:
                Restoration(entries, checked(key), contents).apply_and_check()
        step("write")
        copy.save(copy.root)
        outputs.deliver(copy.root, root, output, overwrite, inputs)
    return tuple(source.notes)


def model_identity(originals: Iterable[Original]) -> bytes:
    """By this the ledger and each part's inventory know the model."""
    return hashlib.sha256(b"".join(original.identity for original in originals)).digest()


def notes_on_marks(originals: Mapping[str, Original], receipts: Mapping[str, Contents]) -> tuple[str, ...]:
    """What the owner should know of each part. One that has no fingerprint is also a warning."""
    notes = []
    for (name, original), contents in zip(originals.items(), receipts.values(), strict=True):
        subject, plan = name if len(originals) > 1 else "the model", contents.record.fingerprint
        if original.earlier:
            notes.append(f"{subject} bore an earlier mark, which is replaced: restore gives it back as it was given")
        if not plan:
            notes.append(f"{subject} {NO_FINGERPRINT}")
            warnings.warn(notes[-1], NoFingerprintWarning, stacklevel=3)
        elif not plan.has_message:
            advice = "a larger --max-change lets it survive fine-tuning"
            notes.append(f"the fingerprint of {subject} has no room for the message: {advice}")
    return tuple(notes)
