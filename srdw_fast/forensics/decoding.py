"""Which licensees' codes lie in a reading of the 1,536 bins.

An innocent's code is independent of the reading, and of anything that is worked out without that code. So Hoeffding's
bound holds for its correlation with the reading, and also with what is left once other names have been fitted.
"""

import math
import os
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from srdw_fast.files import PathLike
from srdw_fast.keys import Key
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.protection.messages import MAX_MESSAGE_BYTES, encoded
from srdw_fast.protection.report import convinces
from srdw_fast.release.copies.ledger import read_ledger

MAX_COLLUDERS = 160
# Half of the risk goes to the six correlations: of the copy code alone or with the message code, on the reading itself,
# and with either sign on what the others leave. The other half goes to the chance that two messages' tags collide.
_CORRELATIONS, _COLLISIONS = 2 * 6, 2
_LOG10_ANY_COLLISION = codes.LOG10_COLLISION + math.log10(MAX_COLLUDERS / 5)  # with any one of the colluders
_SHORTLIST, _BATCH = 8192, 4096
_CLEAR = 0.3  # how far above the best of the innocents a name must stand to be fitted, in standard deviations
_NET_SHARE = 0.25  # of the largest share; below it, nobody is named for a copy that was subtracted
_COPY, _SIGNS = slice(0, codes.LENGTH), codes.LENGTH * 3 // 2  # a row has the copy code and half the message code

Named = dict[str, float]  # each name's bound


def licensees_in(ledger: PathLike | Iterable[str], key: Key) -> list[str]:
    if isinstance(ledger, str | os.PathLike):
        ledger = (row.licensee for row in read_ledger(Path(ledger), key))
    return list(dict.fromkeys(ledger))


def spellings(name: str) -> list[bytes]:
    """`protect` keeps a message as it was given, while `issue` trims it and composes its accents."""
    given = encoded(name)
    if name.isascii() and name == name.strip():
        return [given]
    forms = (unicodedata.normalize(form, name.strip()).encode() for form in ("NFC", "NFD"))
    return list(dict.fromkeys([given, *(form for form in forms if len(form) <= MAX_MESSAGE_BYTES)]))


