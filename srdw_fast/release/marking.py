"""Protects and restores checkpoints. The work is done on a temporary copy, which takes its name last."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, on_disk, origin_notes
from srdw_fast.errors import NoFingerprintWarning
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.progress import Step
from srdw_fast.protection.applying.edits import Edit
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.applying.original import Original, refuse_idle_base, refuse_restorable, study
from srdw_fast.protection.applying.plate import Extras, Plate
from srdw_fast.protection.applying.protecting import mark, weakness
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.receipt import Contents, Receipt, named_bytes, parts_in
from srdw_fast.protection.restoring import Restoration
from srdw_fast.release import manifest, outputs, signing, surroundings
from srdw_fast.release.parts import as_marked, directory_in, naming, receipts_for
from srdw_fast.release.shipping import shipment, whole_copy
from srdw_fast.results import plain
from srdw_fast.staging import staging


@dataclass(frozen=True)
class Protected:
    """What `protect_checkpoint` wrote."""

    output: Path  # the marked file or folder
    receipt: Path  # the path of the receipt, for you to keep
    signature: Path  # the path of the signature, which the customer gets with the copy
    marks: tuple[str, ...]  # the names of the marks that the largest set of weights bears
    receipt_required: bool  # whether restoring needs the receipt, because the model had no room for its record
    notes: tuple[str, ...]  # what you should know of the copy, such as files that were held back

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


def protect_checkpoint(
    model: Any,
    key: Key,
    message: str,
    output: PathLike,
    overwrite: bool = False,
    *,
    max_change: float | None = None,
    min_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    base: Any = None,
    include: Iterable[PathLike] = (),
    inputs: Iterable[PathLike] = (),
    product: str | None = None,
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    check: Callable[[Path], None] | None = None,
) -> Protected:
    """Writes a marked copy of any model, and OUTPUT.receipt and OUTPUT.sig beside it.

    A model in memory is written as safetensors, or as a PyTorch checkpoint if the output is named like one. The options
    are those of `protect`; `payload`, `edits`, `notes` and `attachments` go to the largest set of weights.
    `include` names files of the folder to ship that would be held back, and `inputs` your own files, which never ship.
    The signature states the message as its licensee, and `product`, which is the model's name by default.
    `check` is given the finished copy's temporary path; if it raises, nothing is written.
    """
    text, output = encoded(message), Path(output)
    options = Options().updated(max_change, payload, seal, exclude, base, min_change)
    extras, product = (named_bytes(notes), named_bytes(attachments)), signing.product_of(model, product)
    with on_disk(model, output) as root:
        outputs.check_output(root, output, overwrite, outputs.paths_among(base))
        options, on_base = options.with_named_base(root)
        shipped = shipment(as_marked(root, checked(key), ()), include, map(Path, inputs), key)
        steps = progress.steps("protect", 2 + 5 * len(shipped.source.parts))
        with staging(output.parent) as stage, steps as step:
            step("copy")
            copy = shipped.working_copy(stage / "model")
            files = surroundings.file_digests(copy.root, copy.other_files)
            originals = _studied(copy, key, options, edits, step)
            refuse_idle_base(base, *originals.values())
            receipt = _marked(copy, key, text, originals, files, extras, step)
            marked = receipt.open_parts(key)
            remarks = notes_on_marks(originals, marked)
            step("write")
            copy.save(copy.root)
            if check:
                check(copy.root)
            signature = signing.Draft.of_copy(copy, files, lambda: copy.root).signed_for(key, output, message, product)
            beside = {Path(f"{output}.receipt"): receipt.data, manifest.signature_path(output): signature}
            outputs.deliver(copy.root, root, output, overwrite, beside=beside)
    remarks = (*origin_notes(model, root), *on_base, *remarks, *shipped.notes)
    receipt_path, signature_path = beside
    marks = tuple(next(iter(marked.values())).marks)
    return Protected(output, receipt_path, signature_path, marks, receipt.required, remarks)


def _studied(copy: Checkpoint, key: Key, options: Options, edits: Sequence[Edit], step: Step) -> dict[str, Original]:
    """Only the first part takes the payload and the edits."""
    options.check_names({name: part.entries for name, part in copy.parts.items()})
    originals = {}
    for name, part in copy.parts.items():
        step("study")
        with naming(copy.parts, name), part.writing() as entries:
            originals[name] = study(entries, key, options, edits, name)
        options, edits = replace(options, payload=None), ()
    refuse_restorable(*originals.values())
    return originals


def _marked(
    copy: Checkpoint,
    key: Key,
    message: bytes,
    originals: dict[str, Original],
    files: dict[str, bytes],
    extras: Extras,
    step: Step,
) -> Receipt:
    """Only the first part takes the `extras`: the notes and the attachments."""
    inventories, receipts = surroundings.inventories(copy, key, model_identity(originals.values()), files), {}
    for name, original in originals.items():
        with naming(copy.parts, name):
            receipts[name] = mark(Plate(original, key), message, ExitStack(), extras, inventories[name], step).receipt
        extras = {}, {}
    return Receipt.of_parts(key, receipts)


@collector.paused()
def restore_checkpoint(
    model: Any, key: Key, output: PathLike, receipt: Receipt | PathLike | None = None, overwrite: bool = False
) -> tuple[str, ...]:
    """Writes the original of an intact model, and returns notes. Weight files come back byte for byte."""
    output, known = Path(output), parts_in(receipt, key)
    inputs = [] if receipt is None or isinstance(receipt, Receipt) else [Path(receipt)]
    with on_disk(model, output) as root:
        outputs.check_output(root, output, overwrite, inputs)
        source = as_marked(root, checked(key), known)
        if len(source.parts) > 1:
            sealed = {name: directory_in(part, key) for name, part in source.parts.items()}
            source = surroundings.networks_of(source, {name: one.inventory for name, one in sealed.items() if one})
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
    return (*origin_notes(model, root), *source.notes)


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
        if lack := weakness(original, contents.record):
            notes.append(f"{subject} {lack}")
            warnings.warn(notes[-1], NoFingerprintWarning, stacklevel=3)
        elif plan and not (plan.has_message or original.pushes or original.scales):  # those stand in for it
            advice = "a larger --max-change lets it survive fine-tuning"
            notes.append(f"the fingerprint of {subject} has no room for the message: {advice}")
    return tuple(notes)
