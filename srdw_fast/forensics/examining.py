"""Examines a suspect, on disk or in memory, with the owner's key."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, is_stored, label, locate, origin_notes, pair_parts
from srdw_fast.errors import InputError, UnknownFormatError, WrongReceiptError
from srdw_fast.files import PathLike
from srdw_fast.forensics import kinship
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance, names
from srdw_fast.marks.changes import Change
from srdw_fast.marks.seal.gauge import Gauge
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.dequantising import holders
from srdw_fast.protection.receipt import Contents, Receipt, parts_in
from srdw_fast.protection.report import Report, Verdict, convinces
from srdw_fast.protection.verifying import Findings, findings_on, references_for
from srdw_fast.release import surroundings
from srdw_fast.release.parts import as_marked, naming, receipts_for
from srdw_fast.stored.directory import Directory

_NUMBERED = "onnx::"  # how torch's exporter starts the name of a matrix that it has transposed


@collector.paused()
def verify(
    model: Any,
    key: Key,
    receipt: Receipt | PathLike | None = None,
    original: Any = None,
    *,
    seal: SealSettings | None = None,
    base: Any = None,
) -> Report:
    """Reads the marks of a module, a mapping of tensors, a path or a hub id. It never changes the model.

    The key alone is enough for most copies. `receipt` also finds matrices that were transposed, split or fused, and
    locates changes after heavy damage. `original`, the unmarked model, also undoes permuted and rescaled units, and
    sharpens a faint reading. `seal` repeats the settings given to `protect`; it matters only without the receipt, when
    damage has destroyed every replica of the directory. `base` is the public model of which yours is a fine-tune.
    """
    known = parts_in(receipt, key)
    return Examination(Opened(model, checked(key), known), key, known, original, seal=seal, base=base).report


def parts_of(model: Any) -> dict[str, Weights]:
    return Opened(model).parts


class Opened:
    """A model's sets of weights, and its checkpoint if it is on disk. With the key, they are those that were marked."""

    def __init__(self, model: Any, key: Key | None = None, known: Collection[str] = ()) -> None:
        self.checkpoint, self.notes = None, tuple[str, ...]()
        self.loaded = None  # a model in memory, in the form that tells most of how it was loaded
        if not is_stored(model):
            weights, self.loaded = _loaded(model)
            self.parts = {"": weights}
            return
        try:
            checkpoint = as_marked(locate(model, suspect=True), key, known) if key else Checkpoint(locate(model))
        except UnknownFormatError as error:
            if not key:
                raise
            self.parts, self.notes = {"": Weights.of_entries([], writable=False)}, (str(error),)
            return
        self.checkpoint = checkpoint
        self.parts, self.notes = checkpoint.parts, origin_notes(model, checkpoint.root)
        if not checkpoint.exported:
            self.notes += (*checkpoint.faults, *checkpoint.notes)
        self.notes += tuple(f"{name} may hold weights, and was not examined" for name in checkpoint.unread)

    @property
    def is_exported(self) -> bool:
        """Whether an exporter has numbered its matrices, which loses their order."""
        if self.checkpoint and self.checkpoint.exported:
            return True
        return any(entry.name.startswith(_NUMBERED) for part in self.parts.values() for entry in part.entries)


def _loaded(model: Any) -> tuple[Weights, Any]:
    try:
        weights = Weights.of(model)
        return weights, model if hasattr(model, "state_dict") else weights
    except InputError:
        from srdw_fast.checkpoints.quantised.loaded import taken_apart  # it imports torch

        if (apart := taken_apart(model)) is None:
            raise
        return apart, apart


