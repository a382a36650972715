"""Whose copy a leaked model is."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from srdw_fast.files import PathLike
from srdw_fast.forensics.archive import is_original
from srdw_fast.forensics.examining import Examination, Opened
from srdw_fast.forensics.products import Product
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance, codes, names
from srdw_fast.marks.seal import inspection, tags
from srdw_fast.protection.applying import bases
from srdw_fast.protection.receipt import Contents, Receipt, parts_in
from srdw_fast.protection.report import Evidence, Report, convinces, p_value
from srdw_fast.results import plain

LOOKS = 3  # with a receipt; with the original; at each licensee's seal
_NO_ORIGINAL = "the original was not found, and no copy could be restored: give it, to find a faint mark"
_OTHER_MODEL = "{} bears the mark of {!r}, but is not the model that this ledger records"
_UNCONFIRMED = "neither the original nor a copy was found, so this may be the same licensee's copy of another model"

_Named = dict[tuple[str, str], float]  # the bound for a licensee in a part


@dataclass(frozen=True)
class Suspect:
    """A licensee whom `trace` names."""

    name: str  # as it stands in the ledger
    log10_p: float  # bounds the chance that any innocent name in the ledger would match this well
    parts: tuple[str, ...] = ()  # where their copy was found, if the model has several sets of weights

    @property
    def p_value(self) -> float:
        """`log10_p` as a probability."""
        return p_value(self.log10_p)

    def to_dict(self) -> dict[str, Any]:
        return plain(self) | {"p_value": self.p_value}


@dataclass(frozen=True)
class Trace:
    """What `trace` found."""

    licensees: tuple[Suspect, ...]  # strongest first; several in one part if they averaged or mixed their copies
    report: Report  # whether the model is owned, as `verify` reports it

    @property
    def mixed(self) -> bool:
        """Whether several licensees' copies went into one set of weights."""
        parts = [part for suspect in self.licensees for part in suspect.parts or [""]]
        return len(set(parts)) < len(parts)

    def to_dict(self) -> dict[str, Any]:
        return {"licensees": plain(self.licensees), **self.report.to_dict()}


def trace(
    model: Any,
    key: Key,
    ledger: PathLike | Iterable[str],
    receipt: Receipt | PathLike | None = None,
    original: Any = None,
    base: Any = None,
) -> Trace:
    """Names the licensees whose copies went into a model: a path, a hub id, or anything that `verify` takes.

    `ledger` is the path that `issue` wrote, or the messages themselves. Any one copy's receipt serves to find disguised
    matrices; by default it is one from beside the ledger. `original` also undoes permuted units, and sharpens a faint
    reading. If nobody is named without it, it is sought through the ledger's folder, and each copy's seal is tried.
    `base` is the public model of which the product is a fine-tune.
    """
    return inquire(model, checked(key), ledger, receipt, original, base).trace


def inquire(
    model: Any,
    key: Key,
    ledger: PathLike | Iterable[str],
    receipt: Receipt | PathLike | None,
    original: Any,
    base: Any = None,
) -> "Inquiry":
    known = parts_in(receipt, key)
    with Product(ledger, key) as product:
        suspect = Opened(model, key, known or product.issued)
        inquiry = Inquiry(suspect, product, LOOKS if product.issued else 1, known, base)
        inquiry.run(original)
    return inquiry


class Inquiry:
    """One suspect and one product. `tries` counts every look that the caller may take, at any suspect."""

    examination: Examination
    trace: Trace

    def __init__(
        self, suspect: Opened, product: Product, tries: int, known: dict[str, Contents] | None = None, base: Any = None
    ) -> None:
        self._suspect, self._product, self._tries, self._base = suspect, product, tries, base
        self._known, self.licensees = known or product.issued, product.decoder.licensees

    def run(self, original: Any = None) -> Trace:
        """Looks harder until somebody is named, or all that the owner holds has been used."""
        product, first = self._product, self._look(original)
        if first.licensees or first.report.intact or not product.archive or self._is_the_original():
            return first
        if original is None and (original := product.original) and self._look(original).licensees:
            return self.trace
        report = self.trace.report
        if (named := self._by_seal()) and not report.owned:
            found = Evidence("seal", min(named.values()), "a block bears the tag of a licensee's copy")
            evidence = (*(one for one in report.evidence if one.mark != "seal"), found)
            report = replace(report, verdict="changed", log10_p=found.log10_p, evidence=evidence)
        elif not named and original is None:
            verdict = report.verdict if report.owned else "inconclusive"
            report = replace(report, verdict=verdict, notes=(*report.notes, _NO_ORIGINAL))
        self.trace = Trace(self._suspects(named), report)
        return self.trace

    def judge(self, examination: Examination) -> Trace:
        """Names the licensees whose codes the readings hold, in the parts that came from this product."""
        product, findings, notes = self._product, examination.findings, dict[str, None]()
        decoder, tries = product.decoder, self._tries * len(findings)
        messages = {part: found.report.message for part, found in findings.items()}
        if all(found.report.intact for found in findings.values()):  # bit for bit one copy, so no other went into it
            decoder = decoder.only({message.encode() for message in messages.values() if message is not None})
        named: _Named = {}
        for part, found in findings.items():
            said = [codes.summary(product.key, text.encode()) for text in [messages[part]] if text is not None]
            bounds = decoder.stated([*said, *filter(None, [found.held])], tries)
            for name, bound in (item for one in decoder.name(found.readings, tries) for item in one.items()):
                bounds[name] = min(bound, bounds.get(name, 0))
            if not bounds:
                continue
            described = product.is_described_by(self._known)
            if product.made(self._suspect.parts[part], found, best := min(bounds, key=bounds.__getitem__), described):
                named |= {(name, part): bound for name, bound in bounds.items()}
                notes |= {_UNCONFIRMED: None} if product.unconfirmed else {}
            else:
                notes[_OTHER_MODEL.format(part or "it", best)] = None
        report = replace(examination.report, notes=(*examination.report.notes, *notes))
        if named and report.verdict == "unmarked":  # a licensee's codes show, though the pilot does not
            report = replace(report, verdict="inconclusive")
        self.examination, self.trace = examination, Trace(self._suspects(named), report)
        return self.trace

    def _look(self, original: Any) -> Trace:
        given = self._suspect, self._product.key, self._known, original
        base = bases.of_original(original) if self._base is None else self._base
        return self.judge(Examination(*given, any_copy=True, tries=self._tries, base=base))

    def _is_the_original(self) -> bool:
        key, issued = self._product.key, self._product.issued.values()
        return all(any(is_original(part, key, one) for one in issued) for part in self._suspect.parts.values())

    def _by_seal(self) -> _Named:
        """One untouched block is enough, under any name, where too little is left for a fingerprint."""
        product, found = self._product, {}
        for part, weights in self._suspect.parts.items() if product.issued else ():
            entries = names.in_order(weights.read())[0]
            ids = [inspection.copy_ids(entries, product.key, one.directory) for one in product.issued.values()]
            found[part] = np.concatenate(ids)
        blocks = sum(map(len, found.values()))
        owners = product.copy_ids if blocks else {}
        named: _Named = {}
        for part, votes in found.items():
            for copy_id, count in Counter(votes[np.isin(votes, np.array(list(owners), np.uint64))].tolist()).items():
                bound = chance.coincidences(count, blocks, tags.BITS)
                bound = chance.among(bound, len(owners) * len(found) * self._tries)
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
