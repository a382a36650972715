"""Whose copy a leaked model is."""

import math
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.files import PathLike
from srdw_fast.forensics import kinship
from srdw_fast.forensics.archive import Archive, is_original
from srdw_fast.forensics.examining import Examination, Opened, parts_of
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance, codes, names
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.marks.seal import inspection, tags
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.messages import MAX_MESSAGE_BYTES, encoded
from srdw_fast.protection.receipt import Contents, Receipt, parts_in
from srdw_fast.protection.report import Evidence, Report, convinces, p_value
from srdw_fast.protection.verifying import Findings
from srdw_fast.results import plain

_TESTS = 3  # the copy code alone; with the message code; the message read
_LOOKS = 3  # with a receipt; with the original; at each licensee's seal
_BATCH = 4096
_NO_ORIGINAL = "the original was not found, and no copy could be restored: give it, to find a faint mark"
_OTHER_MODEL = "{} bears the mark of {!r}, but is not the model that this ledger records"
_UNCONFIRMED = "nothing but the ledger was found, so this may be the same licensee's copy of another model"

_Named = dict[tuple[str, str], float]  # the bound for a licensee in a part


@dataclass(frozen=True)
class Suspect:
    """A licensee whom `trace` names."""

    name: str
    log10_p: float  # bounds the chance that any innocent name in the ledger would match this well
    parts: tuple[str, ...] = ()  # where their copy was found, if the model has several sets of weights

    @property
    def p_value(self) -> float:
        return p_value(self.log10_p)


@dataclass(frozen=True)
class Trace:
    """What `trace` found."""

    licensees: tuple[Suspect, ...]  # strongest first; several in one part if they averaged or mixed their copies
    report: Report

    @property
    def mixed(self) -> bool:
        """Whether several licensees' copies went into one set of weights."""
        parts = [part for suspect in self.licensees for part in suspect.parts or [""]]
        return len(set(parts)) < len(parts)

    def to_dict(self) -> dict[str, Any]:
        licensees = [plain(suspect) | {"p_value": suspect.p_value} for suspect in self.licensees]
        return {"licensees": licensees, **self.report.to_dict()}


def trace(
    model: Any,
    key: Key,
    ledger: PathLike | Iterable[str],
    receipt: Receipt | PathLike | None = None,
    original: Any = None,
) -> Trace:
    """Names the licensees whose copies went into a model: a path, a hub id, or anything that `verify` takes.

    `ledger` is the path that `issue` wrote, or the messages themselves. Any one copy's receipt serves to find disguised
    matrices; by default it is one from beside the ledger. `original` also undoes permuted units, and sharpens a faint
    reading. If nobody is named without it, it is sought through the ledger's folder, and each copy's seal is tried.
    """
    return Inquiry(model, checked(key), ledger, receipt, original).trace


