"""Protects and restores checkpoints. The work is done on a temporary copy, which takes its name last."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, locate
from srdw_fast.files import PathLike, check_new
from srdw_fast.keys import Key, checked
from srdw_fast.marks import payloads
from srdw_fast.marks.planning import MAX_CHANGE, checked_change
from srdw_fast.ops import collector
from srdw_fast.protection.edits import Edit
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.original import study
from srdw_fast.protection.protecting import mark, read_back
from srdw_fast.protection.receipt import Contents, Receipt, named_bytes, parts_in
from srdw_fast.protection.restoring import Restoration
from srdw_fast.release import manifest, outputs
from srdw_fast.release.parts import naming, receipts_for
from srdw_fast.staging import publish, staging, sync_all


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
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    check: Callable[[Path], None] | None = None,
) -> Protected:
    """Writes a marked copy of a file, a folder or a hub model, and OUTPUT.receipt and OUTPUT.sig beside it.

    `payload`, `edits`, `notes` and `attachments` are as for `protect`, and go to the largest set of weights;
    `max_change` holds for each. `check` is given the finished copy's temporary path; if it raises, nothing is written.
    """
    text, root, output = encoded(message), locate(model), Path(output)
    max_change, payload = checked_change(max_change), payloads.checked(payload)
    outputs.check_output(root, output, overwrite)
    source = Checkpoint(root)
    source.refuse_twins()
    with staging(output.parent) as stage, progress.steps("protect", 2 + 5 * len(source.parts)) as step:
        step("copy")
        copy, receipts = source.working_copy(stage / "model"), dict[str, Receipt]()
        for name, part in copy.parts.items():
            with naming(copy.parts, name), part.writing() as entries:
                step("study")
                own_edits, own_payload = ((), None) if receipts else (edits, payload)
                original = study(entries, checked(key), own_edits, None, max_change, own_payload)
                extras = ({}, {}) if receipts else (named_bytes(notes), named_bytes(attachments))
                receipts[name] = mark(original, key, text, *extras, ExitStack(), step)
                step("read back")
                read_back(original, key, receipts[name])
        step("write")
        copy.save(copy.root)
        if check:
            check(copy.root)
        receipt = Receipt.of_parts(key, receipts)
        receipt_path, signature_path = Path(f"{output}.receipt"), manifest.signature_path(output)
        beside = {receipt_path: receipt.data, signature_path: manifest.sign(copy, key, lambda: copy.root)}
        for path, data in beside.items():
            outputs.check_apart(path, [root])
            # What a killed run left is exactly what this one would write.
            repeated = path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
            check_new(path, overwrite or repeated, is_receipt=path == receipt_path)
            (stage / path.suffix).write_bytes(data)
        sync_all(stage)
        outputs.check_output(root, output, overwrite)
        if not output.is_dir():
            output.unlink(missing_ok=True)  # an older model must not outlast its receipt
        for path in beside:
            publish(stage / path.suffix, path)
        publish(copy.root, output)
    contents = receipt.open(key)
    return Protected(
        output,
        receipt_path,
        signature_path,
        tuple(contents.marks),
        receipt.required,
        notes_on(source, contents),
    )


@collector.paused()
def restore_checkpoint(
    model: PathLike, key: Key, output: PathLike, receipt: Receipt | PathLike | None = None, overwrite: bool = False
) -> tuple[str, ...]:
    """Writes the original of an intact checkpoint, and returns notes. Safetensors files come back byte for byte."""
    root, output = locate(model), Path(output)
    known = parts_in(receipt, key)
    inputs = [] if receipt is None or isinstance(receipt, Receipt) else [Path(receipt)]
    outputs.check_output(root, output, overwrite, inputs)
    source = Checkpoint(root)
    with staging(output.parent) as stage, progress.steps("restore", 2 + len(source.parts)) as step:
        step("copy")
        copy = source.working_copy(stage / "model")
        for name, contents in receipts_for(copy.parts, known).items():
            step("restore")
            with naming(copy.parts, name), copy.parts[name].writing() as entries:
                Restoration(entries, checked(key), contents).apply_and_check()
        step("write")
        copy.save(copy.root)
        outputs.deliver(copy.root, root, output, overwrite, inputs)
    return notes_on(source)


def notes_on(source: Checkpoint, receipt: Contents | None = None) -> tuple[str, ...]:
    notes = [*source.notes, *(f"left out {name}: it is {what}" for name, what in source.private.items())]
    notes += [f"left out {name}: it may hold the weights, in a form that cannot be marked" for name in source.unread]
    if receipt and "fingerprint" not in receipt.marks:
        notes.append("the model is too small for a fingerprint: its marks will not survive fine-tuning")
    elif receipt and (plan := receipt.record.fingerprint) and not plan.has_message:
        notes.append("the fingerprint has no room for the message: a larger --max-change lets it survive fine-tuning")
    return tuple(notes)