class Decoder:
    """Each bound is on the chance that any innocent is named, in any of `tries` calls and any of the readings."""

    def __init__(self, key: Key, licensees: Iterable[str]) -> None:
        self._key, self.licensees = key, list(dict.fromkeys(licensees))
        self._spelt = [(name, message) for name in self.licensees for message in spellings(name)]
        self._count = max(1, len(self._spelt))

    def name(self, readings: Sequence[np.ndarray], tries: int = 1) -> list[Named]:
        """For each reading, the licensees who are named, colluders too."""
        found = (self._best(self.bounds(reading, tries * len(readings))) for reading in readings)
        return [{name: bound for name, bound in named.items() if convinces(bound)} for named in found]

    def strongest(self, reading: np.ndarray, tries: int = 1) -> tuple[str, float] | None:
        """The best name and its bound, whether or not that convinces."""
        bounds = self.bounds(reading, tries)
        return (self._spelt[int(bounds.argmin())][0], min(0.0, float(bounds.min()))) if len(bounds) else None

    def stated(self, summaries: Collection[bytes], tries: int = 1) -> Named:
        """The licensees whose messages have these summaries, which were read and authenticated."""
        bound = chance.among(codes.LOG10_COLLISION, _COLLISIONS * self._count * tries)
        pairs = zip(self._spelt, self._summaries, strict=True) if summaries and convinces(bound) else ()
        return {name: bound for (name, _), summary in pairs if summary in summaries}

    def only(self, messages: Collection[bytes]) -> "Decoder":
        """One that tests no other messages, and so is quick, but still counts them all."""
        narrow = Decoder(self._key, ())
        narrow._spelt, narrow._count = [pair for pair in self._spelt if pair[1] in messages], self._count
        return narrow

    def bounds(self, reading: np.ndarray, tries: int = 1) -> np.ndarray:
        """For each spelling of each name. Those above 0 say nothing."""
        said = reading[pattern.MESSAGE][: _SIGNS - codes.LENGTH]
        halves = [np.asarray(half, np.float64) for half in (reading[pattern.COPY], said)]
        norms = [float(np.linalg.norm(half)) for half in halves]
        units = [(half / (norm or 1)).astype(np.float32) for half, norm in zip(halves, norms, strict=True)]
        scores = np.zeros((2, len(self._spelt)))
        for start in range(0, len(self._spelt), _BATCH):
            rows = self._rows(slice(start, start + _BATCH))
            scores[:, start : start + _BATCH] = rows[:, _COPY] @ units[0], rows[:, codes.LENGTH :] @ units[1]
        both = norms @ scores / (math.hypot(*norms) or 1)
        bounds = self._corrected(scores[0], both, codes.LOG10_COLLISION, tries)
        # Each half is scaled to the same loudness, so that one sign of a code counts as much as any other.
        sizes = np.sqrt([len(half) for half in halves])
        shortlist = np.sort(np.argsort(-np.abs(sizes @ scores), kind="stable")[:_SHORTLIST])
        if len(shortlist) > 1:
            even = np.concatenate([unit * size for unit, size in zip(units, sizes, strict=True)]).astype(np.float32)
            names, alone, both = _jointly(self._rows(shortlist), even)
            joint = self._corrected(np.abs(alone), np.abs(both), _LOG10_ANY_COLLISION, tries)
            bounds[shortlist[names]] = np.minimum(bounds[shortlist[names]], joint)
        return bounds

    def _corrected(self, alone: np.ndarray, both: np.ndarray, collision: float, tries: int) -> np.ndarray:
        """From z-scores. Two messages share their message code if their tags collide."""
        tried = math.log10(self._count * tries)
        first, second = (chance.hoeffding(z, 1) + math.log10(_CORRELATIONS) for z in (alone, both))
        return np.minimum(first, np.maximum(second, collision + math.log10(_COLLISIONS))) + tried

    def _best(self, bounds: np.ndarray) -> Named:
        named: Named = {}
        for at in np.flatnonzero(bounds < 0).tolist():
            name = self._spelt[at][0]
            named[name] = min(float(bounds[at]), named.get(name, 0))
        return named

    def _rows(self, which: slice | np.ndarray) -> np.ndarray:
        return (1 - 2 * np.unpackbits(self._codes[which], axis=1).view(np.int8)).astype(np.float32)

    @cached_property
    def _summaries(self) -> list[bytes]:
        return [codes.summary(self._key, message) for _, message in self._spelt]

    @cached_property
    def _codes(self) -> np.ndarray:
        """A bit for each sign."""
        packed = [np.empty((0, _SIGNS // 8), np.uint8)]
        for batch in (slice(start, start + _BATCH) for start in range(0, len(self._spelt), _BATCH)):
            copy = codes.copy_codes(self._key, [message for _, message in self._spelt[batch]])
            packed.append(np.packbits(np.hstack([copy, codes.random_halves(self._key, self._summaries[batch])]) < 0, 1))
        return np.concatenate(packed)


def _jointly(rows: np.ndarray, reading: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The likely colluders, with the z-scores of their copy codes and of their whole rows on what the others leave.

    Without a name, the shortlist is the best of the other names, so even that does not depend on its code.
    """
    (picked,), _ = _fit(rows, reading, np.empty(0, np.int64))
    names = np.array(picked, np.int64)
    if len(names) < 2:
        return names[:0], np.empty(0), np.empty(0)
    left = _fit(rows, reading, names)[1]
    alone, both = (
        np.einsum("ij,ij->i", rows[names, half], left[:, half]) / np.linalg.norm(left[:, half], axis=1).clip(1e-30)
        for half in (_COPY, slice(None))
    )
    # Copies that are mixed have shares that add up to one. Shares that cancel show an original that was itself a copy.
    shares = np.linalg.lstsq(rows[names].T, reading, rcond=None)[0]
    kept = (both > 0) | (shares.sum() > _NET_SHARE * shares.max())
    return names[kept], alone[kept], both[kept]


def _fit(rows: np.ndarray, reading: np.ndarray, without: np.ndarray) -> tuple[list[list[int]], np.ndarray]:
    """Orthogonal matching pursuit, once without each of these rows, or else once with all: the picks, and what is left.

    Each run stops by what it sees itself.
    """
    runs = max(1, len(without))
    left, basis = np.tile(reading, (runs, 1)), np.zeros((runs, MAX_COLLUDERS, len(reading)), np.float32)
    picks: list[list[int]] = [[] for _ in range(runs)]
    active, least = np.arange(runs), math.sqrt(2 * math.log(len(rows))) + _CLEAR
    for step in range(min(MAX_COLLUDERS, len(rows) - bool(len(without)))):
        scores = np.abs(left[active] @ rows.T)
        if len(without):
            scores[np.arange(len(active)), without[active]] = 0
        best, norms = scores.argmax(1), np.linalg.norm(left[active], axis=1)
        clear = (scores.max(1) > least * norms) & (norms > 1e-3 * np.linalg.norm(reading))
        if not len(active := active[clear]):
            break
        for run, pick in zip(active.tolist(), best[clear].tolist(), strict=True):
            new = rows[pick] - basis[run, :step] @ rows[pick] @ basis[run, :step]
            basis[run, step] = new = new / np.linalg.norm(new)
            left[run] -= (new @ left[run]) * new
            picks[run].append(pick)
    return picks, left
