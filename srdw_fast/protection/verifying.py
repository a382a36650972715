"""Whether a suspect model is the owner's, whose copy it is, and what has changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key, checked
from srdw_fast.marks import chance, codes, digits, fingerprint, frames, inspection, names
from srdw_fast.marks.changes import as_given
from srdw_fast.marks.directory import Directory
from srdw_fast.marks.hosts import is_large
from srdw_fast.marks.inspection import Inspection
from srdw_fast.marks.seal import SealSettings
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.weights import Weights
from srdw_fast.protection.receipt import Receipt
from srdw_fast.protection.report import Evidence, Report, Verdict, convinces

_MARKS = 3  # the verdict takes the best of the fingerprint, the digits and the seal
_ADAPTER_RANK = 256


@dataclass(frozen=True)
class Sealed:
    """The seal's side of a verification."""

    inspection: Inspection
    directory: Directory | None
    in_model: bool  # the directory was read from the suspect itself
    evidence: Evidence


@dataclass(frozen=True)
class Findings:
    report: Report
    sealed: Sealed
    reading: fingerprint.Reading
    held: bytes | None  # the message's summary, as the fingerprint or the digits gave it


def verify(
    model: Any,
    key: Key,
    receipt: Receipt | PathLike | None = None,
    original: Any = None,
    *,
    seal: SealSettings | None = None,
) -> Report:
    """Reads the marks of a module, a mapping of tensors or a `Weights`, on CPU or CUDA. It never changes the model.

    The key alone is enough. `receipt` also locates changes after heavy damage. With `original`, the unmarked model's
    own readings are subtracted, which sharpens a faint fingerprint. `seal` repeats the settings given to `protect`; it
    matters only without the receipt, when damage has destroyed every replica of the directory.
    """
    directory = None if receipt is None else Receipt.of(receipt).open(key).directory
    return report_on(
        Weights.of(model), checked(key), directory, None if original is None else Weights.of(original), seal
    )


def report_on(
    weights: Weights, key: Key, receipt: Directory | None, original: Weights | None, seal: SealSettings | None = None
) -> Report:
    entries, given = names.in_order(weights.read())
    base = None if original is None else names.in_order(original.read())[0]
    report = examine(entries, key, receipt, base, seal and seal.for_plain_names(given)).report
    return replace(report, changes=as_given(report.changes, given))


def examine(
    entries: Sequence[Entry],
    key: Key,
    receipt: Directory | None = None,
    original: Sequence[Entry] | None = None,
    settings: SealSettings | None = None,
) -> Findings:
    """Verifies tensors that are in natural order."""
    sealed = check_seal(entries, key, receipt, settings)
    reading, found = _read_fingerprint(entries, key, sealed, original)
    evidence = [found]
    held = codes.decode(key, reading.sums[fingerprint.MESSAGE]) if convinces(found.log10_p) else None
    if held is None:
        found, held = _read_digits(entries, key)
        evidence.append(found)
    evidence.append(sealed.evidence)
    log10_p = chance.among(min(found.log10_p for found in evidence), _MARKS)
    if not convinces(log10_p):
        verdict: Verdict = "unmarked" if _comparable(entries) else "inconclusive"
        return Findings(Report(verdict, log10_p, None, tuple(evidence), ()), sealed, reading, None)

    message = held and codes.short_message(held)
    if directory := sealed.directory:
        proven = sealed.in_model or sealed.inspection.valid > 0
        if held == codes.summary(key, directory.message) or (held is None and proven):
            message = directory.message
        elif held and not proven:
            raise InputError("the receipt belongs to another model or copy: this one carries a different message")
    changes = tuple(sealed.inspection.changes)
    verdict = "intact" if sealed.directory and not changes else "changed"
    text = None if message is None else message.decode()
    return Findings(Report(verdict, log10_p, text, tuple(evidence), changes), sealed, reading, held)


def check_seal(entries: Sequence[Entry], key: Key, receipt: Directory | None, settings: SealSettings | None) -> Sealed:
    found, probes = frames.read(entries, key)
    own = [Directory.from_bytes(data) for data in found]
    candidates = [receipt] if receipt else own
    inspections = [inspection.by_directory(entries, key, directory) for directory in candidates]
    if inspections:
        best = max(range(len(candidates)), key=lambda index: inspections[index].valid)
        directory, result = candidates[best], inspections[best]
    else:
        directory, result = None, inspection.by_vote(entries, key, settings or SealSettings())
    in_model = bool(directory and any(other.copy_id == directory.copy_id for other in own))
    if receipt and own and not in_model and not result.valid:
        raise InputError("the receipt belongs to another model or copy: this one bears a different seal")
    log10_p = min(
        chance.among(result.log10_p, len(candidates) or 1),
        chance.coincidences(bool(own), probes, 8 * ENCRYPTION_OVERHEAD),
    )
    valid = result.valid if result.copy_id is not None else 0
    detail = f"{valid:,} of {result.tried:,} block tags are right; directory {'read' if own else 'not found'}"
    return Sealed(result, directory, in_model, Evidence("seal", chance.among(log10_p, 2), detail))


def _read_fingerprint(
    entries: Sequence[Entry], key: Key, sealed: Sealed, original: Sequence[Entry] | None
) -> tuple[fingerprint.Reading, Evidence]:
    """The better of the slots that shapes and order give, and those that the directory's names give."""
    layouts = [fingerprint.slots(entries)]
    if sealed.directory and (named := fingerprint.slots_by_name(entries, layouts[0], sealed.directory)) != layouts[0]:
        layouts.append(named)
    pilot, scored = codes.pilot(key, "fingerprint"), []
    base = None if original is None else fingerprint.read(original, key, fingerprint.slots(original)).sums
    for slots in layouts:
        reading = fingerprint.read(entries, key, slots)
        for sums in [reading.sums] if base is None else [reading.sums, reading.sums - base]:
            scored.append((*chance.correlation(sums[fingerprint.PILOT], pilot), reading))
    score, log10_p, reading = min(scored, key=lambda item: item[1])
    detail = f"z = {score:.1f} over {len(reading.slots):,} matrices"
    return reading, Evidence("fingerprint", chance.among(log10_p, len(scored)), detail)


def _read_digits(entries: Sequence[Entry], key: Key) -> tuple[Evidence, bytes | None]:
    pilot = digits.pilot(key)
    scored = [(chance.correlation(signs[digits.PILOT], pilot)[1], signs) for signs in digits.read(entries, key)]
    log10_p, signs = min(scored, key=lambda item: item[0], default=(0.0, np.zeros(digits.MESSAGE.stop)))
    right, read = int((signs[digits.PILOT] == pilot).sum()), np.count_nonzero(signs[digits.PILOT])
    evidence = Evidence("digits", chance.among(log10_p, digits.TRIES), f"{right} of {read} pilot digits are right")
    return evidence, codes.decode(key, signs[digits.MESSAGE]) if convinces(evidence.log10_p) else None


def _comparable(entries: Sequence[Entry]) -> bool:
    """Whether finding no mark means that there is none: not for packed weights, an adapter alone, or a tiny model."""
    readable = [entry for entry in entries if is_large(entry)]
    packed = sum(
        entry.nbytes for entry in entries if not entry.is_float and entry.dtype != "bool" and len(entry.shape) > 1
    )
    adapter = all("lora" in entry.name.lower() and min(entry.matrix) <= _ADAPTER_RANK for entry in readable)
    return not adapter and sum(entry.nbytes for entry in readable) > packed
