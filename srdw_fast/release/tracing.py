"""Whose copy a leaked model is."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.checkpoints import Checkpoint, locate
from srdw_fast.files import PathLike
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance, codes, fingerprint, names
from srdw_fast.ops.weights import Weights
from srdw_fast.protection.report import convinces, p_value
from srdw_fast.protection.verifying import Findings, examine
from srdw_fast.release.ledger import read_ledger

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
    owned: bool
    inconclusive: bool
    message: str | None


def trace(model: Any, key: Key, ledger: PathLike | Iterable[str]) -> Trace:
    """Names the licensees whose copies went into a model: a path, a hub id, or anything that `verify` takes.

    `ledger` is the path that `issue` wrote, or the messages themselves.
    """
    if isinstance(ledger, str | os.PathLike):
        ledger = [row.licensee for row in read_ledger(Path(ledger), checked(key))]
    licensees = list(dict.fromkeys(ledger))
    on_disk = isinstance(model, str | os.PathLike)
    parts = list(Checkpoint(locate(model)).parts.values()) if on_disk else [Weights.of(model)]
    findings = [examine(names.in_order(part.read())[0], checked(key)) for part in parts]
    bounds = _bounds(findings, key, [name.encode() for name in licensees])
    bounds += math.log10(max(1, len(licensees)) * _TESTS * len(parts))
    named = tuple(
        Suspect(licensees[at], float(bounds[at])) for at in np.argsort(bounds).tolist() if convinces(bounds[at])
    )
    best = min((found.report for found in findings), key=lambda report: report.log10_p)
    owned = convinces(chance.among(best.log10_p, len(parts))) or bool(named)
    return Trace(named, owned, not owned and best.verdict == "inconclusive", best.message)


def _bounds(findings: list[Findings], key: Key, messages: list[bytes]) -> np.ndarray:
    """For each message, the best bound of any test on any part, uncorrected."""
    bounds = np.zeros(len(messages))
    for start in range(0, len(messages), _BATCH):
        batch, own = messages[start : start + _BATCH], bounds[start : start + _BATCH]
        summaries = [codes.summary(key, message) for message in batch]
        copy_codes, message_codes = codes.copy_codes(key, batch), codes.random_parts(key, summaries)
        for found in findings:
            copy = found.reading.sums[fingerprint.COPY].astype(np.float32)
            said = found.reading.sums[fingerprint.MESSAGE][: message_codes.shape[1]].astype(np.float32)
            alone, energy = copy_codes @ copy, np.square(copy).sum()
            joint = chance.hoeffding(alone + message_codes @ said, energy + np.square(said).sum())
            # Two messages share their message code if their tags collide.
            own[:] = np.minimum.reduce([own, chance.hoeffding(alone, energy), np.maximum(joint, codes.LOG10_COLLISION)])
            stated = None if found.report.message is None else codes.summary(key, found.report.message.encode())
            for at in (at for at, summary in enumerate(summaries) if summary in (found.held, stated)):
                own[at] = min(own[at], codes.LOG10_COLLISION)
    return bounds
