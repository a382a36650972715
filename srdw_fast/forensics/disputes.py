"""Evidence for a third party: a commitment made before release, and the settling of rival claims."""

import hmac
from dataclasses import dataclass
from typing import Any, Literal

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.forensics.examining import parts_of, verify
from srdw_fast.keys import Key, checked
from srdw_fast.marks import names
from srdw_fast.ops import collector
from srdw_fast.protection.dequantising import dequantised
from srdw_fast.protection.receipt import Receipt
from srdw_fast.protection.recognition import resembles
from srdw_fast.protection.record import tensor_digests
from srdw_fast.protection.report import Report
from srdw_fast.stored import commitment

Party = Literal["first", "second"]


@collector.paused()
def commit(original: Any, key: Key, receipt: Receipt | PathLike | None = None) -> str:
    """One line to publish or have timestamped before release. Without the key it is indistinguishable from chance.

    It binds the key, the original's weights (whatever their names, order and container) and the key samples in the
    receipt, if any. It shows that the key was not chosen to fit a suspect that appeared later.
    """
    tensors = set()
    for part in parts_of(original).values():
        entries = names.in_order(part.read())[0]
        digests = tensor_digests(entries, checked(key))
        tensors |= {(entry.dtype, entry.shape, digest) for entry, digest in zip(entries, digests, strict=True)}
    samples = {} if receipt is None else Receipt.of(receipt).open(key).attachments
    return commitment.line_of(key, tensors, samples)


def check_commitment(text: str, original: Any, key: Key, receipt: Receipt | PathLike | None = None) -> bool:
    """Whether the commitment in a published text was made for this original, this key and these key samples."""
    found, expected = commitment.lines_in(text), commit(original, key, receipt)
    return any(hmac.compare_digest(line, expected) for line in found)


@dataclass(frozen=True)
class Claim:
    """What one party brings to a dispute."""

    key: Key  # the party's secret key
    original: Any  # a path or tensors; `restore` gives it from any intact copy


@dataclass(frozen=True)
class Ruling:
    """What `settle` decided."""

    owner: Party | None  # "first", "second", or None for a draw
    reason: str  # why, in a sentence
    in_suspect: tuple[Report, Report]  # what the first party's key and the second's find in the suspect
    in_rivals_original: tuple[Report, Report]  # what each party's key finds in the other's original

    def to_dict(self) -> dict[str, Any]:
        marks = zip(("first", "second"), self.in_suspect, self.in_rivals_original, strict=True)
        parties = {party: {"in_model": own.owned, "in_rivals_original": rival.owned} for party, own, rival in marks}
        return {"owner": self.owner, "reason": self.reason, **parties}


@collector.paused()
def settle(suspect: Any, first: Claim, second: Claim) -> Ruling:
    """Decides which of two claimants owns a model.

    A thief can add a mark but cannot take the owner's off, so the thief's "original" still bears the owner's mark.
    A forged original can fake a mark in any reading that relies on it. So readings with the key alone decide first, and
    originals are used, to see through permuted or renamed weights, only if those find nothing and the originals are so
    alike that a real mark would show up too.
    """
    if checked(first.key) == checked(second.key):
        raise InputError("both claims have the same key")
    sides = ((first, second), (second, first))
    crossed = [verify(rival.original, claim.key) for claim, rival in sides]
    if not any(report.owned for report in crossed) and all(_descends(b.original, a.original) for a, b in sides):
        crossed = [verify(rival.original, claim.key, original=claim.original) for claim, rival in sides]
    direct = [verify(suspect, claim.key) for claim, _ in sides]
    for at, (claim, _) in enumerate(sides):
        if crossed[at].owned and not direct[at].owned:
            direct[at] = verify(suspect, claim.key, original=claim.original)
    owner, reason = _ruling(suspect, (first, second), [r.owned for r in direct], [r.owned for r in crossed])
    return Ruling(owner, reason, (direct[0], direct[1]), (crossed[0], crossed[1]))


def _ruling(
    suspect: Any, claims: tuple[Claim, Claim], direct: list[bool], crossed: list[bool]
) -> tuple[Party | None, str]:
    parties: tuple[Party, Party] = ("first", "second")
    if all(crossed):
        return None, "each original shows the other's mark: the earlier timestamped commitment must decide"
    if any(crossed):
        at = crossed.index(True)
        if direct[at]:
            return parties[at], "its mark is in the model and in the rival's original, but not the other way round"
        return None, f"the {parties[at]} party's mark is in the rival's original, but not in the disputed model"
    # Showing an unrelated "original" must not get a thief a draw.
    credible = [marked and _descends(suspect, claim.original) for marked, claim in zip(direct, claims, strict=True)]
    if credible.count(True) == 1:
        owner = parties[credible.index(True)]
        return owner, "it alone has a mark in the model and an original that the model came from"
    if any(credible):
        return None, "both marks are in the model, but neither is in the rival's original"
    return None, "neither party has both a mark in the model and an original that the model came from"


def _descends(suspect: Any, original: Any) -> bool:
    entries, ancestor = (dequantised(next(iter(parts_of(model).values()))) for model in (suspect, original))
    return resembles(entries, ancestor)
