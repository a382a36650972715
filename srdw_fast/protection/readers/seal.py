"""Checks the seal, by the suspect's own directory or a receipt's, or else by a vote of its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter

from srdw_fast.errors import WrongReceiptError
from srdw_fast.keys import ENCRYPTION_OVERHEAD, Key
from srdw_fast.marks import chance
from srdw_fast.marks.seal import frames, inspection
from srdw_fast.marks.seal.inspection import Inspection
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.protection.dequantising import holders
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.report import Evidence
from srdw_fast.stored.directory import Directory

_parsed = lru_cache(maxsize=4)(Directory.from_bytes)  # a model in service is checked again and again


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
    scales, inspections = holders(entries), dict[int, Inspection]()

    def inspect(directory: Directory) -> Inspection:
        if id(directory) not in inspections:
            inspections[id(directory)] = inspection.by_directory(entries, key, directory, scales)
        return inspections[id(directory)]

    def candidates_among(own: list[Directory]) -> list[Directory]:
        # The same copy may have been packed by another zlib, or shipped with other files, so its own goes first.
        return [next((one for one in own if one.copy_id == receipt.copy_id), receipt)] if receipt else own

    # The largest tensor usually holds a whole replica. If the suspect answers to that, no other could do better.
    first = list(map(_parsed, frames.read([max(entries, key=attrgetter("count"))] if entries else [], key)[0]))
    own, probes = first, len(FORMATS) * len(entries) + len(scales)
    if not (first and candidates_among(first)[0] is first[0] and not inspect(first[0]).changes):
        found, probes = frames.read(entries, key, scales)
        own = list(map(_parsed, found))
    candidates = candidates_among(own)
    directory = max(candidates, key=lambda one: inspect(one).valid, default=None)
    result = inspect(directory) if directory else inspection.by_vote(entries, key, settings or SealSettings())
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