class Examination:
    """With `any_copy`, the receipt may be another licensee's: only its sketches are used.

    `tries` counts the ways in which the caller may look at this suspect, this one included.
    """

    def __init__(
        self,
        suspect: Opened,
        key: Key,
        known: dict[str, Contents],
        original: Any = None,
        any_copy: bool = False,
        tries: int = 1,
        seal: SealSettings | None = None,
        base: Any = None,
    ) -> None:
        self.parts, self._suspect, self._key = suspect.parts, suspect, key
        self._informed = bool(known) or original is not None
        originals = {} if original is None else parts_of(original)
        public = None if base is None else next(iter(parts_of(base).values()))
        paired, receipts = pair_parts(self.parts, originals), receipts_for(self.parts, known)
        if not suspect.checkpoint and len(known) > 1:  # a model in memory is one of the receipt's parts
            receipts = {"": known[kinship.likest(self.parts[""], known)]}
        self._known, self._receipts = ({}, {}) if any_copy else (known, receipts)
        self.findings: dict[str, Findings] = {}
        self._misplaced: dict[str, WrongReceiptError] = {}
        with progress.steps("examine", len(self.parts)) as step:
            for name, part in self.parts.items():
                step(name)
                own = self._receipts.get(name)
                like = name if name in known else kinship.likest(part, known)
                unmarked = originals.get(like if like in originals else paired.get(name, next(iter(originals), "")))
                references = references_for(key, own or known.get(like), unmarked)
                with naming(self.parts, name):
                    try:
                        directory = own.directory if own else None
                        self.findings[name] = findings_on(part, key, directory, references, seal, public)
                    except WrongReceiptError as error:
                        self.findings[name], self._misplaced[name] = findings_on(part, key, None, references), error
        if suspect.loaded is not None:
            self._allow_for_loading()
        # Networks that were swapped, or taken from another copy, are a change if the receipt fits any of them.
        ids = {found.sealed.inspection.copy_id for found in self.findings.values() if found.sealed.inspection.valid}
        if self._misplaced and ids.isdisjoint(contents.copy_id for contents in known.values()):
            raise next(iter(self._misplaced.values()))
        self.report = self._report(tries)

    def _allow_for_loading(self) -> None:
        """Loading renames, ties and drops tensors. If that may explain any change, compare as a signature would."""
        findings, weights = self.findings[""], self.parts[""]
        report, directory = findings.report, findings.sealed.directory
        model, modified = self._suspect.loaded, all(change.kind == "modified" for change in report.changes)
        if not directory or modified or any(isinstance(entry.memory, np.ndarray) for entry in weights.entries):
            return
        if not (directory.inventory or hasattr(model, "base_model_prefix")):
            return  # nothing says that it was ever a file
        from srdw_fast.release.loaded import compare_listed  # it imports torch

        entries = names.in_order(weights.read())[0]
        gauge = Gauge(entries, self._key, directory, holders(entries))
        found = compare_listed(model, directory.listings, gauge.expected, gauge.measure)
        if len(found.changes) <= len(report.changes):
            verdict: Verdict = "changed" if found.changes else "intact"
            report = replace(
                report, verdict=verdict, changes=found.changes, unchecked=found.unchecked + report.unchecked
            )
            self.findings[""] = replace(findings, report=report)

    def _report(self, tries: int) -> Report:
        reports = {name: findings.report for name, findings in self.findings.items()}
        best = min(reports.values(), key=lambda report: report.log10_p)
        checkpoint, notes = self._suspect.checkpoint, self._suspect.notes
        blind = not (self._informed or best.intact) and self._suspect.is_exported
        if blind:
            notes += ("export transposes or renames matrices: give the receipt or the original to find them",)
        best = replace(best, log10_p=chance.among(best.log10_p, tries * len(reports)), notes=notes)
        if not convinces(best.log10_p):
            unread = any(report.verdict == "inconclusive" for report in reports.values())
            unread = unread or blind or bool(checkpoint and checkpoint.unread)
            verdict: Verdict = "inconclusive" if unread else "unmarked"
            return replace(best, verdict=verdict, message=None, changes=(), unchecked=())
        changes, marked, aliases = [], {}, []
        for name, report in reports.items():
            if report.owned and report.message in (best.message, None) and name not in self._misplaced:
                changes += [replace(change, tensor=label(reports, name, change.tensor)) for change in report.changes]
                directory = self.findings[name].sealed.directory
                marked[name] = directory.inventory if directory else None
                if directory and not self.findings[name].sealed.inspection.changes:
                    aliases += [label(reports, name, alias) for alias in _new_aliases(self.parts[name], directory)]
        unchecked = list(best.unchecked)
        if checkpoint:
            audit = surroundings.audit(checkpoint, self._key, marked)
            changes, unchecked = changes + audit.changes, audit.unchecked
        if checkpoint and not any(marked.values()):  # without an inventory, the receipt says which parts there were
            changes = [replace(c, kind="modified") if self._replaced(c) else c for c in changes]
            gone = {name: contents for name, contents in self._known.items() if contents not in self._receipts.values()}
            if checkpoint.repeats_itself:
                present = {contents.copy_id for contents in self._receipts.values() if contents}
                gone = {name: contents for name, contents in gone.items() if contents.copy_id not in present}
            changes += [Change(name, "missing", 0, 0) for name in gone]
        intact = not changes and all(reports[name].intact for name in marked)
        verdict = "intact" if intact else "changed"
        return replace(best, verdict=verdict, changes=tuple(changes), unchecked=(*unchecked, *aliases))

    def _replaced(self, change: Change) -> bool:
        return change.kind == "added" and bool(self._receipts.get(change.tensor))


def _new_aliases(weights: Weights, directory: Directory) -> list[str]:
    """Loading ties a head that saving left out. Nothing says whether such a name was tied in the marked model."""
    if all(len(entry.names) == 1 for entry in weights.entries):
        return []
    listed = {name for listing in directory.listings for name in listing.names}
    plain = names.plain_names([name for entry in weights.entries for name in entry.names])
    return [name for name, short in plain.items() if short not in listed]
