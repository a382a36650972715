"""Find the strength at which the marks prove ownership and cost little. Where both cannot be had, proof comes first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from srdw_fast import progress
from srdw_fast.srdw.blackbox import KeyReport

T = TypeVar("T")


class Strength(NamedTuple):
    changes: float  # a multiple of the predictions that the core and the tilt are at first allowed to change
    tilt: float  # a share of the planned tilt


WEAKER = Strength(0.85, 0.7), Strength(0.65, 0.45), Strength(0.4, 0.25)
FOR_EVERY_SAMPLE = (Strength(1.1, 0.6),)
FOR_A_VERDICT = Strength(1.2, 0.4), Strength(2, 0.4), Strength(4, 0.4), Strength(20, 0.4)


@dataclass(frozen=True)
class Attempt(Generic[T]):
    result: T
    report: KeyReport
    excess: str | None
    """The cost that is too high, in words."""

    @property
    def learnt(self) -> bool:
        return self.report.matches == self.report.total

    @property
    def proves(self) -> bool:
        """Too few key samples can never give a verdict. Then all of them are the most that can be asked."""
        return self.report.owned or self.learnt


def balanced(attempt: Callable[[Strength], Attempt[T]]) -> Attempt[T]:
    """Backs off while a cost is too high and a verdict remains. Presses on, within the costs, for unlearnt samples."""
    best = attempt(Strength(1, 1))
    backing_off = best.proves and best.excess is not None
    for strength in WEAKER if backing_off else FOR_EVERY_SAMPLE if best.proves else FOR_A_VERDICT:
        if best.excess is None if backing_off else best.learnt or (best.proves and best.excess):
            break
        reason = best.excess if backing_off else f"{best.report.matches} of {best.report.total} key samples are learnt"
        progress.LOG.info("srdw: %s; trying %g times the changes, with %g of the tilt", reason, *strength)
        found = attempt(strength)
        if best.proves and not found.proves:
            break
        if backing_off and found.excess == best.excess:  # The very same cost is not the core's or the tilt's doing.
            break
        if best.proves and not backing_off and (found.excess or found.report.matches < best.report.matches):
            break
        best = found
    return best
