"""What the readings of some answers prove, and how many more answers a verdict needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from srdw_fast.forensics.decoding import Decoder, spellings
from srdw_fast.forensics.tracing import Suspect, Trace
from srdw_fast.keys import Key
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.protection.report import THRESHOLD, Evidence, Report, convinces
from srdw_fast.results import plain

_TESTS = 2  # the pilot, and the ledger's codes: either proves ownership
_POINTS = 40  # of the curve
_SIGN = -2  # a bound from which the evidence is taken to be growing
_FAINTEST = 2.5  # the pilot's z, up to which it may have been missed
_CODES_TO_PILOT = 1.6  # their evidence, at full strength
_MARGIN = 1.3


@dataclass(frozen=True)
class Stage:
    answers: int
    readings: list[np.ndarray]  # one for each arrangement of the matrices
    rounds_alike: bool = False  # as the quantised original does


@dataclass(frozen=True)
class Progress:
    """The evidence after so many answers. It shows the trend; only the last point is a test."""

    answers: int  # how many had been read
    log10_pilot: float  # the bound on the chance of the owner's pilot, as a power of ten
    log10_licensee: float  # the same for the code of the licensee who leads in the end


@dataclass(frozen=True)
class AnswerTrace(Trace):
    """What `trace_answers` found. The verdict is "changed" if the model is owned, and else "inconclusive"."""

    answers: int  # such as images, sentences or tokens
    more_answers: int  # about how many more a verdict needs: 0 if it has one, and a least number if nothing shows yet
    curve: tuple[Progress, ...]  # the evidence as it grew, at up to 40 points
    ledger_size: int  # how many licensees were tested

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "answers": self.answers,
            "more_answers": self.more_answers,
            "curve": plain(self.curve),
            "ledger_size": self.ledger_size,
        }


def judge(stages: Sequence[Stage], notes: Sequence[str], decoder: Decoder, key: Key) -> AnswerTrace:
    """Tests the last readings alone, so that the earlier ones cost the bound nothing."""
    last, pilot = stages[-1], codes.pilot(key, "fingerprint")
    tries, named = _TESTS * len(last.readings), dict[str, float]()
    for own in decoder.name(last.readings, _TESTS):
        named |= {name: min(bound, named.get(name, 0)) for name, bound in own.items()}
    leaders = [decoder.strongest(one, tries) for one in last.readings]
    leader, bound = min(filter(None, leaders), key=lambda pair: pair[1], default=(None, 0.0))
    narrow = decoder.only(spellings(leader) if leader is not None else ())

    def piloted(stage: Stage) -> tuple[float, float]:
        score, least = min(
            (chance.correlation(one[pattern.PILOT], pilot) for one in stage.readings), key=lambda z: (z[1], -z[0])
        )
        return score, chance.among(least, tries)

    def point(stage: Stage) -> Progress:
        bounds = [found[1] for one in stage.readings if (found := narrow.strongest(one, tries))]
        return Progress(stage.answers, piloted(stage)[1], min(bounds, default=0.0))

    score, log10_pilot = piloted(last)
    log10_p, more = min(log10_pilot, bound), 0
    if not named and (decoder.licensees or not convinces(log10_p)):
        more, advice = _needed(last.answers, score, bound, len(decoder.licensees), tries, log10_p)
        notes = [*notes, advice]
    message = None
    if convinces(log10_p):
        held = pattern.first_summary(key, last.readings)
        said = codes.short_message(held) if held else None
        message = None if said is None else said.decode(errors="replace")
    evidence = Evidence("fingerprint", log10_p, f"the pilot has z = {score:z.1f} in {last.answers:,} answers")
    verdict: Any = "changed" if convinces(log10_p) else "inconclusive"
    report = Report(verdict, log10_p, message, (evidence,), (), notes=tuple(notes), unchecked=("the weights",))
    shown = np.unique(np.linspace(0, len(stages) - 1, _POINTS).round().astype(int)).tolist()
    suspects = tuple(Suspect(name, named[name]) for name in sorted(named, key=named.__getitem__))
    return AnswerTrace(
        suspects, report, last.answers, more, tuple(point(stages[at]) for at in shown), len(decoder.licensees)
    )


def _needed(answers: int, score: float, bound: float, names: int, tries: int, log10_p: float) -> tuple[int, str]:
    """Evidence, as a bound's exponent before its corrections, grows about in step with the answers."""
    corrections = math.log10(tries * max(1, 12 * names))
    have = -float(chance.hoeffding(np.array(max(score, _FAINTEST)), 1)) * (_CODES_TO_PILOT if names else 1)
    need = corrections - math.log10(THRESHOLD)
    if bound <= _SIGN:
        have = corrections - bound
    elif have > 2 * need:
        return (
            0,
            "the mark is clear, but no name in this ledger stands out: it may be another ledger's, or a mixture",
        )
    elif names:
        have = min(have, corrections - bound)  # the leaker's code shows no better than the leader's
    more = math.ceil(answers * max(_MARGIN * need / have - 1, _MARGIN - 1))
    more = int(float(f"{more:.2g}"))
    if log10_p > _SIGN:
        return more, f"no sign of the mark yet; if it is there, a verdict needs at least {more:,} more answers"
    return more, f"{'naming a licensee' if names else 'a verdict'} needs about {more:,} more answers"
