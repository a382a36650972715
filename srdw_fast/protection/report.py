"""What `verify` finds."""

import math
import sys
from dataclasses import dataclass
from typing import Any, Literal

from srdw_fast.marks.changes import Change
from srdw_fast.results import plain

THRESHOLD = 1e-9  # a model is "owned" if the chance of a false match is at most this
_LEAST_SHOWN = -77  # a key has 256 bits, so guessing it is likelier than any smaller bound says

Verdict = Literal["intact", "changed", "unmarked", "inconclusive"]


@dataclass(frozen=True)
class Evidence:
    """One mark's reading."""

    mark: str  # such as "fingerprint", "digits" or "seal"
    log10_p: float  # bounds the chance of so strong a reading without the mark, corrected for what that reading tried
    detail: str  # what was read, in a few words for people


@dataclass(frozen=True)
class Match:
    """A suspect's tensor that holds all or part of one of the original's matrices."""

    tensor: str  # its name in the suspect
    original: str  # the matrix's name in the original
    how: str  # "whole", or what was done to it, such as "transposed"


@dataclass(frozen=True)
class Report:
    """What `verify` found."""

    verdict: Verdict  # "intact", "changed", "unmarked" or "inconclusive"
    log10_p: float  # bounds the chance that a model independent of the key shows evidence this strong
    message: str | None  # what was given to `protect`, if it could be read
    evidence: tuple[Evidence, ...]  # one for each mark that was read
    changes: tuple[Change, ...]  # where an owned model differs from the copy that was marked
    matches: tuple[Match, ...] = ()  # found by content, with a receipt or the original
    coverage: float | None = None  # the share of the fingerprint that lies in those matches
    notes: tuple[str, ...] = ()  # on a checkpoint's files
    unchecked: tuple[str, ...] = ()  # what could decide an owned model's behaviour, but was not compared

    @property
    def owned(self) -> bool:
        """Whether the model bears this key's mark."""
        return self.verdict in ("intact", "changed")

    @property
    def intact(self) -> bool:
        """Whether it is the marked copy, bit for bit, apart from what `unchecked` lists."""
        return self.verdict == "intact"

    @property
    def p_value(self) -> float:
        """`log10_p` as a probability."""
        return p_value(self.log10_p)

    def to_dict(self) -> dict[str, Any]:
        return {"owned": self.owned, "intact": self.intact, "p_value": self.p_value, **plain(self)}


def p_value(log10_p: float) -> float:
    """Never 0: a bound too small for a float becomes the smallest float."""
    return max(10.0**log10_p, sys.float_info.min)


def printed_bound(log10_p: float) -> float:
    """The bound to print for people."""
    return max(log10_p, _LEAST_SHOWN)


def convinces(log10_p: float) -> bool:
    return log10_p <= math.log10(THRESHOLD)
