"""Whether a suspect model is the owner's, whose copy it is, and what has changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from srdw_fast.errors import WrongReceiptError
from srdw_fast.files import PathLike
from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key, checked
from srdw_fast.marks import chance, codes, digits, names
from srdw_fast.marks.changes import as_given
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.seal import frames, inspection
from srdw_fast.marks.seal.inspection import Inspection
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.readability import is_readable
from srdw_fast.protection.receipt import Contents, Receipt
from srdw_fast.protection.recognition import Recognition, Reference, recognise
from srdw_fast.protection.report import Evidence, Report, convinces
from srdw_fast.stored.directory import Directory

_MARKS = 3  # the verdict takes the best of the fingerprint, the digits and the seal


@dataclass(frozen=True)
class Sealed:
    """The seal's side of a verification."""

    inspection: Inspection
    directory: Directory | None
    in_model: bool  # the directory was read from the suspect itself
    evidence: Evidence

    @property
    def restorable(self) -> bool:
        return self.directory is not None and all(change.kind == "renamed" for change in self.inspection.changes)


@dataclass(frozen=True)
class Findings:
    report: Report
    recognition: Recognition
    held: bytes | None  # the message's summary, as the fingerprint or the digits gave it
    sealed: Sealed


@collector.paused()
def verify(
    model: Any,
    key: Key,
    receipt: Receipt | PathLike | None = None,
    original: Any = None,
    *,
    seal: SealSettings | None = None,
) -> Report:
    """Reads the marks of a module, a mapping of tensors or a `Weights`, on CPU or CUDA. It never changes the model.

    The key alone is enough for most copies. `receipt` also finds matrices that were transposed, split or fused, and
    locates changes after heavy damage. `original`, the unmarked model, also undoes permuted and rescaled units, and
    sharpens a faint reading. `seal` repeats the settings given to `protect`; it matters only without the receipt, when
    damage has destroyed every replica of the directory.
    """
    contents = None if receipt is None else Receipt.of(receipt).open(key)
    references = references_for(checked(key), contents, None if original is None else Weights.of(original))
    return findings_on(
        Weights.of(model), checked(key), contents.directory if contents else None, references, seal
    ).report


def references_for(key: Key, receipt: Contents | None, original: Weights | None) -> list[Reference]:
    references = [] if original is None else [Reference.of_original(names.in_order(original.read())[0], key)]
    return references + ([receipt.reference] if receipt else [])


@collector.paused()
def findings_on(
    weights: Weights,
    key: Key,
    receipt: Directory | None,
    references: Sequence[Reference],
    seal: SealSettings | None = None,
) -> Findings:
    """Like `examine`, for weights in any order. The report has their own names."""
    entries, given = names.in_order(weights.read())
    findings = examine(entries, key, receipt, references, seal and seal.for_plain_names(given))
    matches = tuple(replace(match, tensor=given[match.tensor]) for match in findings.report.matches)
    report = replace(findings.report, changes=as_given(findings.report.changes, given), matches=matches)
    return replace(findings, report=report)


def examine(
    entries: Sequence[Entry],
    key: Key,
    receipt: Directory | None = None,
    references: Sequence[Reference] = (),
    settings: SealSettings | None = None,
) -> Findings:
    """Verifies tensors that are in natural order."""
    sealed = check_seal(entries, key, receipt, settings)
    changes = tuple(sealed.inspection.changes)
    intact = sealed.directory is not None and not changes
    seen = recognise(entries, key, sealed.directory, () if intact else references)
    evidence = [seen.evidence]
    held = codes.decode(key, seen.sums[pattern.MESSAGE]) if convinces(seen.evidence.log10_p) else None
    if held is None:
        found, held = _read_digits(entries, key)
        evidence.append(found)
    evidence.append(sealed.evidence)
    log10_p = chance.among(min(found.log10_p for found in evidence), _MARKS)
    report = Report("unmarked", log10_p, None, tuple(evidence), (), seen.matches, seen.coverage)
    if not convinces(log10_p):
        compared = is_readable(entries) if seen.coverage is None else seen.reads_as_original
        return Findings(report if compared else replace(report, verdict="inconclusive"), seen, None, sealed)

    message = held and codes.short_message(held)
    if directory := sealed.directory:
        proven = sealed.in_model or sealed.inspection.valid > 0
        if held == codes.summary(key, directory.message) or (held is None and proven):
            message = directory.message
        elif held and not proven:
            raise WrongReceiptError(
                "the receipt belongs to another model or copy: this one carries a different message"
            )
    text = None if message is None else message.decode(errors="replace")
    beside = tuple(directory.inventory.others) if directory and directory.inventory else ()
    report = replace(report, verdict="intact" if intact else "changed", message=text, changes=changes, unchecked=beside)
    return Findings(report, seen, held, sealed)


def check_seal(entries: Sequence[Entry], key: Key, receipt: Directory | None, settings: SealSettings | None) -> Sealed:
    found, probes = frames.read(entries, key)
    own = [Directory.from_bytes(data) for data in found]
    # The same copy may have been packed by another zlib, or shipped with other files, so its own directory goes first.
    candidates = [next((d for d in own if d.copy_id == receipt.copy_id), receipt)] if receipt else own
    inspections = [inspection.by_directory(entries, key, directory) for directory in candidates]
    if inspections:
        best = max(range(len(candidates)), key=lambda index: inspections[index].valid)
        directory, result = candidates[best], inspections[best]
    else:
        directory, result = None, inspection.by_vote(entries, key, settings or SealSettings())
    in_model = bool(directory and any(other.copy_id == directory.copy_id for other in own))
    if receipt and own and not in_model and not result.valid:
        raise WrongReceiptError("the receipt belongs to another model or copy: this one bears a different seal")
    log10_p = min(
        chance.among(result.log10_p, len(candidates) or 1),
        chance.coincidences(bool(own), probes, 8 * ENCRYPTION_OVERHEAD),
    )
    valid = result.valid if result.copy_id is not None else 0
    detail = f"{valid:,} of {result.tried:,} block tags are right; directory {'read' if own else 'not found'}"
    return Sealed(result, directory, in_model, Evidence("seal", chance.among(log10_p, 2), detail))


def _read_digits(entries: Sequence[Entry], key: Key) -> tuple[Evidence, bytes | None]:
    pilot = digits.pilot(key)
    scored = [(chance.correlation(signs[digits.PILOT], pilot)[1], signs) for signs in digits.read(entries, key)]
    log10_p, signs = min(scored, key=lambda item: item[0], default=(0.0, np.zeros(digits.MESSAGE.stop)))
    right, read = int((signs[digits.PILOT] == pilot).sum()), np.count_nonzero(signs[digits.PILOT])
    tries = max(digits.TRIES, len(scored))
    evidence = Evidence("digits", chance.among(log10_p, tries), f"{right} of {read} pilot digits are right")
    return evidence, codes.decode(key, signs[digits.MESSAGE]) if convinces(evidence.log10_p) else None
