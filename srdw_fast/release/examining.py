"""Examines a suspect, on disk or in memory, with the owner's key."""

import os
from dataclasses import replace
from typing import Any

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, label, locate, pair_parts
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance
from srdw_fast.marks.changes import Change
from srdw_fast.ops.weights import Weights
from srdw_fast.protection.receipt import Contents, Receipt, parts_in
from srdw_fast.protection.report import Report, convinces
from srdw_fast.protection.verifying import Findings, findings_on, references_for
from srdw_fast.release.parts import naming, receipts_for


def verify_checkpoint(model: Any, key: Key, receipt: Receipt | PathLike | None = None, original: Any = None) -> Report:
    """`verify` for a file, a folder or a hub model. It covers the weights; the manifest also covers other files."""
    known = parts_in(receipt, key)
    return Examination(model, checked(key), known, original).report


def parts_of(model: Any) -> dict[str, Weights]:
    return _opened(model)[0]


def _opened(model: Any) -> tuple[dict[str, Weights], Checkpoint | None]:
    if not isinstance(model, str | os.PathLike):
        return {"": Weights.of(model)}, None
    checkpoint = Checkpoint(locate(model))
    return checkpoint.parts, checkpoint


class Examination:
    """With `any_copy`, the receipt may be another licensee's: only its sketches are used."""

    def __init__(self, model: Any, key: Key, known: dict[str, Contents], original: Any, any_copy: bool = False) -> None:
        self.parts, self._checkpoint = _opened(model)
        self._informed = bool(known) or original is not None
        originals = {} if original is None else parts_of(original)
        paired, receipts = pair_parts(self.parts, originals), receipts_for(self.parts, known)
        self._known, self._receipts = ({}, {}) if any_copy else (known, receipts)
        self.findings: dict[str, Findings] = {}
        with progress.steps("examine", len(self.parts)) as step:
            for name, part in self.parts.items():
                step(name)
                base = originals.get(paired.get(name, next(iter(originals), "")))
                references = references_for(key, receipts[name] or next(iter(known.values()), None), base)
                own = self._receipts.get(name)
                with naming(self.parts, name):
                    self.findings[name] = findings_on(part, key, own.directory if own else None, references)

    @property
    def report(self) -> Report:
        reports = {name: findings.report for name, findings in self.findings.items()}
        best = min(reports.values(), key=lambda report: report.log10_p)
        best = replace(best, log10_p=chance.among(best.log10_p, len(reports)), notes=self._notes())
        if not convinces(best.log10_p):
            unread = any(report.verdict == "inconclusive" for report in reports.values()) or self._blind_to_export()
            unread = unread or bool(self._checkpoint and self._checkpoint.unread)
            return replace(best, verdict="inconclusive" if unread else "unmarked", message=None, changes=())
        changes = []
        for name, report in reports.items():
            changes += [replace(change, tensor=label(reports, name, change.tensor)) for change in report.changes]
            if not report.owned or report.message not in (best.message, None):
                changes.append(Change(name, "modified" if self._receipts.get(name) else "added", 0, 0))
        for name, contents in self._known.items():
            if contents not in self._receipts.values():
                changes.append(Change(name, "missing", 0, 0))
        changes += [Change(name, "added", 0, 0) for name in (self._checkpoint.unread if self._checkpoint else ())]
        intact = not changes and all(report.intact for report in reports.values())
        return replace(best, verdict="intact" if intact else "changed", changes=tuple(changes))

    def _blind_to_export(self) -> bool:
        return bool(self._checkpoint and self._checkpoint.exported and not self._informed)

    def _notes(self) -> tuple[str, ...]:
        if self._blind_to_export():
            return ("ONNX export transposes matrices: give the receipt or the original to find them",)
        if not self._checkpoint or self._checkpoint.exported:
            return ()
        unread = (f"{name} may hold weights, and was not examined" for name in self._checkpoint.unread)
        return (*self._checkpoint.faults, *self._checkpoint.notes, *unread)
