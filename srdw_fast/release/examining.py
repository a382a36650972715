"""Verifies a checkpoint with the owner's key."""

from dataclasses import replace

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, locate, pair_parts
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance
from srdw_fast.marks.changes import Change
from srdw_fast.protection.receipt import Receipt
from srdw_fast.protection.report import Report, Verdict, convinces
from srdw_fast.protection.verifying import report_on
from srdw_fast.release.marking import naming, receipts_for


def verify_checkpoint(
    model: PathLike, key: Key, receipt: Receipt | PathLike | None = None, original: PathLike | None = None
) -> Report:
    """`verify` for a file, a folder or a hub model. It covers the weights; the manifest also covers other files."""
    known = {} if receipt is None else Receipt.of(receipt).open_parts(key)
    checkpoint = Checkpoint(locate(model))
    bases = Checkpoint(locate(original)).parts if original is not None else {}
    base_names, receipts, reports = pair_parts(checkpoint.parts, bases), receipts_for(checkpoint, known), {}
    with progress.steps("verify", len(checkpoint.parts)) as step:
        for name, part in checkpoint.parts.items():
            step(name)
            contents, base = receipts[name], bases.get(base_names.get(name, next(iter(bases), "")))
            with naming(checkpoint, name):
                reports[name] = report_on(part, checked(key), contents.directory if contents else None, base)

    best = min(reports.values(), key=lambda report: report.log10_p)
    log10_p = chance.among(best.log10_p, len(reports))
    notes = (*checkpoint.faults, *checkpoint.notes, *(f"{name} was not examined" for name in checkpoint.unshippable))
    if not convinces(log10_p):
        unread = any(report.verdict == "inconclusive" for report in reports.values())
        return Report("inconclusive" if unread else "unmarked", log10_p, None, best.evidence, (), notes)
    changes = []
    for name, report in reports.items():
        changes += [replace(change, tensor=checkpoint.label(name, change.tensor)) for change in report.changes]
        if not report.owned or report.message not in (best.message, None):
            changes.append(Change(name, "modified" if receipts[name] else "added", 0, 0))
    changes += [Change(name, "missing", 0, 0) for name, contents in known.items() if contents not in receipts.values()]
    verdict: Verdict = "changed" if changes or not all(report.intact for report in reports.values()) else "intact"
    return Report(verdict, log10_p, best.message, best.evidence, tuple(changes), notes)
