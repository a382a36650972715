"""Whose copy a leaked model is."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance, codes, fingerprint
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.receipt import Receipt, parts_in
from srdw_fast.protection.report import Report, convinces, p_value
from srdw_fast.protection.verifying import Findings
from srdw_fast.release.examining import Examination
from srdw_fast.release.ledger import read_ledger, receipt_path

_TESTS = 3  # the copy code alone; with the message code; the message read
_BATCH = 4096


@dataclass(frozen=True)
class Suspect:
    name: str
    log10_p: float  # bounds the chance that any innocent name in the ledger would match this well

    @property
    def p_value(self) -> float:
        return p_value(self.log10_p)


@dataclass(frozen=True)
class Trace:
    licensees: tuple[Suspect, ...]  # strongest first; several if they averaged or mixed their copies
    report: Report

    def to_dict(self) -> dict[str, Any]:
        licensees = [asdict(suspect) | {"p_value": suspect.p_value} for suspect in self.licensees]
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
    matrices; by default it is one from beside the ledger. `original` also undoes permuted units.
    """
    return trace_examined(*examine_for(model, checked(key), ledger, receipt, original), key)


def examine_for(
    model: Any, key: Key, ledger: PathLike | Iterable[str], receipt: Receipt | PathLike | None, original: Any
) -> tuple[Examination, list[str]]:
    if isinstance(ledger, str | os.PathLike):
        path = Path(ledger)
        rows = read_ledger(path, key)
        receipt = receipt or _any_receipt(receipt_path(path, row.copy) for row in rows)
        ledger = [row.licensee for row in rows]
    known = parts_in(receipt, key)
    return Examination(model, key, known, original, any_copy=True), list(dict.fromkeys(ledger))


def _any_receipt(paths: Iterable[Path]) -> Receipt | None:
    for path in paths:
        with suppress(InputError, FileNotFoundError, NotADirectoryError):
            return Receipt.load(path)
    return None


def trace_examined(examination: Examination, licensees: list[str], key: Key) -> Trace:
    findings, report = list(examination.findings.values()), examination.report
    messages, tried = list(map(encoded, licensees)), math.log10(max(1, len(licensees)) * _TESTS * len(findings))
    if report.intact and report.message in licensees:  # bit for bit one licensee's copy, so no other went into it
        licensees, messages = [report.message], [encoded(report.message)]
    bounds = _bounds(findings, key, messages) + tried
    strongest = takewhile(lambda at: convinces(bounds[at]), np.argsort(bounds))
    return Trace(tuple(Suspect(licensees[at], float(bounds[at])) for at in strongest), report)


def _bounds(findings: list[Findings], key: Key, messages: list[bytes]) -> np.ndarray:
    """For each message, the best bound of any test on any part, uncorrected."""
    bounds = np.zeros(len(messages))
    for start in range(0, len(messages), _BATCH):
        batch, own = messages[start : start + _BATCH], bounds[start : start + _BATCH]
        summaries = [codes.summary(key, message) for message in batch]
        copy_codes, message_codes = codes.copy_codes(key, batch), codes.random_parts(key, summaries)
        for found in findings:
            copy = found.recognition.sums[fingerprint.COPY].astype(np.float32)
            said = found.recognition.sums[fingerprint.MESSAGE][: message_codes.shape[1]].astype(np.float32)
            alone, energy = copy_codes @ copy, np.square(copy).sum()
            joint = chance.hoeffding(alone + message_codes @ said, energy + np.square(said).sum())
            # Two messages share their message code if their tags collide.
            own[:] = np.minimum.reduce([own, chance.hoeffding(alone, energy), np.maximum(joint, codes.LOG10_COLLISION)])
            stated = None if found.report.message is None else codes.summary(key, found.report.message.encode())
            for at in (summaries.index(held) for held in (found.held, stated) if held and held in summaries):
                own[at] = min(own[at], codes.LOG10_COLLISION)
    return bounds
