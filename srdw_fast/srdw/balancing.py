"""Adjust the strength of the core and the tilt until a finished copy proves ownership, and costs little."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from srdw_fast import progress
from srdw_fast.srdw.blackbox import KeyReport
from srdw_fast.srdw.costs import Excess

T = TypeVar("T")


class Strength(NamedTuple):
    core: float  # a multiple of the core's share of the predictions
    tilt: float  # a multiple of the planned tilt


WEAKER = tuple(Strength(share, share) for share in (0.8, 0.6, 0.45, 0.3))
STRONGER = Strength(1.3, 0.7), Strength(2, 0.7), *(Strength(size, 1) for size in (3, 5, 10, 30, 100))
"""The first two make room for the core. Beside a still larger one, the tilt hardly counts."""


@dataclass(frozen=True)
class Attempt(Generic[T]):
    result: T
    strength: Strength
    report: KeyReport
    excess: Excess | None

    @property
    def proves(self) -> bool:
        """Too few key samples can never give a verdict. Then all of them are the most that can be asked."""
        return self.report.owned or self.report.matches == self.report.total


def balanced(attempt: Callable[[Strength], Attempt[T]]) -> Attempt[T]:
    """Backs off while a cost is too high and a verdict remains. Presses on only for a verdict."""

    def again(strength: Strength, reason: str) -> Attempt[T]:
        progress.LOG.info("srdw: %s; trying the core at %g and the tilt at %g of their planned size", reason, *strength)
        return attempt(strength)

    best = attempt(Strength(1, 1))
    for strength in WEAKER if best.proves else ():
        if not best.excess or not (found := again(strength, best.excess.words)).proves:
            break
        best = found
    for strength in STRONGER:
        if best.proves or (best.excess and best.excess.harms):
            break
        best = again(strength, f"{best.report.matches} of {best.report.total} key samples are learnt")
    return best
