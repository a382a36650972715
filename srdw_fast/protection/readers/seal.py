"""Checks the seal, by the suspect's own directory or a receipt's, or else by a vote of its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

from srdw_fast.errors import WrongReceiptError
from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key
from srdw_fast.marks import chance
from srdw_fast.marks.seal import frames, inspection
from srdw_fast.marks.seal.inspection import Inspection
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.dequantising import holders
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.report import Evidence
from srdw_fast.stored.directory import Directory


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


def read(case: Case) -> Found:
    return Found(case.seal.log10_p, case.seal.detail)


def check_seal(entries: Sequence[Entry], key: Key, receipt: Directory | None, settings: SealSettings | None) -> Sealed:
    scales = holders(entries)
    found, probes = frames.read(entries, key, scales)
    own = [Directory.from_bytes(data) for data in found]
    # The same copy may have been packed by another zlib, or shipped with other files, so its own directory goes first.
    candidates = [next((d for d in own if d.copy_id == receipt.copy_id), receipt)] if receipt else own
    inspections = [inspection.by_directory(entries, key, directory, scales) for directory in candidates]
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