class Inquiry:
    """Looks harder until somebody is named, or all that the owner holds has been used."""

    def __init__(
        self, model: Any, key: Key, ledger: PathLike | Iterable[str], receipt: Receipt | PathLike | None, original: Any
    ) -> None:
        self._key, self._known, self._notes = key, parts_in(receipt, key), dict[str, None]()
        self._archive, self._issued = None, dict[str, Contents]()
        if isinstance(ledger, str | os.PathLike):
            self._archive = Archive(Path(ledger), key)
            self._issued, ledger = self._archive.any_receipt(), self._archive.rows
        self.licensees = list(dict.fromkeys(ledger))
        self._suspect, self._looks = Opened(model, key, self._known or self._issued), _LOOKS if self._issued else 1
        named = self._read(original)
        report = self.examination.report
        if self._archive and not named and not report.intact:
            named, report = self._look_harder(self._archive, original is not None)
        elif self._archive and named and not self._issued:
            self._notes[_UNCONFIRMED] = None
        self.trace = Trace(self._suspects(named), replace(report, notes=(*report.notes, *self._notes)))

    def _look_harder(self, archive: Archive, had_original: bool) -> tuple[_Named, Report]:
        named: _Named = {}
        parts, issued = self._suspect.parts.values(), self._issued.values()
        if all(any(is_original(part, self._key, contents) for contents in issued) for part in parts):
            return named, self.examination.report
        if self._issued and not had_original:
            with archive.original(self._issued) as original:
                named, had_original = self._read(original) if original else {}, original is not None
        report = self.examination.report
        if self._issued and not named and (named := self._by_seal(archive)) and not report.owned:
            found = Evidence("seal", min(named.values()), "a block bears the tag of a licensee's copy")
            evidence = (*(one for one in report.evidence if one.mark != "seal"), found)
            report = replace(report, verdict="changed", log10_p=found.log10_p, evidence=evidence)
        if not named and not had_original:
            self._notes[_NO_ORIGINAL] = None
            report = report if report.owned else replace(report, verdict="inconclusive")
        return named, report

    def _read(self, original: Any) -> _Named:
        known = self._known or self._issued
        self.examination = Examination(self._suspect, self._key, known, original, any_copy=True, tries=self._looks)
        spelt = [(name, message) for name in self.licensees for message in _spellings(name)]
        tried = math.log10(max(1, len(spelt)) * _TESTS * len(self._suspect.parts) * self._looks)
        # What is bit for bit one licensee's copy has nobody else's in it.
        stated = {
            part: found.report.message for part, found in self.examination.findings.items() if found.report.intact
        }
        if len(stated) == len(self._suspect.parts):
            messages = {message.encode() for message in stated.values() if message is not None}
            spelt = [(name, message) for name, message in spelt if message in messages]
        named: _Named = {}
        for part, bounds in _bounds(self.examination.findings, self._key, [message for _, message in spelt]):
            for at in np.flatnonzero(bounds + tried < 0).tolist():
                if convinces(bound := float(bounds[at] + tried)) and self._of_this_model(part, name := spelt[at][0]):
                    named[name, part] = min(bound, named.get((name, part), 0))
        return named

    def _of_this_model(self, part: str, licensee: str) -> bool:
        """Whether a part that bears a licensee's codes came from the model that the ledger records."""
        if not self._archive:
            return True
        found, row = self.examination.findings[part], self._archive.rows[licensee]
        sealed, own = found.sealed, self._archive.receipt_of(row)
        directory = sealed.directory if 2 * sealed.inspection.valid > sealed.inspection.tried else None
        if directory and own and directory.message in _spellings(licensee) and not _has_additions(found):
            ours = directory.copy_id in {contents.copy_id for contents in own.values()}
        elif self._issued:
            weights = self._suspect.parts[part]
            ours = bool(found.recognition.coverage and not self._known)
            ours = ours or any(kinship.descends(weights, contents) for contents in self._issued.values())
            ours = ours or bool(found.recognition.coverage and self._same_model(self._known))
            ours = ours and not self._of_a_sister(part, licensee)
        else:
            inventory = directory and directory.inventory
            ours = not inventory or row.model.lower().startswith(f"model:{inventory.model.hex()}")
        if not ours:
            self._notes[_OTHER_MODEL.format(part or "it", licensee)] = None
        return ours

    def _of_a_sister(self, part: str, licensee: str) -> bool:
        weights = self._suspect.parts[part]
        contents = self._issued[like := kinship.likest(weights, self._issued)]
        original = self._originals.get(like) or next(iter(self._originals.values()), None)
        if not original or not (plan := contents.record.fingerprint):
            return False
        return kinship.planned_elsewhere(weights, original, self._key, licensee.encode(), plan.change)

    @cached_property
    def _originals(self) -> dict[str, Weights]:
        source = self._archive and self._archive.source(self._issued)
        return parts_of(source) if source else {}

    def _same_model(self, known: dict[str, Contents]) -> bool:
        digests = {contents.record.digest for contents in self._issued.values()}
        return all(contents.record.digest in digests for contents in known.values())

    def _by_seal(self, archive: Archive) -> _Named:
        """One untouched block is enough, under any name, where too little is left for a fingerprint."""
        found = {
            part: np.concatenate(
                [inspection.copy_ids(entries, self._key, one.directory) for one in self._issued.values()]
            )
            for part, weights in self._suspect.parts.items()
            for entries in [names.in_order(weights.read())[0]]
        }
        blocks = sum(map(len, found.values()))
        owners = archive.copy_ids() if blocks else {}
        named: _Named = {}
        for part, ids in found.items():
            for copy_id, count in Counter(ids[np.isin(ids, np.array(list(owners), np.uint64))].tolist()).items():
                bound = chance.coincidences(count, blocks, tags.BITS)
                bound = chance.among(bound, len(owners) * len(found) * self._looks)
                if convinces(bound):
                    named[owners[copy_id], part] = bound
        return named

    def _suspects(self, named: _Named) -> tuple[Suspect, ...]:
        places, several = defaultdict(list), len(self._suspect.parts) > 1
        for name, part in sorted(named, key=named.__getitem__):
            places[name].append(part)
        return tuple(
            Suspect(name, named[name, parts[0]], tuple(sorted(parts)) if several else ())
            for name, parts in places.items()
        )


def _has_additions(found: Findings) -> bool:
    """Then the seal may be a decoy, beside the weights that matter."""
    return any(change.kind == "added" for change in found.sealed.inspection.changes)


def _spellings(name: str) -> list[bytes]:
    """`protect` keeps a message as it was given, while `issue` trims it and composes its accents."""
    given = encoded(name)
    if name.isascii() and name == name.strip():
        return [given]
    forms = (unicodedata.normalize(form, name.strip()).encode() for form in ("NFC", "NFD"))
    return list(dict.fromkeys([given, *(form for form in forms if len(form) <= MAX_MESSAGE_BYTES)]))


def _bounds(findings: dict[str, Findings], key: Key, messages: list[bytes]) -> Iterator[tuple[str, np.ndarray]]:
    """For each part and message, the best bound of any test, uncorrected."""
    bounds = np.zeros((len(findings), len(messages)))
    for start in range(0, len(messages), _BATCH):
        batch = messages[start : start + _BATCH]
        summaries = [codes.summary(key, message) for message in batch]
        copy_codes, message_codes = codes.copy_codes(key, batch), codes.random_halves(key, summaries)
        for found, own in zip(findings.values(), bounds[:, start : start + _BATCH], strict=True):
            copy = found.recognition.sums[pattern.COPY].astype(np.float32)
            said = found.recognition.sums[pattern.MESSAGE][: message_codes.shape[1]].astype(np.float32)
            alone, energy = copy_codes @ copy, np.square(copy).sum()
            joint = chance.hoeffding(alone + message_codes @ said, energy + np.square(said).sum())
            # Two messages share their message code if their tags collide.
            own[:] = np.minimum(chance.hoeffding(alone, energy), np.maximum(joint, codes.LOG10_COLLISION))
            stated = None if found.report.message is None else codes.summary(key, found.report.message.encode())
            for at in (summaries.index(held) for held in (found.held, stated) if held and held in summaries):
                own[at] = min(own[at], codes.LOG10_COLLISION)
    return zip(findings, bounds, strict=True)
