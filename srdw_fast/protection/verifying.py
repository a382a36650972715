"""Whether a suspect model is the owner's, whose copy it is, and what has changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from srdw_fast.errors import WrongReceiptError
from srdw_fast.keys import Key
from srdw_fast.marks import chance, codes, names
from srdw_fast.marks.bearers.memory import remembering
from srdw_fast.marks.changes import as_given
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.dequantising import arrangements, dequantised, stored_names
from srdw_fast.protection.readability import is_readable
from srdw_fast.protection.readers import read_all
from srdw_fast.protection.readers.interface import Case
from srdw_fast.protection.readers.seal import Sealed, check_seal
from srdw_fast.protection.receipt import Contents
from srdw_fast.protection.recognition import Recognition, Reference, recognise
from srdw_fast.protection.report import Evidence, Report, convinces
from srdw_fast.protection.turning import turned_back
from srdw_fast.stored.directory import SCALES_VERSION, Directory


@dataclass(frozen=True)
class Findings:
    report: Report
    recognition: Recognition
    held: bytes | None  # the message's summary, as the first mark to hold one gave it
    sealed: Sealed
    readings: list[np.ndarray]  # each mark's bins, where they may hold licensees' codes


def references_for(key: Key, receipt: Contents | None, original: Weights | None) -> list[Reference]:
    references = [] if original is None else [Reference.of_original(dequantised(original), key)]
    return references + ([receipt.reference] if receipt else [])


@collector.paused()
def findings_on(
    weights: Weights,
    key: Key,
    receipt: Directory | None,
    references: Sequence[Reference],
    seal: SealSettings | None = None,
    base: Weights | None = None,
) -> Findings:
    """Like `examine`, for weights in any order. The report has their own names."""
    entries, given = names.in_order(weights.read())
    public = None if base is None else names.in_order(base.read())[0]
    ways = arrangements(entries)
    with remembering():
        findings = examine(entries, key, receipt, references, seal and seal.for_plain_names(given), public, ways)
    if not (findings.report.changes or findings.report.matches):
        return findings
    given = {view: given[stored] for view, stored in stored_names(ways[0]).items()} | given
    matches = tuple(replace(match, tensor=given[match.tensor]) for match in findings.report.matches)
    report = replace(findings.report, changes=as_given(findings.report.changes, given), matches=matches)
    return replace(findings, report=report)


def examine(
    entries: Sequence[Entry],
    key: Key,
    receipt: Directory | None = None,
    references: Sequence[Reference] = (),
    settings: SealSettings | None = None,
    base: Sequence[Entry] | None = None,
    ways: Sequence[Sequence[Entry]] = (),
) -> Findings:
    """Verifies tensors that are in natural order. The seal reads them as they are, and other marks in these `ways`.

    A suspect's likeliest way is also tried transposed. That counts as a try, whether or not it is needed.
    """
    sealed = check_seal(entries, key, receipt, settings)
    changes = tuple(sealed.inspection.changes)
    intact = sealed.directory is not None and not changes
    references = () if intact else references
    # Marking gives no `ways`, and reads the scale pattern for itself. An intact copy says whether it can have one.
    scales = bool(ways) and not (sealed.directory and intact and sealed.directory.version < SCALES_VERSION)
    tried: list[tuple[Recognition, float, tuple[Evidence, ...], bytes | None, list[np.ndarray]]] = []
    tries = len(ways) + 1
    for words, way in _worded(ways or [entries], turning=bool(ways) and not intact):
        known = () if tried else references  # they find their matrices by content, so one way is enough for them
        seen = recognise(way, key, sealed.directory, known, ordinary=bool(ways) and not scales)
        if words:
            seen = replace(seen, matches=tried[0][0].matches, coverage=tried[0][0].coverage)
        log10_p, evidence, held, readings = read_all(Case(way, key, known, sealed.evidence, seen, base, scales))
        evidence = tuple(one if one == sealed.evidence else replace(one, detail=one.detail + words) for one in evidence)
        tried.append((seen, chance.among(log10_p, tries), evidence, held, readings))
        if held:
            break
    found = [one for one in tried if convinces(one[1])]
    seen, log10_p, evidence, held, readings = min(found, key=lambda one: (not one[3], one[1]), default=tried[0])
    report = Report("unmarked", log10_p, None, evidence, (), seen.matches, seen.coverage)
    if not convinces(log10_p):
        compared = is_readable(ways[0] if ways else entries) if seen.coverage is None else seen.reads_as_original
        return Findings(report if compared else replace(report, verdict="inconclusive"), seen, None, sealed, readings)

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
    return Findings(report, seen, held, sealed, readings)


def _worded(ways: Sequence[Sequence[Entry]], turning: bool) -> Iterator[tuple[str, Sequence[Entry]]]:
    """Each way, after what a report adds to its evidence."""
    yield from (("", way) for way in ways)
    if turning and (turned := turned_back(ways[0])):
        yield ", transposed", turned
